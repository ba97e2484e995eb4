"""What `adapt` gains on each camera, in any family, with its time and memory. A peer's script can run beside it."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

CAMERAS = ["street/fog", "street/night", "highway/night", "highway/day", "lane/night", "lane/infrared"]


def last_json(*command: object) -> dict:
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, *map(str, command)], env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout[done.stdout.rfind(b"\n{") + 1 :])


def edge_sfda(*arguments: object) -> dict:
    return last_json("-m", "edge_sfda_cli", *arguments, "--json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `adapt`.")
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, required=True, help="holds CAMERA/{adapt,test,test.json}")
    parser.add_argument("--cameras", nargs="+", default=CAMERAS)
    parser.add_argument("--min-size")
    parser.add_argument("--peer", type=Path, help="takes --model, --images and --out; prints seconds, images, peak_mb")
    args, for_adapt = parser.parse_known_args()
    size = ["--min-size", args.min_size] if args.min_size else []
    gains: dict[str, list[float]] = {}

    def score(model: object, camera: Path) -> float:
        test = ["--images", camera / "test", "--labels", camera / "test.json"]
        return edge_sfda("eval", "--model", model, *test, *size)["mAP50"]

    print("| Camera | Run | Source | Result | Seconds | Images per second | Peak GB |\n|---|---|---|---|---|---|---|")
    for name in args.cameras:
        with tempfile.TemporaryDirectory() as work:
            camera, out = args.data / name, Path(work, "peer.pt")
            given = ["--model", args.model, "--images", camera / "adapt"]
            ours = edge_sfda("adapt", *given, "--runs", work, *size, *for_adapt)
            runs = {"`adapt`": (ours["model"], ours["seconds"], ours["images_trained"], ours["peak_memory_bytes"])}
            if args.peer:
                theirs = last_json(args.peer, *given, "--out", out)
                runs["Peer"] = (out, theirs["seconds"], theirs["images"], theirs["peak_mb"] * 1e6)
            before = score(args.model, camera)
            for run, (model, seconds, images, peak) in runs.items():
                after = score(model, camera)
                gains.setdefault(run, []).append(after - before)
                cost = f"{seconds:.0f} | {images / seconds:.1f} | {peak / 1e9:.2f}"
                print(f"| {name} | {run} | {before:.1f} | {after:.1f} | {cost} |", flush=True)
    for run, own in gains.items():
        print(f"{run}: a mean gain of {fmean(own):+.1f}, and {min(own):+.1f} at worst")


if __name__ == "__main__":
    main()

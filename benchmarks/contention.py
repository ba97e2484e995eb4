"""The default thread count against one thread and against all, when idle and beside a busy loop on each core."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

CORES = len(os.sched_getaffinity(0))
SETTINGS = {"Default": {}, "One thread": {"OMP_NUM_THREADS": "1"}, "All cores": {"OMP_NUM_THREADS": str(CORES)}}
ADAPTED_FRAMES, CALLS = 4, 20


def edge_sfda(variables: dict[str, str], *arguments: object) -> dict:
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"} | variables
    command = [sys.executable, "-m", "edge_sfda_cli", *map(str, arguments), "--device", "cpu", "--json"]
    return json.loads(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)


def measure(variables: dict[str, str], model: Path, images: Path, work: Path) -> list[float]:
    """Milliseconds per frame in torch and in ONNX Runtime, and the seconds of a short `adapt`."""
    rows = edge_sfda(variables, "bench", model, work / "model.onnx", "--images", images, "--calls", CALLS)["results"]
    few = sorted(images.iterdir())[:ADAPTED_FRAMES]
    recipe = ("--recipe", "mean-teacher", "--epochs", 1)
    run = edge_sfda(variables, "adapt", "--model", model, *recipe, "--runs", work / "runs", "--images", *few)
    return [*(1000 / row["fps"] for row in rows), run["seconds"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print("| Machine | Threads | torch, ms | ONNX Runtime, ms | `adapt`, s |\n|---|---|---|---|---|")
    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        edge_sfda({}, "export", "--model", args.model, "--images", args.images, "--out", work)
        for machine, loops in (("Idle", 0), ("Busy", CORES)):
            for _ in range(loops):  # each in a session of its own, as another service would be
                stack.callback(subprocess.Popen(["sh", "-c", "while :; do :; done"], start_new_session=True).kill)
            rounds = [
                {name: measure(variables, args.model, args.images, work) for name, variables in SETTINGS.items()}
                for _ in range(args.rounds)
            ]
            for name in SETTINGS:
                cells = (f"{median(column):.1f}" for column in zip(*(each[name] for each in rounds), strict=True))
                print(f"| {machine} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

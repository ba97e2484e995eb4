"""Time per image and peak memory of `adapt --recipe paper`, beside the same recipe on stock torchvision.

Each contender is a whole process, run for a short and for a long schedule. The difference in time, over
the difference in images, leaves out start-up.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from edge_sfda.data.frames import FrameFolder, spread
from edge_sfda.detectors.model import load_model
from edge_sfda.device.memory import PeakMemory

SHORT, LONG = 1, 3  # epochs


def measure(command: list[object]) -> tuple[float, int]:
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        with PeakMemory(process.pid) as memory:
            process.wait()
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
    return time.perf_counter() - start, memory.bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True, help="a state dict, with its .json beside it")
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--frames", type=int, default=24, help="how many of them to use")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--baseline", type=Path, nargs="+", default=[Path(__file__).with_name("stock_irg.py")])
    args = parser.parse_args()
    spec = load_model(args.model).spec
    paths = spread(FrameFolder(args.images).paths, args.frames)

    with tempfile.TemporaryDirectory() as scratch:
        frames = Path(scratch, "frames")
        frames.mkdir()
        for number, path in enumerate(paths):
            shutil.copyfile(path, frames / f"{number:05d}{path.suffix}")
        common = ["--model", args.model, "--images", frames, "--arch", spec.arch, "--min-size", spec.min_size]
        contenders = {script.name: [script] for script in args.baseline}
        contenders["edge-sfda"] = ["-m", "edge_sfda_cli", "adapt", "--recipe", "paper", "--runs", Path(scratch, "runs")]
        print("| | Seconds per image | Peak resident memory, GB |\n|---|---|---|")
        for name, program in contenders.items():
            command = [sys.executable, *program, *common, "--device", args.device, "--epochs"]
            (short, _), (long, peak) = measure([*command, SHORT]), measure([*command, LONG])
            print(f"| {name} | {(long - short) / (LONG - SHORT) / len(paths):.3f} | {peak / 1e9:.2f} |", flush=True)


if __name__ == "__main__":
    main()

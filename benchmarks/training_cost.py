"""Time per image and peak memory of `adapt`, at several budgets, beside IRG on stock torchvision.

It needs no data: without --mobilenet it makes its own models and frames. Each row is a process of its own.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

from edge_sfda.data.frames.collection import Frames, spread
from edge_sfda.data.frames.stills import read_frame
from edge_sfda.device.memory import PeakMemory
from edge_sfda.device.select import select_device
from edge_sfda.models.registry import load_model
from edge_sfda_cli.scenes import draw_scene
from random_model import save_random_model

HERE = Path(__file__).parent
MODELS = {  # constructor, frame size, frames on a CPU
    "mobilenet": ("fasterrcnn_mobilenet_v3_large_320_fpn", (416, 320), 8),
    "resnet50": ("fasterrcnn_resnet50_fpn", (1200, 600), 2),
}
GPU_FRAMES = 64
ROWS = [  # model, recipe, GB above the floor
    ("mobilenet", "paper", None),
    *(("mobilenet", "default", extra) for extra in (None, 0.45, 0.38)),
    *(("resnet50", "paper", extra) for extra in (None, 1.2, 1.0)),
    ("resnet50", "default", None),
]


def measure(*command: object) -> dict:
    """The process's last line of JSON, and its peak memory with any on the GPU."""
    process = subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.PIPE, text=True)
    with PeakMemory(process.pid) as memory:
        output, _ = process.communicate()
    if process.returncode:
        sys.exit(f"{command[0]} failed.")
    result = json.loads(output.splitlines()[-1])
    return result | {"bytes": memory.bytes + 1e6 * result.get("peak_cuda_mb", 0)}


def measure_floor(device: str) -> int:
    work = f"x = torch.ones(8, 8, 3, 3, device='{device}'); torch.conv2d(x, x) @ x[..., :1, :1]; "
    return measure("-c", f"import torch, torchvision; {work if device == 'cuda' else ''}print('{{}}')")["bytes"]


def prepare(name: str, scratch: Path, args: argparse.Namespace) -> tuple[Path, Path]:
    arch, size, count = MODELS[name]
    count = GPU_FRAMES if args.device == "cuda" else count
    frames = scratch / name
    frames.mkdir()
    if args.images:
        pictures = map(Image.open, spread(Frames(args.images).paths, count))
    else:
        pictures = (draw_scene(random.Random(seed)).picture for seed in range(count))
    for number, picture in enumerate(pictures):
        picture.convert("RGB").resize(size).save(frames / f"{number:03d}.jpg", quality=95)
    images = [read_frame(frames / "000.jpg") / 255]
    return vars(args)[name] or save_random_model(scratch / f"{name}.pth", arch, images, min(size), 1333), frames


def describe(plan: dict) -> str:
    layout = plan["layout"]
    levers = [f"release {layout['release']}", *(name for name, value in layout.items() if value is True)]
    return ", ".join([f"{layout['pixels_per_pass']:,} px", *levers, *plan["compromises"]])


def draw_chart(curves: dict[str, list[tuple[float, float]]], path: Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    for label, points in curves.items():
        axes.plot(*zip(*points, strict=True), marker="s" if "stock" in label else "o", label=label)
    axes.set(xlabel="Memory budget, GB (the measured peak where none was set)", ylabel="Speed over stock IRG")
    axes.set_ylim(0)
    axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    for name in MODELS:
        parser.add_argument(f"--{name}", type=Path, help="a trained state dict, with its .json beside it")
    parser.add_argument("--images", type=Path, help="your own frames; they are resized")
    parser.add_argument("--device", default="auto")
    parser.add_argument(
        "--baseline", type=Path, nargs="+", default=[HERE / "stock_irg.py"], help="ratios use the first"
    )
    parser.add_argument("--chart", type=Path, help="a picture to write; needs matplotlib")
    args = parser.parse_args()
    args.device = select_device(args.device).type
    floor, curves = measure_floor(args.device), {}
    print(f"Floor: {floor / 1e9:.2f} GB\n")
    print("| Model | Run | Budget | Seconds per image | Speed | Peak GB | Plan |\n" + "|---" * 7 + "|")

    def report(name: str, run: str, extra: float | None, result: dict, stock: dict) -> None:
        budget = f"floor + {extra}" if extra else ""
        if "refused" in result:
            print(f"| {name} | {run} | {budget} | | | | {result['refused']} |", flush=True)
            return
        seconds, peak = result["seconds_per_image"], result["bytes"] / 1e9
        speed, plan = stock["seconds_per_image"] / seconds, describe(result["plan"]) if "plan" in result else ""
        print(f"| {name} | {run} | {budget} | {seconds:.3f} | {speed:.2f}× | {peak:.2f} | {plan} |", flush=True)
        if "plan" in result or result is stock:
            label = f"{name}, {run if 'plan' in result else 'stock'}"
            curves.setdefault(label, []).append((floor / 1e9 + extra if extra else peak, speed))

    with tempfile.TemporaryDirectory() as scratch:
        for name in args.models:
            model, frames = prepare(name, Path(scratch), args)
            spec, common = load_model(model).spec, ["--model", model, "--images", frames, "--device", args.device]
            sizes = ["--arch", spec.arch, "--min-size", spec.min_size, "--epochs", 2]
            baselines = [measure(script, *common, *sizes) for script in args.baseline]
            for script, result in zip(args.baseline, baselines, strict=True):
                report(name, script.name, None, result, baselines[0])
            for _, recipe, extra in (row for row in ROWS if row[0] == name):
                budget = ["--memory-budget", int(floor + extra * 1e9)] if extra else []
                result = measure(HERE / "timed_adapt.py", *common, "--recipe", recipe, *budget)
                report(name, recipe, extra, result, baselines[0])
    if args.chart:
        draw_chart({label: sorted(points) for label, points in curves.items()}, args.chart)


if __name__ == "__main__":
    main()

"""Latency and mAP50 of our exports beside stock torchvision and its own ONNX export, on one CPU thread."""

import argparse
import json
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import median

import onnxruntime
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
from torch import Tensor
from torchvision.models import get_model

from edge_sfda.data.frames.collection import Frames, spread
from edge_sfda.errors import EdgeSfdaError
from edge_sfda.models.registry import load_model
from edge_sfda_export import evaluate, export
from edge_sfda_export.runners.onnx_runner import session_options
from edge_sfda_export.runners.opening import open_runner

EXPORTS = {
    "fp32": {},
    "fp32-fit": {"proposals": "fit"},
    "fp16": {"precision": "fp16"},
    "int8": {"precision": "int8"},
    "int8-fit": {"precision": "int8", "proposals": "fit"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--images", type=Path, required=True, help="to fit and check the exports on")
    parser.add_argument("--test", type=Path, required=True, help="other frames, scored if TEST.json has their labels")
    parser.add_argument("--exports", nargs="*", default=["fp32", "fp32-fit", "int8-fit"], choices=EXPORTS)
    parser.add_argument("--frames", type=int, default=100, help="to time on")
    parser.add_argument("--crowding", action="store_true", help="fit on the sparsest test frames, score on the fullest")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as work:
        (_crowding if args.crowding else _table)(args, Path(work))


def _table(args: argparse.Namespace, work: Path) -> None:
    files, notes = {"PyTorch": args.model}, {}
    for name in args.exports:
        started = time.perf_counter()
        try:
            done = export(args.model, args.images, work / f"{name}.onnx", device="cpu", **EXPORTS[name])
        except EdgeSfdaError as error:
            print(f"{name}: {error}")
            continue
        files[name] = done.files[0].path
        notes[name] = f"{done.proposals} | {done.files[0].parity.status} | {time.perf_counter() - started:.0f}"
    folder, labels = Frames(args.test), args.test.with_suffix(".json")
    frames = [frame for _, frame in folder.stream(spread(folder.paths, args.frames))]
    runners = {name: open_runner(path, device="cpu").infer for name, path in files.items()}
    times = _median_milliseconds({"Stock ONNX": _stock_onnx(args.model, frames, work), **runners}, frames)
    stock = min(times["Stock ONNX"], times["PyTorch"])
    print(f"| | Median ms | Speed | mAP50 | Proposals | Parity | Seconds to export |\n{'|---' * 7}|")
    for name, ms in times.items():
        scored = name in files and labels.exists()
        score = f"{evaluate(files[name], args.test, labels, device='cpu').mAP50:.2f}" if scored else ""
        print(f"| {name} | {ms:.1f} | {stock / ms:.2f}× | {score} | {notes.get(name, ' | | ')} |", flush=True)


def _median_milliseconds(runners: dict[str, Callable[[Tensor], object]], frames: list[Tensor]) -> dict[str, float]:
    """They take turns, so that a slow spell of the machine hits them all."""
    times = {name: [] for name in runners}
    for frame in frames[:1] + frames:
        for name, run in runners.items():
            start = time.perf_counter()
            run(frame)
            times[name].append(1000 * (time.perf_counter() - start))
    return {name: median(own[1:]) for name, own in times.items()}


def _stock_onnx(path: Path, frames: list[Tensor], work: Path) -> Callable[[Tensor], object]:
    model = load_model(path)
    sizes = {"min_size": model.spec.min_size, "max_size": model.spec.max_size, **model.spec.settings}
    network = get_model(model.spec.arch, weights_backbone=None, num_classes=len(model.spec.classes), **sizes).eval()
    network.load_state_dict(model.weights)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        example = next(frame / 255 for frame in frames if len(network([frame / 255])[0]["boxes"]))
        torch.onnx.export(network, ([example],), work / "stock.onnx", input_names=["image"], dynamo=False)
    options = session_options()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(work / "stock.onnx", options)

    def run(frame: Tensor) -> None:
        with suppress(Fail):  # it fails on a frame without proposals, and is credited with that short time
            session.run(None, {"image": (frame / 255).contiguous().numpy()})

    return run


def _crowding(args: argparse.Namespace, work: Path) -> None:
    """The sparsest half of the frames, by their labels, against the fullest quarter."""
    labels = json.loads(args.test.with_suffix(".json").read_text())
    boxes = {image["id"]: [] for image in labels["images"]}
    for box in labels["annotations"]:
        boxes[box["image_id"]].append(box)
    images = sorted(labels["images"], key=lambda image: len(boxes[image["id"]]))
    sparse, crowded = images[: len(images) // 2], images[-len(images) // 4 :]
    (work / "sparse").mkdir()
    for image in sparse:
        shutil.copy(args.test / image["file_name"], work / "sparse")
    subset = {"images": crowded, "annotations": [box for image in crowded for box in boxes[image["id"]]]}
    (work / "crowded.json").write_text(json.dumps(labels | subset))
    done = export(args.model, work / "sparse", work, proposals="fit", device="cpu")
    before, after = (
        evaluate(model, args.test, work / "crowded.json", device="cpu").mAP50
        for model in (args.model, done.files[0].path)
    )
    fewer, more = (sum(len(boxes[image["id"]]) for image in part) / len(part) for part in (sparse, crowded))
    print(f"Fitted {done.proposals} proposals at {fewer:.1f} objects per frame.")
    print(f"At {more:.1f} objects per frame, mAP50 is {after:.2f}, against {before:.2f} in PyTorch.")


if __name__ == "__main__":
    main()

"""Measure a `Footprint`: the peak bytes of live tensors, per pixel and per region.

Without arguments it gives each backbone's, for detectors/backbones.py. With an architecture it gives the whole model's
beside the prediction, to check the family's `map_copies`. They count tensors, so they are the same on any CPU.
"""

import argparse
import weakref
from collections.abc import Callable
from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from edge_sfda.detectors.backbones import BACKBONES
from edge_sfda.detectors.footprint import Footprint
from edge_sfda.detectors.model import untrained_model
from edge_sfda.detectors.protocol import Detector, Sampling
from edge_sfda.structures import Target

CLASSES, REGIONS = ("background", "object"), 500


class LiveTensors(TorchDispatchMode):
    def __init__(self, known: list[torch.Tensor]) -> None:
        super().__init__()
        self.counted = weakref.WeakSet(tensor.untyped_storage() for tensor in known)
        self.live = self.peak = 0

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            dense = isinstance(tensor, torch.Tensor) and not tensor.is_sparse
            if dense and (storage := tensor.untyped_storage()) not in self.counted:
                self.counted.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


def run_body(detector: Detector, image: torch.Tensor, learning: bool) -> None:
    activation, _ = detector.stages.batch([image])
    with torch.set_grad_enabled(learning):
        total = sum(each.sum() for each in detector.stages.backbone.body(activation).values())
    if learning:
        total.backward()


def run_whole(detector: Detector, image: torch.Tensor, learning: bool, regions: int = 1) -> None:
    boxes = torch.tensor([[8.0, 8, 60, 60]])
    if learning:
        target = Target(boxes, torch.tensor([1]), boxes[:0])
        losses, nodes = detector.losses([image], [target], Sampling(4, 20), [boxes.repeat(regions, 1)])
        (sum(losses.values()) + nodes.logits.sum()).backward()
    else:
        detector.observe([image], regions)


def peak_bytes(run: Callable, detector: Detector, size: tuple[int, int], *arguments: int) -> int:
    image = torch.rand(3, *size, device=detector.device)
    trained = [parameter for parameter in detector.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.grad = torch.zeros_like(parameter)
    with LiveTensors([image, *detector.state_dict().values(), *(each.grad for each in trained)]) as tensors:
        run(detector, image, bool(trained), *arguments)
    return tensors.peak


def measure(run: Callable, teacher: Detector, side: int) -> Footprint:
    def per_pixel(detector: Detector) -> int:
        small, large = (peak_bytes(run, detector, (height, side)) for height in (side // 2, side))
        return round((large - small) / (side**2 / 2))

    learning, recomputing = (
        tuple(per_pixel(teacher.trainable_copy(frozen, recompute)) for frozen in (["stem"], []))
        for recompute in (False, True)
    )
    return Footprint(per_pixel(teacher), learning, recomputing)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arch", nargs="?")
    parser.add_argument("--side", type=int, default=768, help="enough for the maps to outweigh the kernels")
    args = parser.parse_args()
    if not args.arch:
        for name in BACKBONES:
            detector = untrained_model(f"fasterrcnn_{name}_fpn", CLASSES).detector(torch.device("meta"))
            print(name, measure(run_body, detector, 4096))
        return
    model = untrained_model(args.arch, CLASSES)
    teacher = model.detector(torch.device("cpu"))
    student = teacher.trainable_copy(["stem"])
    few, many = (peak_bytes(run_whole, student, (128, 128), count) for count in (REGIONS, 2 * REGIONS))
    print("Measured ", replace(measure(run_whole, teacher, args.side), region=round((many - few) / REGIONS)))
    print("Predicted", model.footprint)


if __name__ == "__main__":
    main()

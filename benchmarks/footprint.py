"""Measure a model's `Footprint`: the peak bytes of live tensors, per pixel and per region.

The figures go in edge_sfda/detectors/faster_rcnn/architectures.py. They count tensors, so they are the same on any CPU.
"""

import argparse
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from edge_sfda.detectors.model import untrained_model
from edge_sfda.detectors.protocol import Detector, Footprint, Sampling
from edge_sfda.structures import Target

REGIONS = 500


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


def peak_bytes(detector: Detector, size: tuple[int, int], regions: int) -> int:
    image, boxes = torch.rand(3, *size), torch.tensor([[8.0, 8, 60, 60]])
    trained = [parameter for parameter in detector.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.grad = torch.zeros_like(parameter)
    with LiveTensors([image, *detector.state_dict().values(), *(each.grad for each in trained)]) as tensors:
        if trained:
            target = Target(boxes, torch.tensor([1]), boxes[:0])
            losses, nodes = detector.losses([image], [target], Sampling(4, 20), [boxes.repeat(regions, 1)])
            (sum(losses.values()) + nodes.logits.sum()).backward()
        else:
            detector.observe([image], regions)
    return tensors.peak


def measure(arch: str, pixels: int) -> Footprint:
    teacher = untrained_model(arch, ("background", "object")).detector(torch.device("cpu"))
    side = round(pixels**0.5 / 64) * 64

    def per_pixel(detector: Detector) -> int:
        small, large = (peak_bytes(detector, (height, side), 1) for height in (side // 2, side))
        return round((large - small) / (side**2 / 2))

    learning, recomputing = (
        tuple(per_pixel(teacher.trainable_copy(frozen, recompute)) for frozen in (["stem", "heads"], ["heads"]))
        for recompute in (False, True)
    )
    few, many = (peak_bytes(teacher.trainable_copy(["stem"]), (128, 128), count) for count in (REGIONS, 2 * REGIONS))
    return Footprint(per_pixel(teacher), learning, recomputing, round((many - few) / REGIONS))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arch")
    parser.add_argument("--pixels", type=int, default=600_000, help="enough for the maps to outweigh the kernels")
    args = parser.parse_args()
    print(measure(args.arch, args.pixels))

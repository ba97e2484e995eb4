"""Measuring how a model's memory grows with its input, by counting the tensors of a few small passes."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from edge_sfda.models.interface import Detector, InstanceDetector, Part, Sampling
from edge_sfda.models.model import Model
from edge_sfda.structures import Target

# Large enough for the feature maps to outweigh all else, and small enough for any budget that could fit the job.
SIDES = (320, 448)
REGION_STEP, MANY_REGIONS = 64, 384
FEW_REGIONS = Sampling(regions=4, candidates=20)

META = torch.device("meta")
_MEASURED: dict[tuple[object, ...], int] = {}  # the counts depend on shapes alone


@dataclass(frozen=True)
class Cost:
    """The most bytes that one image's tensors take at once, other than weights and their gradients."""

    fixed: float
    per_pixel: float

    def __call__(self, pixels: float) -> float:
        return self.fixed + self.per_pixel * pixels


class LiveTensors(TorchDispatchMode):
    """Counts the storage that operations allocate. `ignored` shapes are those of the weights."""

    def __init__(self, known: Iterable[Tensor], ignored: Iterable[torch.Size] = ()) -> None:
        super().__init__()
        self._counted = weakref.WeakSet(tensor.untyped_storage() for tensor in known)
        self._ignored = {tuple(sorted(shape)) for shape in ignored}
        self.live = self.peak = 0

    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.run(operation, args, kwargs or {})
        for tensor in tree_leaves(result):
            dense = isinstance(tensor, Tensor) and not tensor.is_sparse
            if dense and (storage := tensor.untyped_storage()) not in self._counted:
                self._counted.add(storage)
                if tuple(sorted(tensor.shape)) not in self._ignored:
                    self._add(storage.nbytes())
                    weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def run(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return operation(*args, **kwargs)

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


class _WithoutProducts(LiveTensors):
    """Convolutions and matrix products give zeros. They take nearly all the time, and leave useless kernels cached."""

    def run(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if operation is torch.ops.aten.convolution.default and args[0].dim() == 4 and not args[6]:
            image, kernel, _, *settings = args[:6]
            strides, paddings, dilations = ((*each, *each)[:2] for each in settings)
            sides = zip(image.shape[2:], kernel.shape[2:], strides, paddings, dilations, strict=True)
            size = [(side + 2 * pad - gap * (taps - 1) - 1) // stride + 1 for side, taps, stride, pad, gap in sides]
            return image.new_zeros(len(image), *size, len(kernel)).permute(0, 3, 1, 2)
        if operation is torch.ops.aten.convolution_backward.default:
            gradient, image, kernel = args[:3]
            like = (image, kernel, gradient.new_empty(gradient.shape[1]))
            return tuple(
                torch.zeros_like(each) if wanted else None for each, wanted in zip(like, args[-1], strict=True)
            )
        if operation in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            return args[-1].new_zeros(args[-2].shape[0], args[-1].shape[1])
        return super().run(operation, args, kwargs)


class Probe:
    """Each figure is measured when it is first asked for."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self._model, self._device = model, device
        self._stock_regions = model.detector(META).stock_regions
        shapes = tuple(tensor.shape for tensor in model.tensors().values())
        self._key = (type(model), repr(model.spec.described()), shapes, device.type)

    def looking(self) -> Cost:
        return self._fitted(lambda side: self._peak(side, None))

    def learning(self, frozen: Sequence[Part], recompute: bool, live_norms: bool = False) -> Cost:
        return self._fitted(lambda side: self._peak(side, (tuple(frozen), recompute, live_norms)))

    def region_bytes(self) -> int:
        """For each one that is looked at. A family may pool many regions in another way than few."""

        def growth(count: int) -> int:
            few, more = (self._peak(SIDES[0], ((), False, False), each) for each in (count, count + REGION_STEP))
            return max(0, more - few) // REGION_STEP

        return max(growth(REGION_STEP), growth(MANY_REGIONS) if self._stock_regions > MANY_REGIONS else 0)

    def close(self) -> None:
        """Let go of the weights. Only what has been measured can be asked for after that."""
        vars(self).pop("_arranged", None)
        vars(self).pop("_model", None)

    @cached_property
    def _arranged(self) -> Model:
        return self._model.arranged(self._device)

    def _fitted(self, peak: Callable[[int], int]) -> Cost:
        (small, large), (few, many) = map(peak, SIDES), (side**2 for side in SIDES)
        per_pixel = min(max(0, large - small) / (many - few), large / many)
        return Cost(max(small, large) - per_pixel * many, per_pixel)

    def _peak(self, side: int, training: tuple[tuple[Part, ...], bool, bool] | None, regions: int = 0) -> int:
        key = (*self._key, side, training, regions)
        if key not in _MEASURED:
            frozen, recompute, live_norms = training or ((), False, False)
            detector = self._arranged.detector(self._device, live_norms)
            if training:
                # Live norms change their statistics in place.
                detector = detector.trainable_copy(frozen, recompute, own_memory=live_norms).train(live_norms)
            with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
                _MEASURED[key] = _measure(detector, side, bool(training), regions)
        return _MEASURED[key]


def _measure(detector: Detector, side: int, learning: bool, regions: int) -> int:
    """With `regions` it stops before the backward pass, whose peak could hide theirs."""
    if regions and not isinstance(detector, InstanceDetector):
        return 0
    image, box = torch.zeros(3, side, side, device=detector.device), torch.tensor([[8.0, 8, 60, 60]])
    for parameter in detector.parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(lambda own: setattr(own, "grad", None))
    weights = [each.shape for each in detector.parameters() if each.dim() > 1]
    with _WithoutProducts([image, *detector.parameters(), *detector.buffers()], weights) as tensors:
        if learning:
            target = Target(box, torch.tensor([1]), box[:0])
            losses, _ = detector.losses([image], [target], FEW_REGIONS, [box.repeat(regions, 1)])
            if not regions:
                torch.stack(list(losses.values())).sum().backward()
        else:
            detector.observe([image], FEW_REGIONS.regions)
    return tensors.peak

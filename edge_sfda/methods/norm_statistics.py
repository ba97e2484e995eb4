"""Re-estimating frozen norm statistics on the new camera's frames (AdaBN, Li et al. 2016)."""

from collections.abc import Iterable
from contextlib import ExitStack

import torch
from torch import Tensor

from edge_sfda.detectors.protocol import Detector
from edge_sfda.ops.norm_folding import FoldedConv

NORM_PIXELS = 600_000  # in a batch. It shapes the estimate, so it is the same under every memory plan.


def reestimate_norms(detector: Detector, batches: Iterable[list[Tensor]], depth: int | None) -> None:
    """Give the first `depth` norms, or all, the statistics of the float images in `batches`."""
    layers = [module for module in detector.modules() if isinstance(module, FoldedConv)][:depth]
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(_RunningEstimate(layer)))
        for images in batches:
            detector.observe(images)


class _RunningEstimate:
    """Corrects a layer just before it runs, so that later layers measure corrected inputs."""

    def __init__(self, layer: FoldedConv) -> None:
        self.count = 0
        self.sums = layer.weight.new_zeros((2, len(layer.weight)), dtype=torch.float64)

    def __call__(self, layer: FoldedConv, inputs: tuple[Tensor]) -> None:
        activation = layer.before_norm(inputs[0]).float()
        if not len(activation):  # a norm in the box head, on frames without regions
            return
        mean = activation.mean((0, 2, 3))
        var = (activation - mean[:, None, None]).square_().mean((0, 2, 3))
        self.count += len(activation)
        self.sums += len(activation) * torch.stack([mean.double(), var.double() + mean.double().square()])
        mean, mean_square = self.sums / self.count
        # New tensors, because other detectors share the old ones.
        layer.norm.running_mean = mean.float()
        layer.norm.running_var = (mean_square - mean.square()).clamp(min=0).float()
        layer.norm.refold()

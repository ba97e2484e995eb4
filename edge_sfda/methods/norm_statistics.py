"""Re-estimating frozen norm statistics on the new camera's frames (AdaBN, Li et al. 2016)."""

from collections.abc import Iterable
from contextlib import ExitStack

import torch
from torch import Tensor

from edge_sfda.detectors.protocol import Detector
from edge_sfda.ops.norm_folding import FoldedConv


def reestimate_norms(detector: Detector, batches: Iterable[list[Tensor]], depth: int | None, blend: float) -> None:
    """Move the first `depth` norms, or all, by the share `blend` toward the statistics of `batches`."""
    layers = [module for module in detector.modules() if isinstance(module, FoldedConv)][:depth]
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(_RunningEstimate(layer, blend)))
        for images in batches:
            detector.observe(images)


class _RunningEstimate:
    """Corrects a layer just before it runs, so that later layers measure corrected inputs."""

    def __init__(self, layer: FoldedConv, blend: float) -> None:
        self.blend = blend
        self.source_mean, self.source_var = layer.norm.running_mean.clone(), layer.norm.running_var.clone()
        self.count = 0
        self.sums = torch.zeros(2, len(self.source_mean), dtype=torch.float64, device=self.source_mean.device)

    def __call__(self, layer: FoldedConv, inputs: tuple[Tensor]) -> None:
        activation = layer.before_norm(inputs[0]).float()
        if not len(activation):  # a norm in the box head, on frames without regions
            return
        mean = activation.mean((0, 2, 3))
        var = (activation - mean[:, None, None]).square_().mean((0, 2, 3))
        self.count += len(activation)
        self.sums += len(activation) * torch.stack([mean.double(), var.double() + mean.double().square()])
        mean, mean_square = self.sums / self.count
        layer.norm.running_mean.copy_(self.source_mean.lerp(mean.float(), self.blend))
        layer.norm.running_var.copy_(
            self.source_var.lerp((mean_square - mean.square()).clamp(min=0).float(), self.blend)
        )
        layer.norm.refold()

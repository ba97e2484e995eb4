"""Re-estimating frozen norm statistics on the new camera's frames (AdaBN, Li et al. 2016)."""

from collections.abc import Iterable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from edge_sfda.models.interface import Detector, Weights
from edge_sfda.ops.norm_folding import FoldedConv, FoldedNorm, is_batch_norm

NORM_PIXELS = 600_000  # in a batch. It shapes the estimate, so it is the same under every memory plan.


def norm_statistics(weights: Weights) -> Weights:
    return {key: value for key, value in weights.items() if key.endswith(("running_mean", "running_var"))}


def reestimate_norms(detector: Detector, batches: Iterable[list[Tensor]], depth: int | None) -> None:
    """Give the first `depth` norms that run, or all, the statistics of the float images in `batches`."""
    estimates: dict[nn.Module, _RunningEstimate] = {}

    def correct(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        """Just before it runs, so that later layers measure corrected inputs."""
        if layer not in estimates and (depth is None or len(estimates) < depth):
            estimates[layer] = _RunningEstimate(layer.norm if isinstance(layer, FoldedConv) else layer)
        if layer in estimates:
            estimates[layer].add(layer.before_norm(inputs[0]) if isinstance(layer, FoldedConv) else inputs[0])

    with ExitStack() as hooks:
        for layer in detector.modules():
            if isinstance(layer, FoldedConv) or (is_batch_norm(layer) and not isinstance(layer, FoldedNorm)):
                hooks.enter_context(layer.register_forward_pre_hook(correct))
        for images in batches:
            detector.observe(images)


class _RunningEstimate:
    def __init__(self, norm: nn.Module) -> None:
        self.norm, self.count, self.sums = norm, 0, torch.zeros((), dtype=torch.float64)

    def add(self, activation: Tensor) -> None:
        if not len(activation):  # a norm in the box head, on frames without regions
            return
        activation, others = activation.float(), (0, *range(2, activation.dim()))
        mean = activation.mean(others, keepdim=True)
        var, mean = (activation - mean).square_().mean(others).double(), mean.flatten().double()
        self.count += len(activation)
        self.sums = self.sums + len(activation) * torch.stack([mean, var + mean.square()])
        mean, mean_square = self.sums / self.count
        # New tensors, because other detectors share the old ones.
        self.norm.running_mean = mean.float()
        self.norm.running_var = (mean_square - mean.square()).clamp(min=0).float()
        if isinstance(self.norm, FoldedNorm):
            self.norm.refold()

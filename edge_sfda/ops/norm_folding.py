"""Frozen batch norms, folded into the convolution before them.

Scaling a small kernel replaces two passes over a large activation, and autograd keeps one activation
fewer. Values, gradients and state dict keys stay those of the unfolded pair.
"""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class FoldedNorm(nn.Module):
    """Keeps a norm's tensors under their usual keys. Its convolution does the arithmetic."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor
    scale: Tensor
    shift: Tensor

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        self.eps = norm.eps
        for name, tensor in norm.state_dict().items():
            self.register_buffer(name, tensor)
        self.refold()

    def refold(self) -> None:
        """Call after changing the statistics."""
        scale = self.weight * torch.rsqrt(self.running_var + self.eps)
        self.register_buffer("scale", scale.view(-1, 1, 1, 1), persistent=False)
        self.register_buffer("shift", self.bias - self.running_mean * scale, persistent=False)

    def forward(self, activation: Tensor) -> Tensor:
        return activation


class FoldedConv(nn.Module):
    def __init__(self, conv: nn.Conv2d, norm: FoldedNorm) -> None:
        super().__init__()
        self.weight = conv.weight
        self.convolve = partial(
            F.conv2d, stride=conv.stride, padding=conv.padding, dilation=conv.dilation, groups=conv.groups
        )
        self.norm: FoldedNorm
        self.__dict__["norm"] = norm  # not a child: it would appear twice in the state dict

    def forward(self, activation: Tensor) -> Tensor:
        return self.convolve(activation, self.weight * self.norm.scale, self.norm.shift)

    def before_norm(self, activation: Tensor) -> Tensor:
        return self.convolve(activation, self.weight)


def fold_norms(network: nn.Module) -> None:
    """Freeze and fold, in place, each batch norm that directly follows a bias-free convolution."""
    for parent in list(network.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and conv.bias is None and isinstance(norm, nn.BatchNorm2d):
                folded = FoldedNorm(norm)
                setattr(parent, conv_name, FoldedConv(conv, folded))
                setattr(parent, norm_name, folded)

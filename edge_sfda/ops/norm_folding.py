"""Frozen batch norms, folded into the convolution before them.

Scaling a small kernel replaces two passes over a large activation, and autograd keeps one activation
fewer. Values, gradients and state dict keys stay those of the unfolded pair.
"""

from collections.abc import Mapping
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import FrozenBatchNorm2d


class FoldedNorm(nn.Module):
    """Keeps a norm's tensors under their usual keys. Its convolution does the arithmetic."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor
    scale: Tensor
    shift: Tensor

    def __init__(self, norm: nn.BatchNorm2d | FrozenBatchNorm2d) -> None:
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


def is_batch_norm(module: nn.Module | None) -> bool:
    """Each library has a frozen kind of its own."""
    return all(isinstance(getattr(module, name, None), Tensor) for name in ("running_mean", "running_var"))


def fold_norms(network: nn.Module, named_pairs: Mapping[str, str] | None = None) -> None:
    """Freeze and fold, in place, each batch norm that is the only reader of a bias-free convolution.

    That is known of neighbours in a plain Sequential. `named_pairs` vouches for siblings, by their names.
    """
    for parent in list(network.modules()):
        children = dict(parent.named_children())
        in_sequence = type(parent).forward is nn.Sequential.forward
        for conv_name, norm_name in pairwise(children) if in_sequence else (named_pairs or {}).items():
            conv, norm = children.get(conv_name), children.get(norm_name)
            if type(conv) is nn.Conv2d and conv.bias is None and type(norm) in (nn.BatchNorm2d, FrozenBatchNorm2d):
                folded = FoldedNorm(norm)
                setattr(parent, conv_name, FoldedConv(conv, folded))
                setattr(parent, norm_name, folded)

"""Steps 3 and 13: networks that tell the domains apart, while the detector learns to stop them."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

NODE_BLOCKS, MAP_BLOCKS, NORM_GROUPS = 3, 4, 32


def reverse_gradient(values: Tensor, scale: float) -> Tensor:
    """The same values, whose gradient is multiplied by -scale."""
    fixed = values.detach()
    return fixed - scale * (values - fixed)


def node_discriminator(inputs: int, width: int) -> nn.Sequential:
    layers = nn.Sequential()
    for block in range(NODE_BLOCKS):
        layers.extend([nn.Linear(width if block else inputs, width), plain_norm(width), nn.ReLU()])
    return layers.append(nn.Linear(width, 1))


def map_discriminator(width: int) -> nn.Sequential:
    layers, groups = nn.Sequential(), math.gcd(NORM_GROUPS, width)
    for _ in range(MAP_BLOCKS):
        layers.extend([nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(groups, width), nn.ReLU()])
    return layers.append(nn.Conv2d(width, 1, 3, padding=1))


def plain_norm(width: int) -> nn.Module:
    return nn.LayerNorm(width, elementwise_affine=False)


def domain_errors(discriminator: nn.Module, features: Tensor, is_source: bool, reversal: float) -> Tensor:
    """The cross-entropy of each of its guesses."""
    with torch.autocast("cuda", enabled=features.is_cuda):
        logits = discriminator(reverse_gradient(features, reversal)).float()
    return F.softplus(-logits if is_source else logits)

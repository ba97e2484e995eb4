"""Augmentation that changes pixels and moves nothing. It runs on the image's own device."""

import math

import torch
from torch import Tensor
from torchvision.transforms import v2

PATCH, MASKED_SHARE = 16, 0.25
STRONGEST_NOISE = 0.25  # of the image's own spread

_ERASURES = (  # chance, share of the area, aspect ratio
    (0.7, (0.05, 0.2), (0.3, 3.3)),
    (0.5, (0.02, 0.2), (0.1, 6.0)),
    (0.3, (0.02, 0.2), (0.05, 8.0)),
)
_COLOUR_JITTER = v2.ColorJitter(brightness=0.4, contrast=0.4, saturation=0.4, hue=0.1)
_GREY = v2.Grayscale(num_output_channels=3)
_BLUR = v2.GaussianBlur(kernel_size=9, sigma=(0.1, 2.0))


def to_float(image: Tensor) -> Tensor:
    return image.float() / 255


def by_chance(chance: float) -> bool:
    return bool(torch.rand(()) < chance)


def uniform(low: float, high: float) -> float:
    return low + (high - low) * float(torch.rand(()))


def light_view(image: Tensor) -> Tensor:
    """A float image with another brightness and contrast."""
    mean = image.mean()
    return ((image - mean) * uniform(0.6, 1.4) + mean * uniform(0.7, 1.3)).clamp(0, 1)


def masked_view(image: Tensor) -> Tensor:
    """A light view, often noisy, with patches hidden so that the student must use context (MIC, Hoyer et al. 2023)."""
    image = light_view(image)
    if by_chance(0.5):
        image = (image + torch.randn_like(image) * (image.std() * uniform(0, STRONGEST_NOISE))).clamp(0, 1)
    height, width = image.shape[1:]
    patches = torch.rand(math.ceil(height / PATCH), math.ceil(width / PATCH), device=image.device) < MASKED_SHARE
    hidden = patches.repeat_interleave(PATCH, 0).repeat_interleave(PATCH, 1)[:height, :width]
    return torch.where(hidden, image.mean((1, 2), keepdim=True), image)


def strong_view(image: Tensor) -> Tensor:
    """The IRG paper's student view of a float image."""
    for chance, change in ((0.8, _COLOUR_JITTER), (0.2, _GREY), (0.5, _BLUR)):
        if by_chance(chance):
            image = change(image)
    for chance, area, aspect in _ERASURES:
        image = v2.RandomErasing(chance, area, aspect, value="random")(image)
    return image.clamp(0, 1)

"""Augmentation that changes pixels and moves nothing. It runs on the image's own device."""

import torch
from torch import Tensor
from torchvision.transforms import v2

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
    return ((image - mean) * uniform(0.75, 1.25) + mean * uniform(0.75, 1.25)).clamp(0, 1)


def strong_view(image: Tensor) -> Tensor:
    """The IRG paper's student view of a float image."""
    for chance, change in ((0.8, _COLOUR_JITTER), (0.2, _GREY), (0.5, _BLUR)):
        if by_chance(chance):
            image = change(image)
    for chance, area, aspect in _ERASURES:
        image = v2.RandomErasing(chance, area, aspect, value="random")(image)
    return image.clamp(0, 1)

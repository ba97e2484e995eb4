"""Keeping what the source knew, without its data: on pictures unlike the camera's, features must stay the source's."""

from collections.abc import Iterator

import torch
from torch import Tensor

from edge_sfda.data.augment.geometry import resize
from edge_sfda.data.augment.photometric import by_chance, uniform
from edge_sfda.data.augment.textures import texture
from edge_sfda.data.batching import MicroBatcher
from edge_sfda.models.interface import Detector
from edge_sfda.structures import Size, size_of

IMAGES = 2  # in each step
ZOOM = 0.8  # the smallest that every family takes
WITH_FRAME = 0.5  # share of the textures
LEAST_VARIANCE = 1e-6


def anchor_images(batch: list[Tensor]) -> list[Tensor]:
    """Four textures in each, on the CPU."""
    heights, widths = ([int(ZOOM * side) // 2 + 1] * 2 for side in size_of(batch[0]))
    return [
        torch.cat([torch.cat([_tile((height, width), batch) for width in widths], 2) for height in heights], 1)
        for _ in range(IMAGES)
    ]


def anchor_losses(
    student: Detector, source: Detector, images: list[Tensor], micro_batches: MicroBatcher
) -> Iterator[Tensor]:
    """One for each pass. Together they are the mean squared error, as a share of the source's variance."""
    for part in micro_batches((image.to(source.device) for image in images), lambda image: image):
        with torch.no_grad():
            wanted = [level.float() for level in source.feature_maps(part)]
        if not wanted:
            return
        errors = [
            (own.float() - theirs).square().mean((1, 2, 3)) / (theirs.var((1, 2, 3)) + LEAST_VARIANCE)
            for own, theirs in zip(student.feature_maps(part), wanted, strict=True)
        ]
        yield torch.stack(errors).mean(0).sum() / len(images)


def _tile(size: Size, batch: list[Tensor]) -> Tensor:
    """A frame adds real objects' outlines. Shrunk, recoloured and often inverted, it has lost its weather."""
    if not by_chance(WITH_FRAME):
        return texture(size)
    frame = resize(batch[int(torch.randint(len(batch), ()))], size, antialias=True).cpu()
    frame = (frame - frame.mean()) / (frame.std() + 1e-3) * (-1 if by_chance(0.5) else 1)
    frame = torch.einsum("oc,chw->ohw", torch.eye(3) + 0.3 * torch.randn(3, 3), frame)
    return (0.15 + 0.7 * texture(size) + uniform(0.06, 0.18) * frame).clamp(0, 1)

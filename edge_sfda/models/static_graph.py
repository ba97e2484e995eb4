"""The two ends of an exported graph, which are the same for every family."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edge_sfda.errors import InputError
from edge_sfda.models.interface import Detector
from edge_sfda.structures import Size, rescale_boxes

MOST_DETECTIONS = 500  # the graph has a step of NMS for each
THINNEST = 0.01  # pixels


def require_exportable(setting: str, value: int, most: int) -> None:
    if value > most:
        raise InputError(f"The model's .json file sets {setting} to {value}. Lower it to {most} or less to export.")


def solid(boxes: Tensor) -> Tensor:
    """For NMS, in which a box without an area would not suppress itself."""
    return torch.cat([boxes[:, :2], torch.maximum(boxes[:, 2:], boxes[:, :2] + THINNEST)], 1)


class StaticGraph(nn.Module, ABC):
    """From `image` to `boxes`, `scores`, `labels` and `count`. Where a library drops a row, this zeroes its score."""

    can_pool_smoothly = False

    def __init__(self, detector: Detector, frame_size: Size) -> None:
        super().__init__()
        self.frame_size, self.input_size = frame_size, detector.input_size(frame_size)
        self.antialias, self.first_label = detector.antialias, detector.spec.first_label

    @abstractmethod
    def find(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Boxes, scores and float labels, best first, in (1, 3, h, w) pixels from 0 to 255 at the input size."""

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        boxes, scores, labels = self.find(self._resized(image.float().permute(0, 3, 1, 2)))
        found = (scores > 0).float()
        boxes = rescale_boxes(boxes, self.input_size, self.frame_size) * found[:, None]
        ids = (labels - self.first_label) * found
        return boxes[None], scores[None], ids.int()[None], found.sum(0, keepdim=True).int()

    def _resized(self, pixels: Tensor) -> Tensor:
        if self.input_size == self.frame_size:
            return pixels
        if not self.antialias or all(new >= old for old, new in zip(self.frame_size, self.input_size, strict=True)):
            return F.interpolate(pixels, self.input_size, mode="bilinear")
        for axis, old, new in zip((2, 3), self.frame_size, self.input_size, strict=True):
            pixels = _antialiased(pixels, axis, old, new)
        return pixels


def _antialiased(pixels: Tensor, axis: int, old: int, new: int) -> Tensor:
    """Opset 17 cannot antialias, so each output is a sum of the few inputs under a triangle as wide as two outputs."""
    reach = max(1.0, old / new)
    centres = (torch.arange(new, dtype=torch.float64) + 0.5) * (old / new)
    taps = (centres - reach + 0.5).floor() + torch.arange(int(2 * reach) + 1)[:, None]
    weights = (1 - (taps + 0.5 - centres).abs() / reach).clamp(min=0) * ((taps >= 0) & (taps < old))
    weights, shape = (weights / weights.sum(0)).float(), (new, 1) if axis == 2 else (new,)
    parts = (
        pixels.index_select(axis, places.clamp(0, old - 1).long()) * weight.view(shape)
        for places, weight in zip(taps, weights, strict=True)
    )
    return sum(parts, start=next(parts))

"""The two ends of an exported graph, which are the same for every family."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional as F

from edge_sfda.detectors.protocol import StaticGraph
from edge_sfda.detectors.trunk import Trunk
from edge_sfda.errors import InputError
from edge_sfda.structures import Size, rescale_boxes

MOST_DETECTIONS = 500  # the graph has a step of NMS for each


def require_exportable(setting: str, value: int, most: int) -> None:
    if value > most:
        raise InputError(f"The model's .json file sets {setting} to {value}. Lower it to {most} or less to export.")


class TrunkGraph(StaticGraph, ABC):
    """Where torchvision drops a row, this keeps it and zeroes its score."""

    def __init__(self, stages: Trunk, frame_size: Size, input_size: Size) -> None:
        super().__init__()
        self.stages, self.frame_size, self.input_size = stages, frame_size, input_size

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        boxes, scores, labels = self._find(self._prepare(image))
        found = (scores > 0).float()
        boxes = rescale_boxes(boxes, self.input_size, self.frame_size) * found[:, None]
        return boxes[None], scores[None], (labels * found).int()[None], found.sum(0, keepdim=True).int()

    @abstractmethod
    def _find(self, batch: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Boxes, scores and float labels, best first."""

    def _prepare(self, image: Tensor) -> Tensor:
        pixels = image.float().permute(0, 3, 1, 2)
        if self.input_size != self.frame_size:
            pixels = F.interpolate(pixels, self.input_size, mode="bilinear")
        height, width = self.stages.padded_size(self.input_size)
        return F.pad(
            (pixels - 255 * self.stages.mean) * (1 / (255 * self.stages.std)),
            (0, width - self.input_size[1], 0, height - self.input_size[0]),
        )

    def _clip(self, boxes: Tensor) -> Tensor:
        height, width = self.input_size
        return torch.minimum(F.relu(boxes), boxes.new_tensor([width, height, width, height]))

"""The values that pass between data, detectors and methods.

Used throughout the project:
    frame   uint8 (3, H, W), RGB, as the camera wrote it
    image   (3, h, w) at the detector's input size; 0..255 while stored, float32 in 0..1 when it goes in
    boxes   float32 (N, 4) as x1, y1, x2, y2, in pixels of the frame or image that they belong to
    labels  int64 (N,), indices into the class list. 0 means no object, whether or not a network has an output for that
    R, D, K numbers of regions, feature channels and classes (no object included)

Boxes, scores and labels live on the CPU, where a few dozen rows cost no GPU launches or waits.
Images, features and logits live on the detector's device.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Size = tuple[int, int]
"""Height, then width."""

UNIT: Size = (1, 1)
"""The size at which boxes are shares of their frame."""

State = dict[Any, Any]
"""What a checkpoint can hold: plain containers, numbers and tensors."""


def size_of(picture: Tensor) -> Size:
    return picture.shape[-2], picture.shape[-1]


def rescale_boxes(boxes: Tensor, old: Size, new: Size) -> Tensor:
    return boxes * boxes.new_tensor([new[1] / old[1], new[0] / old[0]] * 2)


def clip_boxes(boxes: Tensor, size: Size) -> Tensor:
    return torch.minimum(boxes.relu(), boxes.new_tensor([size[1], size[0]] * 2))


def row_shares(counts: list[int]) -> Tensor:
    """Weights that average each image's rows and then the images, so that a loss adds up over any split of a batch."""
    rows = torch.tensor(counts)
    return (1 / (rows * len(counts))).repeat_interleave(rows)


@dataclass(frozen=True)
class Detections:
    """What a model finds in one picture, best first."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Tensor | slice) -> Detections:
        return Detections(self.boxes[rows], self.scores[rows], self.labels[rows])

    def above(self, score: float) -> Detections:
        return self[self.scores > score]

    def cpu(self) -> Detections:
        return Detections(self.boxes.cpu(), self.scores.cpu(), self.labels.cpu())


@dataclass(frozen=True)
class Target:
    """What a model should find in one picture. Areas in `ignored` are neither object nor background."""

    boxes: Tensor
    labels: Tensor
    ignored: Tensor
    seed: int | None = None  # for its losses' random samples, so that any process draws the same ones

    def to(self, device: torch.device) -> Target:
        return Target(self.boxes.to(device), self.labels.to(device), self.ignored.to(device), self.seed)

    @staticmethod
    def join(parts: list[Target]) -> Target:
        return Target(
            torch.cat([part.boxes for part in parts]),
            torch.cat([part.labels for part in parts]),
            torch.cat([part.ignored for part in parts]),
        )


@dataclass(frozen=True)
class Instances:
    """Regions as one network sees them. These are the nodes of the relation graph."""

    regions: Tensor  # (R, 4)
    features: Tensor  # (R, D)
    logits: Tensor  # (R, K)

    def __len__(self) -> int:
        return len(self.regions)

    def __getitem__(self, rows: Tensor) -> Instances:
        on_device = rows.to(self.features.device, non_blocking=True)
        return Instances(self.regions[rows], self.features[on_device], self.logits[on_device])

    def to(self, device: torch.device) -> Instances:
        return Instances(self.regions, self.features.to(device), self.logits.to(device))

    @staticmethod
    def none(device: torch.device) -> Instances:
        return Instances(torch.zeros(0, 4), torch.zeros(0, 0, device=device), torch.zeros(0, 0, device=device))

    @staticmethod
    def join(parts: list[Instances]) -> Instances:
        return Instances(
            torch.cat([part.regions for part in parts]),
            torch.cat([part.features for part in parts]),
            torch.cat([part.logits for part in parts]),
        )


@dataclass(frozen=True)
class Sites:
    """The S places that a network classifies in some images: cells of its feature maps, or regions.

    Those of one level are in the order of their images. SIGMA draws its nodes from them.
    """

    maps: list[Tensor]  # (N, C, h, w) for each level
    features: Tensor  # (S, D)
    levels: Tensor  # (S,)
    labels: Tensor  # (S,) the likeliest class other than the background
    scores: Tensor  # (S,) that class's chance, or NaN where the truth is neither object nor background

    @staticmethod
    def known(maps: list[Tensor], features: Tensor, levels: Tensor, labels: Tensor) -> Sites:
        """Labels below zero mark the places to ignore."""
        return Sites(maps, features, levels, labels, torch.where(labels < 0, torch.nan, (labels > 0).float()))


@dataclass(frozen=True)
class Example:
    """One image to train on. `instances` are the teacher's, when a method needs them."""

    image: Tensor
    target: Target
    instances: Instances | None = None
    companion: Tensor | None = None  # an unlabelled image of the other domain, for SIGMA

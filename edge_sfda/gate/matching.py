"""Finding one set of detections again in another: a second view of the frame, or another model's."""

from collections.abc import Callable

import torch
from torch import Tensor
from torchvision.ops import box_iou

from edge_sfda.methods.voting import SAME_OBJECT_IOU
from edge_sfda.structures import Detections

Predictions = list[tuple[Detections, ...]]
"""For each held-out frame, a model's detections in each view, the plain one first."""

CONFIDENT, STILL_FOUND, HINTED = 0.5, 0.3, 0.2  # scores
FEWEST_OBJECTS = 8  # below this, counts say nothing


def overlaps(iou: Tensor) -> Tensor:
    return iou > SAME_OBJECT_IOU


def support(
    found: Detections, other: Detections, credit: Callable[[Tensor], Tensor] = overlaps, same_class: bool = True
) -> Tensor:
    """For each detection, the best score among `other`'s of its class, or of the rest, weighted by their overlap."""
    if not len(other):
        return torch.zeros(len(found))
    overlap = box_iou(found.boxes, other.boxes).nan_to_num()  # clipping leaves some boxes no area
    return (credit(overlap) * ((found.labels[:, None] == other.labels) == same_class) * other.scores).amax(1)


def still_found(earlier: Detections, now: Detections) -> Tensor:
    """For each earlier detection, whether one of its class and place remains."""
    return support(earlier, now) > STILL_FOUND


def confirmed(views: tuple[Detections, ...]) -> Detections:
    """The confident detections of the plain view that the other views, on average, are confident of too."""
    plain = views[0].above(CONFIDENT)
    return plain[torch.stack([support(plain, other) for other in views[1:]]).mean(0) > CONFIDENT]


def confident_counts(predictions: Predictions) -> Tensor:
    return torch.tensor([float(len(views[0].above(CONFIDENT))) for views in predictions])

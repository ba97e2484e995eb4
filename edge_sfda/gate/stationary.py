"""A fixed camera shows a parked car in every frame. That is one piece of evidence, not sixty."""

import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_iou

from edge_sfda.gate.matching import Predictions
from edge_sfda.methods.voting import SAME_OBJECT_IOU
from edge_sfda.structures import Detections

SEEN = 0.3  # score
SAME_PLACE_IOU = 0.7
# Passing traffic reaches the same place by chance, in a few frames.
LEAST_SHARE, FEWEST_FRAMES = 0.3, 5


def counted_once(*models: Predictions) -> list[Predictions]:
    """What stands still for any of the models is left in only one frame, the same for all."""
    places = [_stationary(model) for model in models]
    boxes, labels, frames = (torch.cat(each) for each in zip(*places, strict=True))
    if not len(boxes):
        return list(models)

    def moving(found: Detections, frame: int) -> Detections:
        overlap, place = (box_iou(found.boxes, boxes).nan_to_num() * (found.labels[:, None] == labels)).max(1)
        return found[(overlap <= SAME_OBJECT_IOU) | (frames[place] == frame)]

    leaders = batched_nms(boxes, -torch.arange(len(boxes)).float(), labels, SAME_OBJECT_IOU)
    boxes, labels, frames = boxes[leaders], labels[leaders], frames[leaders]
    return [[tuple(moving(found, frame) for found in views) for frame, views in enumerate(own)] for own in models]


def _stationary(model: Predictions) -> tuple[Tensor, Tensor, Tensor]:
    """Boxes that recur, with their labels and the numbers of their frames."""
    seen = [views[0].above(SEEN) for views in model]
    boxes, labels = torch.cat([each.boxes for each in seen]), torch.cat([each.labels for each in seen])
    frames = torch.arange(len(seen)).repeat_interleave(torch.tensor([len(each) for each in seen]))
    counts = sum(
        ((box_iou(boxes, each.boxes) > SAME_PLACE_IOU) & (labels[:, None] == each.labels)).any(1).int() for each in seen
    )
    recurs = counts >= max(FEWEST_FRAMES, LEAST_SHARE * len(seen))
    return boxes[recurs], labels[recurs], frames[recurs]

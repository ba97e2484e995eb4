"""Matching anchors to boxes by their overlap."""

import torch
from torch import Tensor
from torchvision.models.detection._utils import Matcher
from torchvision.ops import box_iou

PAIRS_AT_ONCE = 750_000
BACKGROUND, SKIPPED = Matcher.BELOW_LOW_THRESHOLD, Matcher.BETWEEN_THRESHOLDS  # in place of a box's row


def overlaps(objects: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each anchor's best IoU, the object that gives it, and whether some object has no closer anchor.

    A few objects at a time: a crowd of 100 against a ResNet's anchors would take 600 MB at once.
    """
    best = anchors.new_zeros(len(anchors))
    matches, is_closest = torch.zeros_like(best, dtype=torch.int64), torch.zeros_like(best, dtype=torch.bool)
    step = max(1, PAIRS_AT_ONCE // len(anchors))
    for first in range(0, len(objects), step):
        ious = box_iou(objects[first : first + step], anchors)
        is_closest |= (ious == ious.amax(1, keepdim=True)).any(0)
        value, row = ious.max(0)
        best, matches = best.maximum(value), torch.where(value > best, first + row, matches)
    return best, matches, is_closest


def spared(matches: Tensor, anchors: Tensor, ignored: Tensor, iou: float) -> Tensor:
    """The background anchors that would match an ignored area if it were an object, or are centred in one."""
    best, _, is_closest = overlaps(ignored, anchors)
    touched, centres = (best >= iou) | (is_closest & (best > 0)), (anchors[:, None, :2] + anchors[:, None, 2:]) / 2
    for areas in ignored.split(max(1, PAIRS_AT_ONCE // len(anchors))):
        touched |= ((centres >= areas[:, :2]) & (centres <= areas[:, 2:])).all(2).any(1)
    return touched & (matches == BACKGROUND)

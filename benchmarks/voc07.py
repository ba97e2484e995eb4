"""Pascal VOC 2007's 11-point average precision, which the IRG paper reports."""

import torch
from torchvision.ops import box_iou

from edge_sfda.evaluation.average_precision import Truth
from edge_sfda.structures import Detections


def voc07_precision(truths: list[Truth], found: list[Detections], label: int) -> float:
    """From 0 to 100, at IoU 0.5. A detection whose closest box is a difficult one counts neither way."""
    scores, hits, wanted = [], [], 0
    for truth, detections in zip(truths, found, strict=True):
        boxes, difficult = truth.boxes[truth.labels == label], truth.crowd[truth.labels == label]
        own, taken = detections[detections.labels == label], set()
        wanted += int((~difficult).sum())
        for score, overlaps in zip(own.scores.tolist(), box_iou(own.boxes, boxes), strict=True):
            closest = int(overlaps.argmax()) if (overlaps > 0.5).any() else None
            if closest is None or not difficult[closest]:
                scores.append(score)
                hits.append(closest is not None and closest not in taken)
                taken.add(closest)
    right = torch.tensor(hits, dtype=torch.int64)[torch.tensor(scores).argsort(descending=True, stable=True)].cumsum(0)
    precision = right / torch.arange(1, len(right) + 1)
    return 100 * sum(max(precision[10 * right >= tenths * wanted].tolist(), default=0) for tenths in range(11)) / 11

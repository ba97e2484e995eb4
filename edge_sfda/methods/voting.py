"""Merging several opinions on one image. An object seen in all of them keeps its score; a fluke loses it."""

import torch
from torchvision.ops import batched_nms, box_iou

from edge_sfda.structures import Detections

SAME_OBJECT_IOU = 0.5


def vote(opinions: list[Detections]) -> Detections:
    """Each opinion gives an object its best score for it, or zero. Boxes are averaged by those scores."""
    boxes = torch.cat([each.boxes for each in opinions])
    scores = torch.cat([each.scores for each in opinions])
    labels = torch.cat([each.labels for each in opinions])
    if len(opinions) == 1 or not len(scores):
        return Detections(boxes, scores, labels)
    leaders = batched_nms(boxes, scores, labels, SAME_OBJECT_IOU)
    overlap = box_iou(boxes[leaders], boxes).nan_to_num() * (labels[leaders, None] == labels)
    is_member = torch.arange(len(leaders), device=boxes.device)[:, None] == overlap.argmax(0)
    ballots = (is_member * scores).split([len(each) for each in opinions], dim=1)
    votes = [(*ballot.max(1), each.boxes) for ballot, each in zip(ballots, opinions, strict=True) if len(each)]
    total = torch.stack([score for score, _, _ in votes]).sum(0)
    merged = torch.stack([score[:, None] * own[row] for score, row, own in votes]).sum(0) / total[:, None]
    order = total.argsort(descending=True)[: int((total > 0).sum())]
    return Detections(merged, total / len(opinions), labels[leaders])[order]

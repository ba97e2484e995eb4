"""Non-maximum suppression with fixed shapes and no data-dependent control flow.

A score of zero marks a row that takes no part.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

# Even, so that a chain too long to settle keeps extra boxes and never loses one.
FIXED_POINT_ROUNDS = 16
# Up to this many boxes, comparing all pairs once is quicker than comparing each pick in turn.
FEW_BOXES = 512
STOP_SCORE = 1e-6


def suppress_sorted(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Zero the scores of suppressed boxes, in groups (G, N, 4) that are each sorted best first."""
    rank = torch.arange(int(boxes.shape[1]), device=boxes.device)
    beats = (_clashes(boxes, iou_threshold) & (rank[:, None] < rank)).float()
    kept = entered = (scores > 0).float()[:, None]
    for _ in range(FIXED_POINT_ROUNDS):
        kept = F.relu(entered - kept @ beats)
    return scores * kept[:, 0]


def pick_greedily(
    boxes: Tensor, scores: Tensor, labels: Tensor, iou_threshold: float, count: int
) -> tuple[Tensor, Tensor]:
    """Exact per-class NMS of (N, 4) boxes: the `count` best survivors' scores and rows."""
    # One more row, which clashes with nothing, is picked again and again once all others are gone.
    last = int(scores.shape[0])
    boxes, labels = F.pad(boxes, (0, 0, 0, 1)), F.pad(labels.float(), (0, 1), value=-1.0)
    alive = F.pad(scores, (0, 1), value=STOP_SCORE)[None]
    spared = (_spared_by_table if last <= FEW_BOXES else _spared_on_demand)(boxes, labels, iou_threshold)
    picks = []
    for _ in range(count):
        picks.append(alive.argmax(1))
        alive = alive * spared(picks[-1])
    rows = torch.cat(picks)
    return F.pad(scores, (0, 1))[rows], rows * (rows < last).long()


def _spared_by_table(boxes: Tensor, labels: Tensor, iou_threshold: float) -> Callable[[Tensor], Tensor]:
    table = 1 - (_clashes(boxes[None], iou_threshold)[0] & (labels[:, None] == labels)).float()
    return lambda row: table.index_select(0, row)


def _spared_on_demand(boxes: Tensor, labels: Tensor, iou_threshold: float) -> Callable[[Tensor], Tensor]:
    x1, y1, x2, y2 = boxes.unbind(1)
    # The class is a third axis of unit length, so boxes of different classes never overlap.
    faces = torch.stack([torch.stack([x2, y2, labels + 1]), -torch.stack([x1, y1, labels])])
    limit = _overlap_limit((x2 - x1) * (y2 - y1), iou_threshold)

    def spared(row: Tensor) -> Tensor:
        overlap = F.relu(torch.minimum(faces, faces.index_select(2, row)).sum(0)).prod(0)
        return (overlap <= limit + limit.index_select(0, row)).float()

    return spared


def _clashes(boxes: Tensor, iou_threshold: float) -> Tensor:
    """(G, N, N) whether each pair of a group passes the threshold."""
    x1, y1, x2, y2 = boxes.unbind(2)

    def overlap(low: Tensor, high: Tensor) -> Tensor:
        return F.relu(torch.minimum(high[:, :, None], high[:, None]) - torch.maximum(low[:, :, None], low[:, None]))

    limit = _overlap_limit((x2 - x1) * (y2 - y1), iou_threshold)
    return overlap(x1, x2) * overlap(y1, y2) > limit[:, :, None] + limit[:, None]


def _overlap_limit(area: Tensor, iou_threshold: float) -> Tensor:
    """Two boxes pass the IoU threshold when their overlap passes the sum of their limits."""
    return area * (iou_threshold / (1 + iou_threshold))

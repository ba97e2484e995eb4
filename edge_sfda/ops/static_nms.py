"""Non-maximum suppression with fixed shapes and no data-dependent control flow.

A score of zero marks a row that takes no part.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

# Even, so that a chain too long to settle keeps extra boxes and never loses one.
FIXED_POINT_ROUNDS = 16


def suppress_sorted(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Zero the scores of suppressed boxes, in groups (G, N, 4) that are each sorted best first."""
    x1, y1, x2, y2 = boxes.unbind(2)

    def overlap(low: Tensor, high: Tensor) -> Tensor:
        return F.relu(torch.minimum(high[:, :, None], high[:, None]) - torch.maximum(low[:, :, None], low[:, None]))

    limit = _overlap_limit((x2 - x1) * (y2 - y1), iou_threshold)
    clashes = overlap(x1, x2) * overlap(y1, y2) > limit[:, :, None] + limit[:, None]
    rank = torch.arange(int(boxes.shape[1]), device=boxes.device)
    beats = (clashes & (rank[:, None] < rank)).float()
    kept = entered = (scores > 0).float()[:, None]
    for _ in range(FIXED_POINT_ROUNDS):
        kept = F.relu(entered - kept @ beats)
    return scores * kept[:, 0]


def pick_greedily(
    boxes: Tensor, scores: Tensor, labels: Tensor, iou_threshold: float, count: int
) -> tuple[Tensor, Tensor]:
    """Exact per-class NMS of (N, 4) boxes: the `count` best survivors' scores and rows."""
    x1, y1, x2, y2 = boxes.unbind(1)
    # The class is a third axis of unit length, so boxes of different classes never overlap.
    depth = labels.float()
    faces = torch.stack([torch.stack([x2, y2, depth + 1]), -torch.stack([x1, y1, depth])])
    limit = _overlap_limit((x2 - x1) * (y2 - y1), iou_threshold)
    picked_scores, picked_rows = [], []
    for _ in range(count):
        score, row = scores.topk(1)
        overlap = F.relu(torch.minimum(faces, faces.index_select(2, row)).sum(0)).prod(0)
        scores = scores.masked_fill(overlap > limit + limit.index_select(0, row), 0)
        picked_scores.append(score)
        picked_rows.append(row)
    return torch.cat(picked_scores), torch.cat(picked_rows)


def _overlap_limit(area: Tensor, iou_threshold: float) -> Tensor:
    """Two boxes pass the IoU threshold when their overlap passes the sum of their limits."""
    return area * (iou_threshold / (1 + iou_threshold))

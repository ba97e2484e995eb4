"""torchvision's three FCOS losses for one image, with areas to ignore."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.models.detection import FCOS
from torchvision.ops import box_area, generalized_box_iou_loss, sigmoid_focal_loss

from edge_sfda.models.torchvision.matching import BACKGROUND, SKIPPED
from edge_sfda.models.torchvision.one_stage.stages import Scene
from edge_sfda.structures import Target

REACH = (4, 8)  # in anchor sizes: a level answers for boxes whose farthest side is within this range


def assign(scene: Scene, target: Target, radius: float) -> Tensor:
    """(A,) the row of the box that each location answers for. It must be within `radius` anchors of its centre."""
    matches = _smallest_box(scene, target.boxes, radius)
    is_ignored = _smallest_box(scene, target.ignored, radius) >= 0
    return matches.masked_fill((matches == BACKGROUND) & is_ignored, SKIPPED)


def detection_losses(stock: FCOS, scene: Scene, image: int, target: Target) -> dict[str, Tensor]:
    matches = assign(scene, target, stock.center_sampling_radius)
    places = (matches >= 0).nonzero()[:, 0]
    boxes, anchors = target.boxes[matches[places]], scene.anchors[places]
    wanted = torch.zeros_like(scene.logits[image])
    wanted[places, target.labels[matches[places]]] = 1
    sides = stock.box_coder.encode(anchors, boxes).view(-1, 2, 2)
    centreness = (sides.amin(1) / sides.amax(1)).prod(1).sqrt()
    found = stock.box_coder.decode(scene.offsets[image, places], anchors)
    sums = (
        (sigmoid_focal_loss(scene.logits[image], wanted) * (matches != SKIPPED)[:, None]).sum(),
        generalized_box_iou_loss(found, boxes, reduction="sum"),
        F.binary_cross_entropy_with_logits(
            scene.outputs["bbox_ctrness"][image, places, 0], centreness, reduction="sum"
        ),
    )
    return dict(zip(("class", "box", "centreness"), torch.stack(sums) / max(1, len(places)), strict=True))


def _smallest_box(scene: Scene, boxes: Tensor, radius: float) -> Tensor:
    anchors = scene.anchors
    if not len(boxes):
        return torch.full((len(anchors),), BACKGROUND, device=anchors.device)
    points, sizes = (anchors[:, None, :2] + anchors[:, None, 2:]) / 2, anchors[:, 2:3] - anchors[:, :1]
    least, most = (reach * sizes for reach in REACH)
    least[: scene.per_level[0]], most[-scene.per_level[-1] :] = 0, torch.inf
    offsets, halves = (points - (boxes[:, :2] + boxes[:, 2:]) / 2).abs(), (boxes[:, 2:] - boxes[:, :2]) / 2
    farthest = (offsets + halves).amax(2)
    eligible = (offsets < halves).all(2) & (offsets.amax(2) < radius * sizes) & (farthest > least) & (farthest < most)
    area, rows = box_area(boxes).where(eligible, torch.inf).min(1)
    return rows.where(area.isfinite(), BACKGROUND)

"""torchvision's four detection losses, with a choice of sample sizes and areas to ignore.

Anchors and regions are drawn with the stock sampler, in the stock order, so a seed gives the same samples.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.ops import box_iou

from edge_sfda.detectors.faster_rcnn.stages import Scene
from edge_sfda.structures import Target

SKIPPED = -1  # torchvision's label for a sample that no loss reads


def proposal_losses(rpn: RegionProposalNetwork, scene: Scene, targets: Sequence[Target]) -> dict[str, Tensor]:
    anchors = [scene.anchors] * len(targets)
    targets = [target.to(scene.anchors.device) for target in targets]
    labels, matched = rpn.assign_targets_to_anchors(anchors, [{"boxes": target.boxes} for target in targets])
    for own_labels, target in zip(labels, targets, strict=True):
        _skip_ignored(own_labels, scene.anchors, target, rpn.proposal_matcher.low_threshold)
    wanted = rpn.box_coder.encode(matched, anchors)
    objectness, box = rpn.compute_loss(scene.objectness, scene.deltas.flatten(0, 1), labels, wanted)
    return {"objectness": objectness, "proposal_box": box}


def sample_regions(
    heads: RoIHeads, proposals: list[Tensor], targets: Sequence[Target], count: int
) -> tuple[list[Tensor], Tensor, Tensor]:
    """Up to `count` regions per image, then the labels and box deltas that all of them should predict."""
    truth = [target.boxes for target in targets]
    candidates = heads.add_gt_proposals(proposals, truth)
    matches, labels = heads.assign_targets_to_proposals(candidates, truth, [target.labels for target in targets])
    for own_labels, boxes, target in zip(labels, candidates, targets, strict=True):
        _skip_ignored(own_labels, boxes, target, heads.proposal_matcher.low_threshold)
    heads.fg_bg_sampler.batch_size_per_image = count
    rows = heads.subsample(labels)
    regions = [boxes[own] for boxes, own in zip(candidates, rows, strict=True)]
    # No loss reads the deltas of a background region, so in an empty image it can aim at itself.
    aims = [
        objects[match[own]] if len(objects) else boxes
        for objects, match, own, boxes in zip(truth, matches, rows, regions, strict=True)
    ]
    sampled_labels = [own_labels[own] for own_labels, own in zip(labels, rows, strict=True)]
    return regions, torch.cat(sampled_labels), torch.cat(heads.box_coder.encode(aims, regions))


def _skip_ignored(labels: Tensor, boxes: Tensor, target: Target, iou: float) -> None:
    if len(target.ignored):
        unsure = box_iou(boxes, target.ignored).amax(1) >= iou
        labels.masked_fill_(torch.logical_and(unsure, labels == 0), SKIPPED)

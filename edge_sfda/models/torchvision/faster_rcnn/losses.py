"""torchvision's four detection losses, with a choice of sample sizes and areas to ignore.

Anchors and regions are drawn with the stock sampler, image by image, so a seed gives torchvision's
samples for one image, and the same samples however a batch is split.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.models.detection._utils import BoxCoder
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork

from edge_sfda.models.torchvision.faster_rcnn.stages import Scene, Stages
from edge_sfda.models.torchvision.matching import overlaps
from edge_sfda.structures import Target, row_shares

SKIPPED = -1  # torchvision's label for a sample that no loss reads
BOX_BETA = 1 / 9  # where its box loss turns from square to linear


@dataclass(frozen=True)
class Sample:
    """The anchors or regions of one image that a loss reads, and what they should predict."""

    chosen: Tensor  # anchors by row, regions as boxes
    labels: Tensor
    deltas: Tensor  # unused for the background


@contextmanager
def own_rng(seed: int | None, device: torch.device) -> Iterator[None]:
    """With a seed, the block's random numbers neither depend on those before it nor change those after it."""
    with torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=seed is not None):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                torch.cuda.manual_seed(seed)
        yield


def sample_anchors(rpn: RegionProposalNetwork, anchors: Tensor, target: Target) -> Sample:
    target = target.to(anchors.device)
    best, matches, is_closest = overlaps(target.boxes, anchors)
    labels = torch.where(best < rpn.proposal_matcher.low_threshold, 0.0, SKIPPED)
    labels.masked_fill_((best >= rpn.proposal_matcher.high_threshold) | is_closest, 1)
    _skip_ignored(labels, anchors, target, rpn.proposal_matcher.low_threshold)
    [objects], [background] = rpn.fg_bg_sampler([labels])
    rows = (objects | background).nonzero()[:, 0]
    return Sample(rows, labels[rows], _deltas(rpn.box_coder, target, matches[rows], anchors[rows]))


def sample_regions(heads: RoIHeads, proposals: Tensor, target: Target, count: int) -> Sample:
    candidates = torch.cat([proposals, target.boxes])
    [matches], [labels] = heads.assign_targets_to_proposals([candidates], [target.boxes], [target.labels])
    _skip_ignored(labels, candidates, target, heads.proposal_matcher.low_threshold)
    heads.fg_bg_sampler.batch_size_per_image = count
    [rows] = heads.subsample([labels])
    return Sample(candidates[rows], labels[rows], _deltas(heads.box_coder, target, matches[rows], candidates[rows]))


def proposal_losses(stages: Stages, scene: Scene, samples: Sequence[Sample]) -> dict[str, Tensor]:
    rows = torch.cat([sample.chosen + image * len(scene.anchors) for image, sample in enumerate(samples)])
    objectness, deltas = stages.at_anchors(scene, rows)
    labels, wanted, shares = _joined(samples, objectness.device)
    return {
        "objectness": shares @ F.binary_cross_entropy_with_logits(objectness, labels, reduction="none"),
        "proposal_box": shares @ _box_errors(deltas, wanted, labels),
    }


def region_losses(logits: Tensor, deltas: Tensor, samples: Sequence[Sample]) -> dict[str, Tensor]:
    labels, wanted, shares = _joined(samples, logits.device)
    own_deltas = deltas.unflatten(1, (-1, 4))[torch.arange(len(labels), device=labels.device), labels]
    return {
        "class": shares @ F.cross_entropy(logits, labels, reduction="none"),
        "box": shares @ _box_errors(own_deltas, wanted, labels),
    }


def _joined(samples: Sequence[Sample], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    labels, deltas = torch.cat([each.labels for each in samples]), torch.cat([each.deltas for each in samples])
    return labels.to(device), deltas.to(device), row_shares([len(each.labels) for each in samples]).to(device)


def _box_errors(deltas: Tensor, wanted: Tensor, labels: Tensor) -> Tensor:
    return F.smooth_l1_loss(deltas, wanted, reduction="none", beta=BOX_BETA).sum(1) * (labels > 0)


def _deltas(coder: BoxCoder, target: Target, matches: Tensor, starts: Tensor) -> Tensor:
    return coder.encode_single(target.boxes[matches], starts) if len(target.boxes) else torch.zeros_like(starts)


def _skip_ignored(labels: Tensor, boxes: Tensor, target: Target, iou: float) -> None:
    if len(target.ignored):
        labels.masked_fill_((overlaps(target.ignored, boxes)[0] >= iou) & (labels == 0), SKIPPED)

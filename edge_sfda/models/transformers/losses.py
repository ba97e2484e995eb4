"""The library's matching and losses, taken image by image, with areas that are neither object nor background."""

import torch
from torch import Tensor
from torchvision.ops import box_convert, box_iou

from edge_sfda.models.transformers.architectures import Criterion, Stage
from edge_sfda.structures import Size, Target, rescale_boxes

LOSS_NAMES = ("class", "box", "box_overlap")
IGNORED_IOU = 0.3  # a query that overlaps an ignored box this much may well have found it
CERTAIN = 30.0  # a logit


def set_losses(
    criterion: Criterion, stages: list[Stage], targets: list[Target], extent: Size, softmax: bool
) -> dict[str, Tensor]:
    """`extent` is the size, in the targets' pixels, that the predicted boxes are shares of."""
    # On the CPU: the matcher needs them there, and hundreds of tiny steps would keep a GPU waiting.
    logits, boxes = (torch.stack(each, 1).cpu() for each in zip(*stages, strict=True))
    if not (logits.isfinite().all() and boxes.isfinite().all()):  # the library would raise, and hide the divergence
        totals = (logits.sum() + boxes.sum()).expand(len(LOSS_NAMES))
    else:
        nothing = torch.full(logits.shape[-1:], -CERTAIN)
        nothing[-1] = CERTAIN if softmax else -CERTAIN
        # Image by image, since the library divides by the whole batch's boxes.
        parts = [
            _stage_losses(criterion, Stage(*stage), target, extent, nothing)
            for *own, target in zip(logits, boxes, targets, strict=True)
            for stage in zip(*own, strict=True)
        ]
        totals = torch.stack(parts).sum(0) / len(targets)
    return dict(zip(LOSS_NAMES, totals.to(stages[0].logits.device), strict=True))


def _stage_losses(criterion: Criterion, stage: Stage, target: Target, extent: Size, nothing: Tensor) -> Tensor:
    """For one image. `nothing` holds the logits that cost nothing where there is no object."""
    boxes = box_convert(rescale_boxes(target.boxes, extent, (1, 1)), "xyxy", "cxcywh")
    wanted = [{"class_labels": target.labels - 1, "boxes": boxes}]
    outputs = {"logits": stage.logits[None], "pred_boxes": stage.boxes[None]}
    pairs = criterion.module.matcher(outputs, wanted, *criterion.matching)
    if len(target.ignored):
        found = rescale_boxes(box_convert(stage.boxes.detach(), "cxcywh", "xyxy"), (1, 1), extent)
        excused = (box_iou(found, target.ignored) > IGNORED_IOU).any(1).index_fill(0, pairs[0][0], False)
        outputs["logits"] = torch.where(excused[:, None], nothing, stage.logits)[None]
    losses: dict[str, Tensor] = {}
    for name in (criterion.class_loss, "boxes"):
        losses |= criterion.module.get_loss(name, outputs, wanted, pairs, max(1, len(boxes)))
    return torch.stack([losses[key] * weight for key, weight in criterion.weights.items()])

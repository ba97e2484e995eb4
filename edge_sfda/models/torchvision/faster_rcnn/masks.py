"""The mask branch of a Mask R-CNN, which is never run or trained here."""

import logging
from collections.abc import Sequence

import torch

from edge_sfda.models.interface import Weights

log = logging.getLogger(__name__)

MASK_KEYS = ("roi_heads.mask_head.", "roi_heads.mask_predictor.")
CLASS_LAYER = "roi_heads.mask_predictor.mask_fcn_logits."


def masks_for(masks: Weights, before: Sequence[str], classes: Sequence[str]) -> Weights:
    """A class keeps its own masks, by name. Boxes cannot teach a new one any, so that gets the others' mean."""
    rows = [0, *(before.index(name) if name in before else len(before) for name in classes[1:])]
    layer = {key: value for key, value in masks.items() if key.startswith(CLASS_LAYER) and len(value) == len(before)}
    if layer and (new := [name for name in classes[1:] if name not in before]):
        log.warning("Only boxes are trained, so the masks of %s will be rough.", ", ".join(new))
    return masks | {key: torch.cat([own, own[1:].mean(0, keepdim=True)])[rows] for key, own in layer.items()}

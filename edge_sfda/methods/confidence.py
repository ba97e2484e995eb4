"""Putting any family's scores on the scale that recipes and the gate are set in, without labels.

A YOLO that is right nine times in ten may say 0.2, where a DETR says 0.95. But a model's best few boxes on a
camera are nearly always right, so their score shows where its scale ends.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from edge_sfda.models.interface import FAINTEST, Detector
from edge_sfda.models.spec import ScoreScale
from edge_sfda.structures import Detections

BEST_SHARE, SURE = 0.05, 0.95  # that share of the frames has a box of at least that confidence
# In logits. Without bounds, the noise of a covered lens would count as sure.
LEAST_SHIFT, MOST_SHIFT = -1.0, 2.7


def top_score(found: Detections) -> float:
    return float(found.scores.max().nan_to_num()) if len(found) else 0.0


def measured_scale(detector: Detector, top_scores: Sequence[float]) -> ScoreScale:
    """From the best score in each of some frames. A family that states its scale keeps it."""
    if detector.usual_scale or not top_scores:
        return ScoreScale()
    best = torch.tensor(top_scores).quantile(1 - BEST_SHARE)
    return ScoreScale(shift=float((math.log(SURE / (1 - SURE)) - best.logit()).clamp(LEAST_SHIFT, MOST_SHIFT)))


def rescaled(found: Detections, scale: ScoreScale) -> Detections:
    if scale == ScoreScale():
        return found
    found = replace(found, scores=scale(found.scores))
    return found[~(found.scores <= FAINTEST)]  # NaN stays, for the gate to refuse

"""`--proposals fit`: the fewest proposals that keep a model's detections on a camera's frames, with headroom."""

import logging
import math
from collections.abc import Iterable

import torch
from torch import Tensor

from edge_sfda.data.augment.photometric import to_float
from edge_sfda.models.interface import ExportableDetector
from edge_sfda_export.parity import TOLERANCES, score_gaps

log = logging.getLogger(__name__)

KEPT_SHARE = 0.99
FEWEST_DETECTIONS = 10
# The frames at hand may be the camera's quietest.
HEADROOM_FACTOR, HEADROOM_PROPOSALS = 2, 32
MULTIPLE = 8


def fit_proposals(detector: ExportableDetector, frames: Iterable[Tensor]) -> int:
    stock, tolerance = detector.stock_regions, TOLERANCES["fp32"].with_fewer_proposals()
    counts = sorted({stock, *(math.ceil(stock * 0.8**step) for step in range(24))})
    lost, total = torch.zeros(len(counts)), 0
    for frame in frames:
        image = to_float(detector.stored_image(frame).to(detector.device))
        found = detector.detect_from_fewer(image, counts)
        lost += torch.stack([(score_gaps(found[-1], each, tolerance) > tolerance.score).sum() for each in found])
        total += len(found[-1].above(tolerance.above))
    if total < FEWEST_DETECTIONS:
        log.warning("Keeping all %d proposals: %d confident detections are too few to fit them to.", stock, total)
        return stock
    needed = next(count for step, count in enumerate(counts) if lost[step:].max() <= (1 - KEPT_SHARE) * total)
    roomy = max(HEADROOM_FACTOR * needed, needed + HEADROOM_PROPOSALS)
    fitted = min(stock, MULTIPLE * math.ceil(roomy / MULTIPLE))
    log.info("These frames need %d of the %d proposals. With headroom, the graph has %d.", needed, stock, fitted)
    return fitted

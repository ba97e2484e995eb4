"""Refusing an export that will not fit, before its slow part."""

import math

from edge_sfda.adaptation.workload import META, float_bytes
from edge_sfda.detectors.model import Model
from edge_sfda.device.budget import Budget, gigabytes
from edge_sfda.errors import DoesNotFitError
from edge_sfda.structures import Size

# The tracer, the simplifier and ONNX Runtime each hold the weights in several forms. Both figures are measured.
WEIGHT_COPIES = 10
RUNTIME_BYTES = 100_000_000


def require_room(model: Model, frame_size: Size, budget: Budget) -> None:
    pixels = math.prod(model.detector(META).input_size(frame_size))
    weights = float_bytes(model.weights.values())
    needed = budget.floor + RUNTIME_BYTES + WEIGHT_COPIES * weights + int(model.footprint.looking * pixels)
    if needed > budget.limit:
        raise DoesNotFitError(
            f"Exporting this model takes about {gigabytes(needed)}, and only {gigabytes(budget.limit)} may be used. "
            "Free some memory, or raise --memory-budget.",
            smallest_budget_bytes=needed,
        )

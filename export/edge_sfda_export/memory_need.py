"""Refusing an export that will not fit, before its slow part."""

import math
from contextlib import closing

import torch

from edge_sfda.errors import DoesNotFitError
from edge_sfda.memory.allocator import release_unused
from edge_sfda.memory.budget import Budget, gigabytes
from edge_sfda.memory.plan import FLOOR_JITTER
from edge_sfda.memory.probe import META, Probe
from edge_sfda.memory.workload import float_bytes
from edge_sfda.models.model import Model
from edge_sfda.structures import Size
from edge_sfda_export.parity import Precision

# The tracer and ONNX Runtime each hold the weights in several forms. These figures are measured.
TRACING_COPIES, CHECKING_COPIES = 4.5, 1.8
MORE_COPIES: dict[Precision, int] = {"fp32": 0, "fp16": 1, "int8": 2}
RUNTIME_BYTES = 140_000_000
REGION_COPIES = 2  # the graph also holds a table of all pairs of them
FRAME_BYTES_PER_PIXEL = 37  # a few times as bytes, and two or three times as floats before it is resized
# Allowances for ONNX Runtime on a GPU: its own cuDNN and cuBLAS handles, and scratch space.
CUDA_PROVIDER_BYTES, CONVOLUTION_WORKSPACE_BYTES = 200_000_000, 128_000_000


def require_room(model: Model, frame_size: Size, precision: Precision, budget: Budget) -> int:
    """Returns the bytes of one pass through the graph."""
    weights, detector = float_bytes(model.tensors().values()), model.detector(META)
    with closing(Probe(model, torch.device("cpu"))) as probe:
        maps = int(probe.looking()(math.prod(detector.input_size(frame_size))))
        regions = detector.stock_regions and REGION_COPIES * detector.stock_regions * probe.region_bytes()
    one_pass = max(maps + regions, FRAME_BYTES_PER_PIXEL * math.prod(frame_size))
    tracing, checking = TRACING_COPIES * weights + maps, CHECKING_COPIES * weights + one_pass
    # What the process holds now, since loading a model pages in more of the libraries than the floor shows.
    release_unused()
    held = budget.limit - budget.left() - model.nbytes
    needed = held + RUNTIME_BYTES + MORE_COPIES[precision] * weights + int(max(tracing, checking))
    if needed > budget.limit:
        needed += FLOOR_JITTER
        raise DoesNotFitError(
            f"Exporting this model takes about {gigabytes(needed)}, and only {gigabytes(budget.limit)} may be used. "
            "Free some memory, or raise --memory-budget.",
            smallest_budget_bytes=needed,
        )
    return one_pass


def gpu_arena_bytes(pass_bytes: int, graph_bytes: int) -> int:
    """The most that ONNX Runtime may take for tensors on the GPU. It is generous, as no device has measured it."""
    return 2 * (graph_bytes + pass_bytes) + CONVOLUTION_WORKSPACE_BYTES

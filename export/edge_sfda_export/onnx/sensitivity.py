"""Finding, by trial on a camera's frames, which layers can run in int8."""

import math
from bisect import bisect_left
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import onnx
import torch

from edge_sfda.data.batching import batched
from edge_sfda.errors import CheckFailedError, InputError
from edge_sfda.memory.allocator import release_unused
from edge_sfda.progress import Progress, tracked
from edge_sfda.structures import Detections
from edge_sfda_export.camera import Camera
from edge_sfda_export.onnx.calibration import measure_peaks
from edge_sfda_export.onnx.graph import Graph
from edge_sfda_export.onnx.quantisation import to_int8
from edge_sfda_export.parity import TOLERANCES, Reference, collect_references, mutual_score_gaps
from edge_sfda_export.runners.onnx_runner import OnnxRunner
from edge_sfda_export.tensors import shape_of

TOLERANCE = TOLERANCES["int8"]
FAINT_BOXES_TOO = replace(TOLERANCE, above=0.1)
# Stricter than the parity check, because the search fits these frames and the check uses others.
REQUIRED_SHARE = 0.96
# With fewer products for each value that it reads or writes, a layer gains less than converting them costs.
FEWEST_PRODUCTS_PER_VALUE = 60
MOST_GROUPS, RANKING_FRAMES = 20, 8


class Quantised(NamedTuple):
    proto: onnx.ModelProto
    made_from: Graph
    sensitive_layers: tuple[str, ...]


def quantise(exact: Graph, smooth: Graph | None, camera: Camera, progress: Progress) -> Quantised:
    """`smooth` is the same model with smooth pooling, which is taken if the frames allow it."""
    progress("Calibrating", 0, 1)
    with OnnxRunner(exact.proto.SerializeToString(), torch.device("cpu"), lean=True) as runner:
        references = collect_references(runner, camera.frames(camera.calibration_paths), TOLERANCE)
    if sum(len(reference.found.above(TOLERANCE.above)) for reference in references) < TOLERANCE.fewest_boxes:
        raise InputError(
            f"The model finds too little in the frames of {camera.name} to calibrate int8. "
            "Give --images that show its objects, or choose another --precision."
        )
    graph = smooth if smooth and _holds(smooth.proto, references) else exact
    work = _worthwhile_work(graph)
    if not work:
        raise CheckFailedError("No layer of this model is large enough to gain by int8. Choose another --precision.")
    layers = [layer for layer in graph.hidden_layers if layer.input[1] in work]
    peaks = measure_peaks(graph.proto, layers, (reference.frame for reference in references))
    groups = list(batched(work, math.ceil(len(work) / MOST_GROUPS)))

    def with_int8(chosen: list[list[str]]) -> onnx.ModelProto:
        return to_int8(graph.proto, {name for group in chosen for name in group}, peaks)

    count = len(groups)
    if not _holds(with_int8(groups), references):
        few = references[:RANKING_FRAMES]
        in_float, harm = _detections(graph.proto, few), {}
        for group in tracked(groups, len(groups), "Trying each layer in int8", progress):
            gaps = mutual_score_gaps(in_float, _detections(with_int8([group]), few), FAINT_BOXES_TOO)
            # Capped, or the odd box that flips would drown the steady drift of all the others.
            harm[group[0]] = float(gaps.clamp(max=TOLERANCE.score).mean()) ** 2 / sum(work[name] for name in group)
        groups.sort(key=lambda group: harm[group[0]])
        progress("Leaving the sensitive layers in float", 0, 1)
        count = bisect_left(range(1, count), True, key=lambda first: not _holds(with_int8(groups[:first]), references))
    if not count:
        raise CheckFailedError("No layer of this model keeps its detections in int8. Choose another --precision.")
    left = {name for group in groups[count:] for name in group}
    return Quantised(with_int8(groups[:count]), graph, tuple(each.name for each in layers if each.input[1] in left))


def _worthwhile_work(graph: Graph) -> dict[str, int]:
    """Products per frame, by weight, of the layers that int8 would speed up. Several layers may share a weight."""
    weights = {each.name: each.dims for each in graph.proto.graph.initializer}
    shapes = {each.name: shape_of(each) for each in graph.proto.graph.value_info}
    work: Counter[str] = Counter()
    for layer in graph.hidden_layers:
        if layer.op_type == "MatMul" or len(layer.input) < 3:  # the rewrite takes layers that have their bias
            continue
        outputs, inputs, *kernel = weights[layer.input[1]]
        size, places = math.prod([outputs, inputs, *kernel]), math.prod(shapes[layer.output[0]]) // outputs
        if places > 1 and size >= FEWEST_PRODUCTS_PER_VALUE * (outputs + inputs):
            work[layer.input[1]] += size * places
    return work


def _holds(proto: onnx.ModelProto, references: list[Reference]) -> bool:
    found = _detections(proto, references)
    gaps = mutual_score_gaps([reference.found for reference in references], found, TOLERANCE)
    return bool((gaps <= TOLERANCE.score).double().mean() >= REQUIRED_SHARE)


def _detections(proto: onnx.ModelProto, references: list[Reference]) -> list[Detections]:
    release_unused()
    with OnnxRunner(proto.SerializeToString(), torch.device("cpu"), lean=True) as runner:
        return [runner.infer(reference.frame) for reference in references]

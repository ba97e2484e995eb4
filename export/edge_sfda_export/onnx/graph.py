"""Tracing a detector's static forward pass into plain ONNX."""

import io
import json
import math
import warnings
from dataclasses import dataclass
from functools import cached_property

import onnx
import torch
from onnx import TensorProto

from edge_sfda.memory.allocator import release_unused
from edge_sfda.models.interface import ExportableDetector, ExportOptions
from edge_sfda.models.model import Model
from edge_sfda.structures import Size
from edge_sfda_export.tensors import INPUT, OUTPUTS, shape_of

# The newest that TensorRT 10.3, on JetPack 6, is known to read.
OPSET, IR_VERSION = 17, 8
CLASSES_KEY, PIXEL_RANGE_KEY = "edge_sfda.classes", "edge_sfda.pixel_range"
BACKGROUND_KEY = "edge_sfda.has_background"
LAYERS = ("Conv", "Gemm", "MatMul")
# What they read decides which box is taken, or where features are sampled.
DECIDING_INPUTS = {"TopK": 0, "ArgMax": 0, "GridSample": 1}


@dataclass(frozen=True)
class Graph:
    """A float32 graph, and what a change of precision must know about it."""

    proto: onnx.ModelProto
    can_pool_smoothly: bool

    @property
    def flags(self) -> frozenset[str]:
        """Tensors that hold a single truth value."""
        truths = (each for each in self.proto.graph.value_info if each.type.tensor_type.elem_type == TensorProto.BOOL)
        return frozenset(each.name for each in truths if math.prod(shape_of(each)) == 1)

    @cached_property
    def exact_tensors(self) -> frozenset[str]:
        """The box arithmetic: all that leads to an output or a decision, back to the last layers that have weights."""
        graph, layers = self.proto.graph, {layer.output[0] for layer in self._layers}
        exact = {each.name for each in graph.output}
        for node in reversed(graph.node):
            if node.op_type in DECIDING_INPUTS:
                exact.add(node.input[DECIDING_INPUTS[node.op_type]])
            if not exact.isdisjoint(node.output):
                exact.update(node.output if node.output[0] in layers else (*node.input, *node.output))
        return frozenset(exact)

    @property
    def hidden_layers(self) -> list[onnx.NodeProto]:
        return [layer for layer in self._layers if layer.output[0] not in self.exact_tensors]

    @property
    def _layers(self) -> list[onnx.NodeProto]:
        weights = {each.name for each in self.proto.graph.initializer if len(each.dims) > 1}
        return [node for node in self.proto.graph.node if node.op_type in LAYERS and node.input[1] in weights]


def trace(model: Model, frame_size: Size, export_options: ExportOptions) -> Graph:
    traced, can_pool_smoothly = _traced(model, frame_size, export_options)
    release_unused()  # each step holds several copies of the weights
    proto = onnx.load_from_string(traced)
    del traced
    proto = _slimmed(proto)
    release_unused()
    proto.ir_version = IR_VERSION
    spec = model.spec
    facts = {
        CLASSES_KEY: spec.classes[spec.first_label :],
        BACKGROUND_KEY: not spec.first_label,
        PIXEL_RANGE_KEY: spec.pixel_range,
    }
    onnx.helper.set_model_props(proto, {key: json.dumps(value) for key, value in facts.items()})
    return Graph(proto, can_pool_smoothly)


def _traced(model: Model, frame_size: Size, export_options: ExportOptions) -> tuple[bytes, bool]:
    """With the TorchScript exporter. docs/export.md says why."""
    detector = model.detector(torch.device("cpu"))
    assert isinstance(detector, ExportableDetector)
    network = detector.static_graph(frame_size, export_options).requires_grad_(False)
    blank = torch.zeros(1, *frame_size, 3, dtype=torch.uint8)
    traced = io.BytesIO()
    with warnings.catch_warnings():
        # The tracer warns that shapes become constants, which is the point, and that it is the older exporter.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network,
            (blank,),
            traced,  # type: ignore[arg-type]
            input_names=[INPUT],
            output_names=list(OUTPUTS),
            opset_version=OPSET,
            dynamo=False,
        )
    return traced.getvalue(), network.can_pool_smoothly


def _slimmed(proto: onnx.ModelProto) -> onnx.ModelProto:
    import onnxslim  # slow to import, and only export needs it
    from onnxslim.core.pattern.registry import get_fusion_patterns

    # Its global matchers remember the last nodes that they saw, and with those two copies of the weights.
    states = [(matcher, vars(matcher).copy()) for group in get_fusion_patterns().values() for matcher in group]
    try:
        return onnxslim.slim(proto)
    finally:
        for matcher, state in states:
            matcher.__dict__ = state

"""Tracing a detector's static forward pass into plain ONNX."""

import io
import json
import math
import warnings
from dataclasses import dataclass

import onnx
import torch
from onnx import TensorProto

from edge_sfda.detectors.model import Model
from edge_sfda.detectors.protocol import Economies
from edge_sfda.device.allocator import release_unused
from edge_sfda.structures import Size
from edge_sfda_export.tensors import INPUT, OUTPUTS, shape_of

# The newest that TensorRT 10.3, on JetPack 6, is known to read.
OPSET, IR_VERSION = 17, 8
CLASSES_KEY, PIXEL_RANGE_KEY = "edge_sfda.classes", "edge_sfda.pixel_range"
LAYERS = ("Conv", "Gemm")


@dataclass(frozen=True)
class Graph:
    """A float32 graph, and what a change of precision must know about it."""

    proto: onnx.ModelProto
    output_weights: frozenset[str]
    can_pool_smoothly: bool

    @property
    def flags(self) -> frozenset[str]:
        """Tensors that hold a single truth value."""
        truths = (each for each in self.proto.graph.value_info if each.type.tensor_type.elem_type == TensorProto.BOOL)
        return frozenset(each.name for each in truths if math.prod(shape_of(each)) == 1)

    def is_output_layer(self, node: onnx.NodeProto) -> bool:
        return node.op_type in LAYERS and node.input[1] in self.output_weights

    @property
    def hidden_layers(self) -> list[onnx.NodeProto]:
        weights = {each.name for each in self.proto.graph.initializer} - self.output_weights
        return [node for node in self.proto.graph.node if node.op_type in LAYERS and node.input[1] in weights]


def trace(model: Model, frame_size: Size, economies: Economies) -> Graph:
    traced, output_weights, can_pool_smoothly = _traced(model, frame_size, economies)
    release_unused()  # each step holds several copies of the weights
    proto = onnx.load_from_string(traced)
    del traced
    proto = _slimmed(proto)
    release_unused()
    proto.ir_version = IR_VERSION
    facts = {CLASSES_KEY: model.spec.classes, PIXEL_RANGE_KEY: model.spec.pixel_range}
    onnx.helper.set_model_props(proto, {key: json.dumps(value) for key, value in facts.items()})
    return Graph(proto, output_weights, can_pool_smoothly)


def _traced(model: Model, frame_size: Size, economies: Economies) -> tuple[bytes, frozenset[str], bool]:
    """With the TorchScript exporter. docs/export.md says why."""
    network = model.detector(torch.device("cpu")).static_graph(frame_size, economies).requires_grad_(False)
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
    exact = {parameter for layer in network.output_layers for parameter in layer.parameters()}
    names = [name for name, parameter in network.named_parameters(remove_duplicate=False) if parameter in exact]
    return traced.getvalue(), frozenset(names), network.can_pool_smoothly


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

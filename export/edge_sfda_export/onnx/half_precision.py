"""Rewriting a float32 graph so that its hidden layers run in float16, and its box arithmetic does not."""

import numpy as np
import onnx
from onnx import TensorProto

from edge_sfda_export.onnx.graph import Graph
from edge_sfda_export.onnx.graph_writer import GraphWriter

# Other frames will go further than those measured, and float16 ends at 65504.
LARGEST_SAFE = 16_000.0


def to_fp16(graph: Graph) -> onnx.ModelProto:
    """Half precision spreads from the hidden layers, through whatever reads them, up to the box arithmetic."""
    writer, source = GraphWriter(graph.proto), graph.proto.graph
    floats = {each.name for each in source.value_info if each.type.tensor_type.elem_type == TensorProto.FLOAT}
    floats |= {each.name for each in source.initializer if each.data_type == TensorProto.FLOAT}
    hidden = {layer.output[0] for layer in graph.hidden_layers}
    exact = graph.exact_tensors
    halves, converted = set[str](), dict[str, str]()

    def typed(name: str, half: bool) -> str:
        if name not in floats or half == (name in halves):
            return name
        if name not in converted:
            if name in writer.constants:
                converted[name] = writer.constant(f"{name}/half", writer.value(name).astype(np.float16))
            else:
                to = TensorProto.FLOAT16 if half else TensorProto.FLOAT
                converted[name] = writer.add("Cast", [name], f"{name}/cast", to=to)
        return converted[name]

    for node in source.node:
        half = node.output[0] in hidden or (not halves.isdisjoint(node.input) and node.output[0] not in exact)
        data = 1 if node.op_type == "Resize" else len(node.input)  # its scales are always float32
        writer.copy(node, [*(typed(name, half) for name in node.input[:data]), *node.input[data:]])
        if half:
            halves.update(node.output)
    return writer.finish()

"""Turning selections into branches, so that work whose result would be thrown away is not done."""

import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from edge_sfda_export.onnx.graph_writer import GraphWriter


def with_branches(source: onnx.ModelProto, flags: frozenset[str]) -> onnx.ModelProto:
    """Each `Where(flag, computed, constant)` becomes an `If`. Both branches have the constant's fixed shape."""
    writer, nodes = GraphWriter(source), list(source.graph.node)
    choices = [node for node in nodes if node.op_type == "Where" and node.input[0] in flags]
    if not choices:
        return source
    bodies = {choice.output[0]: _only_for(choice, nodes, writer) for choice in choices}
    moved = {node.output[0] for body in bodies.values() for node in body}
    for node in nodes:
        if (result := node.output[0]) in bodies:
            flag, computed, otherwise = node.input
            like = writer.constants[otherwise]
            fallback = [helper.make_node("Identity", [otherwise], [f"{result}/else"])]
            then_branch = _branch(bodies[result], computed, like, writer)
            else_branch = _branch(fallback, f"{result}/else", like, writer)
            writer.add("If", [flag], result, then_branch=then_branch, else_branch=else_branch)
        elif result not in moved:
            writer.copy(node, node.input)
    return writer.finish()


def _only_for(choice: NodeProto, nodes: list[NodeProto], writer: GraphWriter) -> list[NodeProto]:
    """The nodes that serve nothing but its computed input, in order."""
    inside, body = {choice.output[0]}, []
    for node in reversed(nodes):
        readers = [reader for name in node.output for reader in writer.readers[name]]
        if readers and choice.input[0] not in node.output and all(each.output[0] in inside for each in readers):
            inside.add(node.output[0])
            body.append(node)
    return body[::-1]


def _branch(body: list[NodeProto], result: str, like: TensorProto, writer: GraphWriter) -> onnx.GraphProto:
    """It gets its own copy of int8 constants: neither TensorRT nor ONNX Runtime will use those of the outer graph."""
    output = helper.make_tensor_value_info(result, like.data_type, like.dims)
    branch, own = helper.make_graph(body, result, [], [output]), {}
    for node in branch.node:
        for place, name in enumerate(node.input):
            if node.op_type in ("QuantizeLinear", "DequantizeLinear") and name in writer.constants:
                node.input[place] = own[name] = f"{result}/{name}"
    branch.initializer.extend(numpy_helper.from_array(writer.value(name), local) for name, local in own.items())
    return branch

"""Building an edited copy of a graph, node by node."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper


class GraphWriter:
    """It starts with the source's constants and no nodes."""

    def __init__(self, source: onnx.ModelProto) -> None:
        self.source, self.nodes = source, list[NodeProto]()
        self.constants = {each.name: each for each in source.graph.initializer}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in source.graph.node:
            for name in node.input:
                self.readers[name].append(node)

    def value(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self.constants[name])

    def constant(self, name: str, value: np.ndarray) -> str:
        self.constants[name] = numpy_helper.from_array(value, name)
        return name

    def add(self, operator: str, inputs: Sequence[str], output: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def copy(self, node: NodeProto, inputs: Sequence[str], outputs: Sequence[str] = ()) -> None:
        self.nodes.append(helper.make_node(node.op_type, inputs, outputs or node.output, node.name))
        self.nodes[-1].attribute.extend(node.attribute)

    def finish(self, outputs: Sequence[onnx.ValueInfoProto] = ()) -> onnx.ModelProto:
        """Constants that no node reads are dropped."""
        nested = [inner for node in self.nodes for attribute in node.attribute for inner in attribute.g.node]
        old, read = self.source.graph, {name for node in (*self.nodes, *nested) for name in node.input}
        graph = helper.make_graph(self.nodes, old.name, old.input, outputs or old.output)
        proto = helper.make_model(graph, ir_version=self.source.ir_version, opset_imports=self.source.opset_import)
        proto.graph.initializer.extend(each for name, each in self.constants.items() if name in read)
        proto.metadata_props.extend(self.source.metadata_props)
        return proto

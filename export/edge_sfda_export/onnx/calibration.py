"""Measuring how large each layer's input and output get on a camera's frames."""

from collections.abc import Iterable

import numpy as np
import onnx
from torch import Tensor

from edge_sfda import optional
from edge_sfda_export.onnx.graph_writer import GraphWriter
from edge_sfda_export.runners.onnx_runner import CPU, session_options
from edge_sfda_export.tensors import INPUT, to_input

# These activations give zero for all that lies this far below zero, so such values need no room.
DISCARDS_BELOW = {"Relu": 0.0, "HardSwish": 3.0}


def measure_peaks(source: onnx.ModelProto, layers: list[onnx.NodeProto], frames: Iterable[Tensor]) -> dict[str, float]:
    """The largest magnitude that matters, by tensor name. The graph reduces each tensor as soon as it is made."""
    writer = GraphWriter(source)
    wanted = {name for layer in layers for name in (layer.input[0], layer.output[0])}
    makers, written = {name: node for node in source.graph.node for name in node.output}, set[str]()
    names, probes = [name for name in makers if name in wanted], []

    def write(name: str) -> None:
        """Depth first, so that few tensors are alive at once."""
        if name in makers and name not in written:
            node = makers[name]
            written.update(node.output)
            for needed in node.input:
                write(needed)
            writer.copy(node, node.input)

    for name in names:
        write(name)
        probes += [writer.add(how, [name], f"{name}/{how}", keepdims=0) for how in ("ReduceMin", "ReduceMax")]
    outputs = [onnx.helper.make_tensor_value_info(probe, onnx.TensorProto.FLOAT, []) for probe in probes]

    runtime, options = optional.onnxruntime(), session_options(lean=True)
    options.execution_order = runtime.ExecutionOrder.PRIORITY_BASED  # the default would keep every tensor to the end
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = runtime.InferenceSession(writer.finish(outputs).SerializeToString(), options, [CPU])
    readings = np.array([session.run(None, {INPUT: to_input(frame).numpy()}) for frame in frames])
    peaks = {}
    for name, lowest, highest in zip(names, readings[:, 0::2].min(0), readings[:, 1::2].max(0), strict=True):
        depth = max(DISCARDS_BELOW.get(reader.op_type, np.inf) for reader in writer.readers[name])
        peaks[name] = float(max(highest, min(-lowest, depth)))
    return peaks

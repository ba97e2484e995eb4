"""Rewriting chosen layers of a float32 graph to int8, with QuantizeLinear and DequantizeLinear pairs.

Everything is symmetric and biases stay float, because TensorRT takes nothing else. ONNX Runtime on x86 runs
such a layer in int8 only if no pair around it has a second reader, which shapes the rest.
"""

from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import NodeProto

from edge_sfda_export.onnx.graph import LAYERS
from edge_sfda_export.onnx.graph_writer import GraphWriter

ACTIVATION_STEPS = 127
# Seven bits: without VNNI, x86 adds pairs of products in 16 bits, and full weights would overflow there alone.
WEIGHT_STEPS = 63
NUDGE = 1e-5  # between the scales of one tensor's readers, or their pairs would be merged


def weight_steps(weight: np.ndarray) -> np.ndarray:
    """One for each output channel, shaped to divide the weight."""
    return np.abs(weight).max(tuple(range(1, weight.ndim)), keepdims=True).clip(min=1e-12) / WEIGHT_STEPS


def to_int8(source: onnx.ModelProto, layers: Collection[str], limits: Mapping[str, float]) -> onnx.ModelProto:
    """`layers` are named by their weights. `limits` holds the largest magnitude to represent, by tensor."""
    writer = _Int8Writer(source, limits)
    for node in source.graph.node:
        if node.op_type in LAYERS and node.input[1] in layers:
            writer.layer(node)
        else:
            writer.copy(node, node.input)
    return writer.finish()


class _Int8Writer(GraphWriter):
    def __init__(self, source: onnx.ModelProto, limits: Mapping[str, float]) -> None:
        super().__init__(source)
        self.limits, self.already_rounded = limits, set[str]()

    def layer(self, node: NodeProto) -> None:
        (data, weight, bias), [result] = node.input, node.output
        if data not in self.already_rounded:
            limit = self.limits[data] * (1 + NUDGE * self.readers[data].index(node))
            data = self._round(data, limit, f"{node.name}/input")
        inputs = [data, self._weight(weight, f"{node.name}/weight")]
        raw = f"{node.name}/product"
        if node.op_type == "Gemm":
            self.copy(node, inputs, [raw])
            self.add("Add", [raw, bias], result)
        elif len(self.readers[result]) == 1:
            self.copy(node, [*inputs, bias], [raw])
            self.already_rounded.add(self._round(raw, self.limits[result], result))
        else:  # the bias goes last, so that the pair has one reader
            self.copy(node, inputs, [raw])
            shift = self.value(bias).reshape(1, -1, 1, 1)
            rounded = self._round(raw, self.limits[result] + np.abs(shift).max(), f"{raw}/rounded")
            self.add("Add", [rounded, self.constant(f"{node.name}/shift", shift)], result)

    def _weight(self, name: str, result: str) -> str:
        weight = self.value(name)
        steps = weight_steps(weight)
        stored = self.constant(f"{name}/int8", (weight / steps).round().astype(np.int8))
        return self.add("DequantizeLinear", [stored, *self._scale(name, steps.ravel())], result, axis=0)

    def _round(self, tensor: str, limit: float, result: str) -> str:
        scale = self._scale(result, np.array(max(limit, 1e-12) / ACTIVATION_STEPS, np.float32))
        return self.add(
            "DequantizeLinear", [self.add("QuantizeLinear", [tensor, *scale], f"{result}/int8"), *scale], result
        )

    def _scale(self, name: str, steps: np.ndarray) -> list[str]:
        return [self.constant(f"{name}/step", steps), self.constant(f"{name}/zero", np.zeros(steps.shape, np.int8))]

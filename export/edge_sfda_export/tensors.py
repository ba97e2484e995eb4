"""The tensors of an exported graph. docs/export.md describes them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx
from torch import Tensor

from edge_sfda.structures import Detections

INPUT = "image"
OUTPUTS = ("boxes", "scores", "labels", "count")
MEANINGS = {
    "image": "batch, height, width, RGB",
    "boxes": "x1, y1, x2, y2 in frame pixels, best first",
    "scores": "zero past count",
    "labels": "index into classes",
    "count": "rows that are real",
}


@dataclass(frozen=True)
class TensorLayout:
    name: str
    dtype: str
    shape: tuple[int, ...]
    meaning: str


def layouts(tensors: Iterable[onnx.ValueInfoProto]) -> tuple[TensorLayout, ...]:
    return tuple(
        TensorLayout(
            each.name,
            onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type).name,
            shape_of(each),
            MEANINGS[each.name],
        )
        for each in tensors
    )


def shape_of(tensor: onnx.ValueInfoProto) -> tuple[int, ...]:
    return tuple(axis.dim_value for axis in tensor.type.tensor_type.shape.dim)


def to_input(frame: Tensor) -> Tensor:
    return frame.permute(1, 2, 0)[None].contiguous()


def from_outputs(outputs: Sequence[Tensor], first_label: int) -> Detections:
    """Copies, because a backend may reuse its buffers."""
    boxes, scores, labels, count = outputs
    real = slice(int(count[0]))
    return Detections(boxes[0, real].clone(), scores[0, real].clone(), labels[0, real].long() + first_label)

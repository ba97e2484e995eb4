"""The tensors of an exported graph. docs/export.md describes them."""

from collections.abc import Sequence

from torch import Tensor

from edge_sfda.structures import Detections

INPUT = "image"
OUTPUTS = ("boxes", "scores", "labels", "count")


def to_input(frame: Tensor) -> Tensor:
    return frame.permute(1, 2, 0)[None].contiguous()


def from_outputs(outputs: Sequence[Tensor]) -> Detections:
    """Copies, because a backend may reuse its buffers."""
    boxes, scores, labels, count = outputs
    real = slice(int(count[0]))
    return Detections(boxes[0, real].clone(), scores[0, real].clone(), labels[0, real].long())

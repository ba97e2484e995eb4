"""Does an exported file find the same boxes as stock PyTorch, on real frames?"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torch import Tensor

from edge_sfda.data.frames import FrameFolder
from edge_sfda.evaluation.runner import Runner
from edge_sfda.structures import Detections, Size, size_of

FRAMES_WITH_BOXES, EMPTY_FRAMES = 8, 2
BOX_TOLERANCE = 0.5  # pixels
SCORE_TOLERANCE = 0.005
# Rounding can tip a box over the score threshold (0.05), so the faintest need no partner.
COMPARED_ABOVE = 0.06
# It can also tip a pair over an NMS threshold, which swaps one box for another.
REQUIRED_SHARE = 0.98


@dataclass(frozen=True)
class Parity:
    status: Literal["passed", "failed", "not-run"]
    detail: str


@dataclass(frozen=True)
class Reference:
    frame: Tensor
    found: Detections


def collect_references(runner: Runner, frames: FrameFolder, paths: list[Path], size: Size) -> list[Reference]:
    """Run until enough frames of that size have had detections. Keep a few empty ones too."""
    with_boxes: list[Reference] = []
    empty: list[Reference] = []
    for _, frame in frames.stream(paths):
        if size_of(frame) != size:
            continue
        reference = Reference(frame, runner.infer(frame))
        if len(reference.found.above(COMPARED_ABOVE)):
            with_boxes.append(reference)
        elif len(empty) < EMPTY_FRAMES:
            empty.append(reference)
        if len(with_boxes) == FRAMES_WITH_BOXES:
            break
    return with_boxes + empty


def check_parity(runner: Runner, references: list[Reference]) -> Parity:
    matched = compared = 0
    for reference in references:
        found = runner.infer(reference.frame)
        if not (found.boxes.isfinite().all() and found.scores.isfinite().all()):
            return Parity("failed", "it returns NaN or infinity")
        for one, other in (
            (reference.found, found),
            (found, reference.found),
        ):  # missing boxes, then extra ones
            wanted = one.above(COMPARED_ABOVE)
            compared += len(wanted)
            matched += int(_has_partner(wanted, other).sum())
    if not compared:
        return Parity("not-run", "the model finds nothing in these frames, so they prove nothing")
    detail = f"{matched / compared:.1%} of {(compared + 1) // 2} boxes on {len(references)} frames match PyTorch"
    return Parity("passed" if matched >= REQUIRED_SHARE * compared else "failed", detail)


def _has_partner(wanted: Detections, offered: Detections) -> Tensor:
    return (
        (wanted.labels[:, None] == offered.labels)
        & ((wanted.scores[:, None] - offered.scores).abs() <= SCORE_TOLERANCE)
        & ((wanted.boxes[:, None] - offered.boxes).abs().amax(2) <= BOX_TOLERANCE)
    ).any(1)

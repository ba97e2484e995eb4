"""Does an exported file find the same boxes as stock PyTorch, on real frames?"""

import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain
from tempfile import SpooledTemporaryFile
from typing import Literal

import torch
from torch import Tensor
from torchvision.ops import box_iou

from edge_sfda.evaluation.runner import Runner
from edge_sfda.structures import Detections, size_of

Precision = Literal["fp32", "fp16", "int8"]

SAME_PLACE = 0.5  # pixels
EMPTY_FRAMES = 2
REFERENCE_BYTES = 200_000_000  # of all the frames that a check uses
LARGEST_IN_MEMORY = 500_000  # bytes of one


@dataclass(frozen=True)
class Tolerance:
    """A box above a score needs a partner of its class, with nearly its score and place."""

    above: float  # rounding tips faint boxes over the model's threshold, so they need no partner
    score: float
    iou: float  # the overlap that will do in place of being within SAME_PLACE
    share: float  # of the boxes; rounding also tips pairs over an NMS threshold, which swaps one box for another
    frames: int  # with such boxes, to look for
    fewest_boxes: int

    def with_rounded_frames(self) -> "Tolerance":
        """A library that resizes in bytes adds noise, which the graph does not. It moves scores as float16 does."""
        return max(self, TOLERANCES["fp16"], key=lambda each: each.score)

    def with_fewer_proposals(self) -> "Tolerance":
        """A neighbouring proposal then stands in for many a box, and the faint ones go."""
        return replace(TOLERANCES["int8"], above=0.5, share=min(self.share, 0.95))


TOLERANCES: dict[Precision, Tolerance] = {
    "fp32": Tolerance(above=0.06, score=0.005, iou=math.inf, share=0.98, frames=8, fewest_boxes=1),
    "fp16": Tolerance(above=0.1, score=0.03, iou=0.8, share=0.95, frames=16, fewest_boxes=1),
    "int8": Tolerance(above=0.3, score=0.1, iou=0.5, share=0.9, frames=24, fewest_boxes=10),
}


@dataclass(frozen=True)
class Parity:
    status: Literal["passed", "failed", "not-run"]
    detail: str
    provider: str | None = None  # that ran the file


class Reference:
    """A frame and what was found in it. A large frame waits in a temporary file, as cameras overwrite theirs."""

    def __init__(self, frame: Tensor, found: Detections) -> None:
        self.found, self._shape = found, (*size_of(frame), 3)
        self._pixels = SpooledTemporaryFile(LARGEST_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._pixels.close)
        for row in frame.permute(1, 2, 0).numpy():  # so that no second copy is ever whole
            self._pixels.write(row.tobytes())

    @property
    def frame(self) -> Tensor:
        self._pixels.seek(0)
        pixels = torch.empty(self._shape, dtype=torch.uint8)
        for row in pixels.numpy():
            row.data.cast("B")[:] = self._pixels.read(row.nbytes)
        return pixels.permute(2, 0, 1)


def collect_references(runner: Runner, frames: Iterable[Tensor], tolerance: Tolerance) -> list[Reference]:
    """Run until enough frames have had detections. Keep a few empty ones too, after those."""
    with_boxes: list[Reference] = []
    empty: list[Reference] = []
    for frame in frames:
        found = runner.infer(frame)
        if len(found.above(tolerance.above)):
            with_boxes.append(Reference(frame, found))
        elif len(empty) < EMPTY_FRAMES:
            empty.append(Reference(frame, found))
        if len(with_boxes) >= min(tolerance.frames, REFERENCE_BYTES / frame.nbytes):
            break
    return with_boxes + empty


def check_parity(runner: Runner, references: list[Reference], tolerance: Tolerance) -> Parity:
    # A black frame ties all its scores, so its boxes cannot be compared. They must still be numbers.
    black = (reference.frame.zero_() for reference in references[:1])
    results = list(map(runner.infer, chain((reference.frame for reference in references), black)))
    if not all(found.boxes.isfinite().all() and found.scores.isfinite().all() for found in results):
        return Parity("failed", "it returns NaN or infinity", runner.provider)
    gaps = mutual_score_gaps([reference.found for reference in references], results, tolerance)
    boxes, share = (len(gaps) + 1) // 2, float((gaps <= tolerance.score).double().mean())
    detail = f"{share:.1%} of {boxes} boxes on {len(references)} frames match PyTorch"
    if share < tolerance.share:
        return Parity("failed", f"{detail}, and {tolerance.share:.0%} must", runner.provider)
    if boxes < tolerance.fewest_boxes:
        return Parity(
            "not-run", f"{boxes} boxes score above {tolerance.above} in these frames, too few to prove anything"
        )
    return Parity("passed", detail, runner.provider)


def mutual_score_gaps(expected: list[Detections], found: list[Detections], tolerance: Tolerance) -> Tensor:
    """For missing boxes and extra ones alike."""
    pairs = [pair for both in zip(expected, found, strict=False) for pair in (both, both[::-1])]
    return torch.cat([torch.empty(0), *(score_gaps(one, other, tolerance) for one, other in pairs)])


def score_gaps(wanted: Detections, offered: Detections, tolerance: Tolerance) -> Tensor:
    """How far each compared box's score is from that of a box of its class and place, or from zero without one."""
    wanted = wanted.above(tolerance.above)
    close = (wanted.boxes[:, None] - offered.boxes).abs().amax(2) <= SAME_PLACE
    alike = (wanted.labels[:, None] == offered.labels) & (
        close | (box_iou(wanted.boxes, offered.boxes) >= tolerance.iou)
    )
    partners = torch.cat([offered.scores * alike, torch.zeros(len(wanted), 1)], 1)
    return (wanted.scores[:, None] - partners).abs().amin(1)

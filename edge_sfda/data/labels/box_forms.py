"""The ways in which four numbers state a box, and noticing a file that uses another way than its format's."""

import logging
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torchvision.ops import box_convert

from edge_sfda.errors import InputError
from edge_sfda.structures import Size

log = logging.getLogger(__name__)

Quad = tuple[float, float, float, float]
SizedBoxes = Sequence[tuple[Sequence[float], Size]]  # each box's four numbers, and the size of its frame

CORNERS, CORNER_AND_SIZE, CENTRE_AND_SIZE = "xyxy", "xywh", "cxcywh"
FORMS = {
    CORNERS: "two corners (left, top, right, bottom)",
    CORNER_AND_SIZE: "a corner and a size (left, top, width, height)",
    CENTRE_AND_SIZE: "a centre and a size (x, y, width, height)",
}
LARGEST_SHARE = 2.0  # a box may hang over the edge, but larger numbers are pixels
OVERHANG = 0.01  # of the frame; rounding explains this much
FEWEST_MISFITS, MANY_MISFITS = 3, 0.1  # boxes, and their share of all


def are_shares(source: Path, boxes: SizedBoxes, form: str) -> bool:
    """Whether boxes that should be in pixels are in shares of the frame. Their form is checked too."""
    numbers = as_table(box for box, _ in boxes)
    sides = as_table((width, height) * 2 for _, (height, width) in boxes)
    small = (numbers.abs() <= LARGEST_SHARE).all(1)
    if len(numbers) and small.all() and (numbers[:, 2:] % 1).any():
        check_form(source, numbers, form)
        log.warning("The boxes of %s are not in pixels. Reading them as shares of the frame, from 0 to 1.", source)
        return True
    # One speck in the corner is a slip of the mouse.
    if len(odd := numbers[small & ((numbers[:, 2:] > 0) & (numbers[:, 2:] < 1)).all(1)]) > 1:
        raise InputError(
            f"{source} mixes boxes in pixels with {len(odd)} in shares of the frame, such as {odd[0].tolist()}. "
            "Give them all in pixels."
        )
    check_form(source, numbers / sides, form)
    if len(numbers) >= 10 and numbers.max() <= 100 and sides.min() >= 200:
        log.warning("No number in the boxes of %s is over 100. If they are in percent, convert them to pixels.", source)
    return False


def check_form(source: Path, shares: Tensor, form: str) -> None:
    """Object if many of the (N, 4) boxes do not fit their frames, and all would in another form."""
    for other in [other for other in FORMS if fits_better(shares, form, shares, other)]:
        finding = (
            f"Many boxes in {source} do not fit their frames as {FORMS[form]}, "
            f"which its format asks for, but all do as {FORMS[other]}."
        )
        # Sizes hardly ever pass for far corners, but true boxes that hang over one edge can fit in another form.
        if other == CORNERS:
            raise InputError(f"{finding} Convert them.")
        log.warning("%s If that is what they are, convert them.", finding)


def fits_better(shares: Tensor, form: str, other_shares: Tensor, other_form: str) -> bool:
    many = max(FEWEST_MISFITS, MANY_MISFITS * len(shares))
    return misfits(shares, form) >= many and not misfits(other_shares, other_form)


def misfits(shares: Tensor, form: str) -> int:
    """How many boxes are inside out, or reach out of the frame."""
    corners = box_convert(shares, form, CORNERS)
    outside = ((corners < -OVERHANG) | (corners > 1 + OVERHANG)).any(1)
    return int((outside | (corners[:, 2:] < corners[:, :2]).any(1)).sum())


def as_table(boxes: Iterable[Sequence[float]]) -> Tensor:
    return torch.tensor(list(boxes), dtype=torch.float64).view(-1, 4)


def in_pixels(shares: Sequence[float], size: Size) -> Quad:
    height, width = size
    return shares[0] * width, shares[1] * height, shares[2] * width, shares[3] * height


def around_points(xs: Sequence[float], ys: Sequence[float]) -> Quad:
    return min(xs), min(ys), max(xs), max(ys)


def around_turned(corners: Quad, degrees: float) -> Quad:
    """The upright box around one that is turned about its centre, as CVAT's `rotation` is."""
    if not degrees:
        return corners
    x1, y1, x2, y2 = corners
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    x, y, across, down = (x1 + x2) / 2, (y1 + y2) / 2, (x2 - x1) / 2, (y2 - y1) / 2
    across, down = across * cos + down * sin, across * sin + down * cos
    return x - across, y - down, x + across, y + down

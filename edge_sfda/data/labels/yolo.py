"""YOLO text: for each frame a file whose lines are a class and a box's centre and size, as shares of the frame.

More numbers may follow the box (a confidence, a track id, keypoints), or an outline may take its place.
"""

import logging
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from edge_sfda.data.frames.stills import upright_size
from edge_sfda.data.labels import box_forms
from edge_sfda.data.labels.annotations import Box, LabelledFrame, Labels
from edge_sfda.data.labels.box_forms import CENTRE_AND_SIZE, LARGEST_SHARE, OVERHANG, Quad, as_table
from edge_sfda.data.labels.class_names import numbered
from edge_sfda.data.labels.other_formats import refuse_other_format
from edge_sfda.data.labels.yolo_data_set import read_data_set, read_text
from edge_sfda.data.labels.yolo_names import find_names
from edge_sfda.errors import InputError

log = logging.getLogger(__name__)

MOST_CLASSES = 100_000


class _Line(NamedTuple):
    file: Path
    number: int
    category: int
    values: Sequence[float]  # all that follow the class

    def fault(self, cause: str) -> InputError:
        return _fault(self.file, self.number, cause)


def read_yolo(source: Path, images: Path, files: dict[Path, Path | None], description: Path | None = None) -> Labels:
    """`files` gives each frame's label file, if it has one. Class 0 becomes category 1, as 0 is the background."""
    present = [file for file in files.values() if file]
    lines = [line for file in present for line in _lines(file)]
    used = {line.category for line in lines}
    data_set, sure = (read_data_set(description), True) if description else find_names(source, images, present, used)
    names = data_set.names if data_set else {}
    if data_set and names and sure:
        log.info("The class names come from %s.", data_set.file)
        for line in (line for line in lines if line.category not in names):
            raise line.fault(f"{line.category - 1} is not one of the {len(names)} named classes in {data_set.file}")

    shapes = _shapes(source, lines, bool(data_set and data_set.keypoints))
    by_file = defaultdict(list)
    for line, corners in zip(lines, shapes, strict=True):
        by_file[line.file].append((corners, line.category))
    frames = []
    for frame, file in files.items():
        size = upright_size(frame)
        boxes = (
            [Box(box_forms.in_pixels(corners, size), category) for corners, category in by_file[file]] if file else []
        )
        frames.append(LabelledFrame.of(frame, size, boxes))
    last = max((int(frame.categories.max()) for frame in frames if len(frame.categories)), default=0)
    distant = data_set.file if data_set and not sure else None
    return Labels(source, frames, names or numbered(last), id_offset=1, box_form=CENTRE_AND_SIZE, distant_names=distant)


def _lines(file: Path) -> Iterator[_Line]:
    for number, line in enumerate(read_text(file).splitlines(), 1):
        if not (text := line.partition("#")[0].strip()):
            continue
        # Commas are decimal in a line that has spaces and no points, and else they part the numbers.
        decimal = "." not in text and len(text.split()) >= 5 and ", " not in text
        try:
            index, x, y, w, h, *more = map(float, text.replace(",", "." if decimal else " ").split())
        except ValueError as error:
            raise _fault(file, number, f"{line[:60]!r} is not five numbers: class, x, y, width, height") from error
        if not (index.is_integer() and 0 <= index < MOST_CLASSES):
            raise _fault(file, number, f"{index:g} is not a class number, counted from 0")
        yield _Line(file, number, int(index) + 1, array("d", (x, y, w, h, *more)))


def _fault(file: Path, number: int, cause: str) -> InputError:
    refuse_other_format(file)
    return InputError(f"{file}, line {number}: {cause}.")


def _shapes(source: Path, lines: list[_Line], keypoints: bool) -> list[Quad]:
    """Each line's corners, in shares. One line cannot show what its numbers are, so all the long ones decide."""
    long = [line.values for line in lines if len(line.values) > 5]
    ends = [values[-1] for values in long]
    tracked = all(end.is_integer() for end in ends) and (
        max(ends, default=0) > 1 or all(len(values) == 6 for values in long)
    )
    outlines = not (keypoints or all(map(_has_visibilities, long)) or all(map(_repeats_its_outline, long)))
    if outlines and not tracked and _may_be_keypoints(long):
        raise InputError(
            f"The lines in {source} may be outlines, or boxes with keypoints. For keypoints, state kpt_shape in the "
            "data set's YAML file. For outlines, export boxes instead."
        )
    shapes, boxes = [], []
    for line in lines:
        values = line.values
        count = (len(values) - tracked) // 2 * 2 if outlines else 4  # an odd one out is a confidence
        if not all(abs(share) <= LARGEST_SHARE for share in values[: max(count, 4)]):
            raise line.fault("the box must be in shares of the frame, from 0 to 1, not in pixels")
        if len(values) == 5 and not (0 <= values[4] <= 1 or values[4].is_integer()):
            raise line.fault(f"{values[4]:g} is no confidence or track id. Give a turned box as its four corners")
        if count > 4:
            shapes.append(box_forms.around_points(values[:count:2], values[1:count:2]))
        else:
            shapes.append(_corners(values))
            boxes.append(values)
    _check_order(source, boxes)
    return shapes


def _check_order(source: Path, boxes: list[Sequence[float]]) -> None:
    scored = [values for values in boxes if len(values) == 5]
    first, last = as_table(values[:4] for values in scored), as_table(values[1:] for values in scored)
    if box_forms.fits_better(first, CENTRE_AND_SIZE, last, CENTRE_AND_SIZE):
        raise InputError(f"The lines in {source} seem to have a confidence before the box. Put it last, or remove it.")
    box_forms.check_form(source, as_table(values[:4] for values in boxes), CENTRE_AND_SIZE)


def _corners(values: Sequence[float]) -> Quad:
    x, y, w, h = values[:4]
    return x - w / 2, y - h / 2, x + w / 2, y + h / 2


def _has_visibilities(values: Sequence[float]) -> bool:
    """A keypoint's third number is 0, 1 or 2."""
    return len(values) % 3 == 1 and all(flag in (0, 1, 2) for flag in values[6::3])


def _repeats_its_outline(values: Sequence[float]) -> bool:
    """Some converters write the box, and then the outline."""
    around = box_forms.around_points(values[4::2], values[5::2])
    return all(abs(one - other) <= OVERHANG for one, other in zip(around, _corners(values), strict=True))


def _may_be_keypoints(long: list[Sequence[float]]) -> bool:
    """Lines of one length, whose first four numbers make a box in the frame that holds the points after them."""
    if len({len(values) for values in long}) != 1 or all(map(_is_oriented_box, long)):
        return False
    if box_forms.misfits(as_table(values[:4] for values in long), CENTRE_AND_SIZE) > len(long) / 10:
        return False
    for step in (2, 3):
        inside = [
            abs(x - values[0]) <= values[2] / 2 + OVERHANG and abs(y - values[1]) <= values[3] / 2 + OVERHANG
            for values in long
            for x, y in zip(values[4::step], values[5::step], strict=False)
            if x or y  # a hidden keypoint is at 0, 0
        ]
        if sum(inside) >= 0.9 * len(inside):
            return True
    return False


def _is_oriented_box(values: Sequence[float]) -> bool:
    """Four corners whose diagonals meet in the middle."""
    return len(values) in (8, 9) and all(
        abs(values[axis] + values[axis + 4] - values[axis + 2] - values[axis + 6]) <= OVERHANG for axis in (0, 1)
    )

"""YOLO text: for each frame a file whose lines are a class and a box's centre and size, as shares of the frame."""

import logging
from collections.abc import Iterator
from pathlib import Path

import yaml
from pydantic import BaseModel, NonNegativeInt, ValidationError

from edge_sfda.data.labels import Box, LabelledFrame, Labels
from edge_sfda.data.stills import upright_size
from edge_sfda.errors import InputError
from edge_sfda.structures import Size

log = logging.getLogger(__name__)

NAME_FILES = ("classes.txt", "*.names", "*.yaml", "*.yml")
FOLDERS_UP = 2  # as from labels/val
FURTHEST = 2.0  # frames; a box may hang over the edge, but larger numbers are pixels
MOST_CLASSES = 100_000


class _DataSet(BaseModel):
    names: list[str] | dict[NonNegativeInt, str]


def read_yolo(source: Path, files: dict[Path, Path | None], names_file: Path | None = None) -> Labels:
    """`files` gives each frame's label file, if it has one. Class 0 becomes category 1, as 0 is the background."""
    names = _read_names(names_file) if names_file else _names_near(source)
    frames = []
    for frame, file in files.items():
        size = upright_size(frame)
        frames.append(LabelledFrame.of(frame, size, list(_boxes(file, size, names)) if file else []))
    if not names:
        last = max((int(frame.categories.max()) for frame in frames if len(frame.categories)), default=0)
        names = {category: str(category) for category in range(1, last + 1)}
    return Labels(source, frames, names)


def _boxes(file: Path, size: Size, names: dict[int, str]) -> Iterator[Box]:
    height, width = size
    for number, line in enumerate(_text(file).splitlines(), 1):
        if not line.strip():
            continue
        place = f"{file}, line {number}"
        try:
            index, x, y, w, h = map(float, line.split())
        except ValueError as error:
            raise InputError(f"{place}: {line[:60]!r} is not five numbers: class, x, y, width, height.") from error
        if not all(abs(share) <= FURTHEST for share in (x, y, w, h)):
            raise InputError(f"{place}: {line[:60]!r} must be in shares of the frame, from 0 to 1, not in pixels.")
        if not (index.is_integer() and (index + 1 in names if names else 0 <= index < MOST_CLASSES)):
            known = f"one of the {len(names)} named classes" if names else "a class number"
            raise InputError(f"{place}: {index:g} is not {known}, counted from 0.")
        corners = (x - w / 2) * width, (y - h / 2) * height, (x + w / 2) * width, (y + h / 2) * height
        yield Box(corners, int(index) + 1)


def _names_near(source: Path) -> dict[int, str]:
    here = source.absolute()
    for folder in (here, *here.parents[:FOLDERS_UP]):
        files = [file for pattern in NAME_FILES for file in sorted(folder.glob(pattern))]
        found = {
            file: _read_names(file) for file in files if file.suffix in (".txt", ".names") or "names" in _text(file)
        }
        found = {file: names for file, names in found.items() if names}
        if len({tuple(names.items()) for names in found.values()}) > 1:
            raise InputError(f"{' and '.join(map(str, found))} name different classes. Remove all but one.")
        if found:
            file, names = found.popitem()
            log.info("The class names come from %s.", file)
            return names
    return {}


def _read_names(file: Path) -> dict[int, str]:
    if file.suffix in (".txt", ".names"):
        if not (lines := _text(file).strip().splitlines()):
            raise InputError(f"{file} is empty. List the class names in it, one to a line, or remove it.")
        return dict(enumerate(filter(None, map(str.strip, lines)), 1))
    try:
        content = yaml.load(_text(file), yaml.BaseLoader)  # all text, so that a class called "no" stays one
        if not isinstance(content, dict) or "names" not in content:
            return {}
        names = _DataSet.model_validate(content).names
    except (yaml.YAMLError, ValidationError) as error:
        raise InputError(f"{file} has no readable list of class names: {error}") from error
    return {index + 1: name for index, name in (names.items() if isinstance(names, dict) else enumerate(names))}


def _text(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error

"""Pascal VOC XML: one file of labels for each frame."""

import math
from pathlib import Path
from xml.etree import ElementTree

from edge_sfda.data.labels import Box, LabelledFrame, Labels, plain
from edge_sfda.data.stills import upright_size
from edge_sfda.errors import InputError
from edge_sfda.structures import Size

CORNERS = ("xmin", "ymin", "xmax", "ymax")
Object = tuple[str, list[float], bool]  # name, corners, difficult


def read_voc(source: Path, files: dict[Path, Path | None]) -> Labels:
    """`files` gives each frame's label file, if it has one."""
    parsed = {frame: parse_voc(file) if file else (None, []) for frame, file in files.items()}
    everything = [each for _, objects in parsed.values() for each in objects]
    names = {plain(name): name for name, _, _ in reversed(everything)}
    id_of = {key: number for number, key in enumerate(sorted(names), 1)}
    # VOC counts pixels from 1, but many tools count from 0, which shows wherever a box touches the edge.
    first = 0 if any(min(corners) < 1 for _, corners, _ in everything) else 1
    frames = [
        LabelledFrame.of(
            frame,
            size or upright_size(frame),
            [
                Box((x1 - first, y1 - first, x2, y2), id_of[plain(name)], hard)
                for name, (x1, y1, x2, y2), hard in objects
            ],
        )
        for frame, (size, objects) in parsed.items()
    ]
    return Labels(source, frames, {number: names[key] for key, number in id_of.items()}, ids_are_given=False)


def parse_voc(file: Path) -> tuple[Size | None, list[Object]]:
    try:
        root = ElementTree.parse(file).getroot()
        if root.tag.rpartition("}")[2] != "annotation":
            raise ValueError(f"its root is <{root.tag}>, not <annotation>")
        height, width = (int(float(_text(root, f"size/{side}") or 0)) for side in ("height", "width"))
        return (height, width) if height and width else None, [_object(each) for each in root.iterfind("{*}object")]
    except (ElementTree.ParseError, ValueError, OverflowError, LookupError) as error:
        raise InputError(f"{file} is not a Pascal VOC label file: {error}.") from error


def _object(element: ElementTree.Element) -> Object:
    name, *corners = texts = [_text(element, place) for place in ("name", *(f"bndbox/{each}" for each in CORNERS))]
    if not all(texts):
        raise ValueError(f"an <object> has no <{('name', *CORNERS)[texts.index('')]}>")
    if not all(math.isfinite(float(corner)) for corner in corners):
        raise ValueError(f"a box has the corners {', '.join(corners)}")
    return name, [float(corner) for corner in corners], _text(element, "difficult").lower() in ("1", "1.0", "true")


def _text(element: ElementTree.Element, place: str) -> str:
    return element.findtext("/".join(f"{{*}}{tag}" for tag in place.split("/")), "").strip()

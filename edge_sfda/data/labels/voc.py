"""Pascal VOC XML: one file of labels for each frame."""

import math
import re
from pathlib import Path
from xml.etree import ElementTree

from edge_sfda.data.frames.stills import upright_size
from edge_sfda.data.labels.annotations import Box, LabelledFrame, Labels
from edge_sfda.data.labels.box_forms import CORNERS, are_shares, around_turned, in_pixels
from edge_sfda.data.labels.class_names import folded, plain
from edge_sfda.data.labels.other_formats import refuse_other_format
from edge_sfda.errors import InputError
from edge_sfda.structures import Size

CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
Object = tuple[str, list[float], bool]  # name, corners, difficult


def read_voc(source: Path, files: dict[Path, Path | None]) -> Labels:
    """`files` gives each frame's label file, if it has one."""
    parsed = {frame: parse_voc(file) if file else (None, []) for frame, file in files.items()}
    sizes = {frame: size or upright_size(frame) for frame, (size, _) in parsed.items()}
    everything = [each for _, objects in parsed.values() for each in objects]
    spellings = {plain(name): name for name, _, _ in reversed(everything)}
    names = dict(enumerate(sorted(spellings.values(), key=folded), 1))
    id_of = {plain(name): number for number, name in names.items()}
    sized = [(corners, sizes[frame]) for frame, (_, objects) in parsed.items() for _, corners, _ in objects]
    shares = are_shares(source, sized, CORNERS)
    # VOC counts pixels from 1, but many tools count from 0, which shows wherever a box touches the edge.
    first = 0 if any(min(corners) < 1 for _, corners, _ in everything) else 1

    def box(each: Object, size: Size) -> Box:
        name, (x1, y1, x2, y2), difficult = each
        corners = in_pixels((x1, y1, x2, y2), size) if shares else (x1 - first, y1 - first, x2, y2)
        return Box(corners, id_of[plain(name)], difficult)

    frames = [
        LabelledFrame.of(frame, sizes[frame], [box(each, sizes[frame]) for each in objects])
        for frame, (_, objects) in parsed.items()
    ]
    return Labels(source, frames, names, ids_are_given=False)


def parse_voc(file: Path) -> tuple[Size | None, list[Object]]:
    try:
        root = ElementTree.parse(file).getroot()
        if root.tag.rpartition("}")[2] != "annotation":
            raise ValueError(f"its root is <{root.tag}>, not <annotation>")
        sides = [_text(root, f"size/{side}") or "0" for side in ("height", "width")]
        commas = [text for each in root.iterfind(".//{*}bndbox/*") if "," in (text := (each.text or "").strip())]
        commas += [side for side in sides if "," in side]
        if commas and all(re.fullmatch(r"[1-9],\d{3}", text) for text in commas):
            raise ValueError(f"the comma in {commas[0]} may mark thousands or decimals. Remove it, or write a point")
        height, width = (int(_number(side)) for side in sides)
        return (height, width) if height and width else None, [_object(each) for each in root.iterfind("{*}object")]
    except (ElementTree.ParseError, ValueError, OverflowError, LookupError) as error:
        refuse_other_format(file)
        raise InputError(f"{file} is not a Pascal VOC label file: {error}.") from error


def _object(element: ElementTree.Element) -> Object:
    name, *corners = texts = [_text(element, place) for place in ("name", *(f"bndbox/{each}" for each in CORNER_TAGS))]
    if not all(texts):
        raise ValueError(f"an <object> has no <{('name', *CORNER_TAGS)[texts.index('')]}>")
    x1, y1, x2, y2 = map(_number, corners)
    if not all(map(math.isfinite, (x1, y1, x2, y2))):
        raise ValueError(f"a box has the corners {', '.join(corners)}")
    # A user's own attribute may have that name too.
    rotation = element.findtext("{*}attributes/{*}attribute[{*}name='rotation']/{*}value", "").strip()
    turned = around_turned((x1, y1, x2, y2), float(rotation) if re.fullmatch(r"-?\d+\.\d+", rotation) else 0)
    return name, list(turned), _text(element, "difficult").lower() in ("1", "1.0", "true")


def _number(text: str) -> float:
    return float(text.replace(",", "."))


def _text(element: ElementTree.Element, place: str) -> str:
    return element.findtext("/".join(f"{{*}}{tag}" for tag in place.split("/")), "").strip()

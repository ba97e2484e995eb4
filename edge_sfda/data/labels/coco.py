"""COCO JSON: labels in, detections out."""

import logging
import re
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import Annotated, Any
from urllib.parse import unquote

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeInt,
    PositiveInt,
    TypeAdapter,
)
from torchvision.ops import box_convert

from edge_sfda.data.frames import stills
from edge_sfda.data.frames.scanning import walk
from edge_sfda.data.labels.annotations import Box, LabelledFrame, Labels
from edge_sfda.data.labels.box_forms import CORNER_AND_SIZE, Quad, are_shares, around_points, around_turned, in_pixels
from edge_sfda.data.labels.other_formats import refuse_other_format
from edge_sfda.data.labels.pairing import pair_by_name
from edge_sfda.errors import InputError
from edge_sfda.files import read_json
from edge_sfda.structures import Detections, Size

log = logging.getLogger(__name__)

_CategoryId = Annotated[int | str, Field(union_mode="left_to_right")]  # so that "1" is 1
_EmptyIsNone = BeforeValidator(lambda value: value or None)
_POLYGONS = TypeAdapter(list[list[FiniteFloat]])


class _Image(BaseModel):
    id: int | str
    file_name: str
    width: int | None = None
    height: int | None = None


class _Attributes(BaseModel):
    rotation: FiniteFloat = 0


class _Mask(BaseModel):
    size: tuple[PositiveInt, PositiveInt]
    counts: str | list[NonNegativeInt]


class _Annotation(BaseModel):
    image_id: int | str
    category_id: _CategoryId | None
    bbox: Annotated[tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat] | None, _EmptyIsNone] = None
    segmentation: Any = None  # checked only where it is needed, as it is most of a file
    attributes: Annotated[_Attributes | Any, Field(union_mode="left_to_right")] = None  # CVAT's, or any other tool's
    iscrowd: bool | None = None
    difficult: bool | None = None


class _Category(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: _CategoryId
    name: str | None = None


class _File(BaseModel):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def read_coco(path: Path, folder: Path) -> Labels:
    try:
        content = read_json(path, _File, "a COCO label file")
    except InputError:
        refuse_other_format(path)
        raise
    numbers = [category.id for category in content.categories if isinstance(category.id, int)]
    ids_are_given = len(numbers) == len(content.categories)
    if not ids_are_given:
        numbers = list(range(1, len(content.categories) + 1))
    listed = list(zip(numbers, content.categories, strict=True))
    number_of: dict[int | str | None, int] = {category.id: number for number, category in listed}
    by_image = _by_image(path, content, number_of)

    paths = _frame_paths(path, [image.file_name for image in content.images], folder)
    sizes = [
        (image.height, image.width) if image.height and image.width else stills.upright_size(frame)
        for frame, image in zip(paths, content.images, strict=True)
    ]
    stated = [[(each, _bbox(path, each)) for each in by_image[str(image.id)]] for image in content.images]
    sized = [(bbox, size) for boxes, size in zip(stated, sizes, strict=True) for _, bbox in boxes]
    shares = are_shares(path, sized, CORNER_AND_SIZE)
    frames = [
        LabelledFrame.of(
            frame,
            size,
            [_box(each, bbox, number_of[each.category_id], size if shares else None) for each, bbox in boxes],
        )
        for frame, size, boxes in zip(paths, sizes, stated, strict=True)
    ]
    names = {number: str(category.id) if category.name is None else category.name for number, category in listed}
    return Labels(path, frames, names, ids_are_given, box_form=CORNER_AND_SIZE)


def coco_results(found: Detections, image_id: int) -> list[dict[str, object]]:
    rows = zip(
        box_convert(found.boxes, "xyxy", "xywh").tolist(),
        found.scores.tolist(),
        found.labels.tolist(),
        strict=True,
    )
    return [{"image_id": image_id, "category_id": label, "bbox": box, "score": score} for box, score, label in rows]


def _by_image(path: Path, content: _File, categories: dict[int | str | None, int]) -> dict[str, list[_Annotation]]:
    image_ids = {str(image.id) for image in content.images}
    if len(image_ids) < len(content.images):
        raise InputError(f"{path} gives two images the same id.")
    if len(categories) < len(content.categories):
        raise InputError(f"{path} gives two categories the same id.")
    by_image = defaultdict(list)
    for annotation in content.annotations:
        if annotation.category_id is None and not (annotation.bbox or annotation.segmentation):
            continue  # stands for a frame without objects
        if str(annotation.image_id) not in image_ids:
            raise InputError(f"{path} has a box on image {annotation.image_id}, which it does not list.")
        if annotation.category_id not in categories:
            raise InputError(f"{path} has a box of category {annotation.category_id}, which it does not list.")
        by_image[str(annotation.image_id)].append(annotation)
    return by_image


def _frame_paths(path: Path, file_names: list[str], folder: Path) -> list[Path]:
    names = [PurePosixPath(name.replace("\\", "/")) for name in file_names]  # tools on Windows write backslashes
    found = {name: folder / name for name in names if (folder / name).is_file()}
    # An absolute name may lead to the frames that were labelled, and not to the copies in --images.
    inside = {
        name: file for name, file in found.items() if file.is_relative_to(folder.absolute() if name.root else folder)
    }
    if len(inside) < len(set(names)):
        local = {name: _without_url(name) for name in names}
        files = [file for file in walk(folder) if file.name.lower().endswith(stills.EXTENSIONS)]
        paired = pair_by_name(
            list(dict.fromkeys(local.values())), files, {local[name]: inside[name] for name in inside}
        )
        if moved := {name: paired[local[name]] for name in names if name not in inside and local[name] in paired}:
            name, file = next(iter(moved.items()))
            log.warning("%d frames of %s were found by name, such as %s for %s.", len(moved), path, file, name)
            found |= moved
    if missing := [folder / name for name in names if name not in found]:
        raise InputError(
            f"{len(missing)} of the {len(names)} frames that {path} lists are missing, such as {missing[0]}. "
            "Check --images."
        )
    return [found[name] for name in names]


def _without_url(name: PurePosixPath) -> PurePosixPath:
    """Label Studio serves files as `/data/local-files/?d=PATH`, and a cloud store's links end in a signature."""
    text = re.sub(r"\?\w[\w-]*=.*", "", str(name).rpartition("?d=")[2])
    *folders, file = re.split(r"(?i)/|%2F|%5C", text)
    return PurePosixPath(*map(unquote, folders), file)


def _bbox(path: Path, annotation: _Annotation) -> Quad:
    """Its own, or else that of its outline or mask. With none it is flat, and so is ignored with a warning."""
    outline = annotation.segmentation
    if not outline or any(annotation.bbox or ()):
        return annotation.bbox or (0, 0, 0, 0)
    try:
        if isinstance(outline, dict):
            return _mask_bbox(_Mask.model_validate(outline))
        polygons = _POLYGONS.validate_python(outline if isinstance(outline[0], list) else [outline])
        values = [value for polygon in polygons for value in polygon] or [0, 0]
        x1, y1, x2, y2 = around_points(values[::2], values[1::2])
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        raise InputError(
            f"{path} has no bbox, and an unreadable segmentation, on image {annotation.image_id}."
        ) from error
    return x1, y1, x2 - x1, y2 - y1


def _mask_bbox(stated: _Mask) -> Quad:
    from faster_coco_eval.core import mask  # late: training seldom needs it

    runs: Any = {"size": list(stated.size), "counts": stated.counts}
    encoded = runs if isinstance(stated.counts, str) else mask.frPyObjects(runs, *stated.size)
    x, y, width, height = map(float, mask.toBbox(encoded))
    return x, y, width, height


def _box(annotation: _Annotation, bbox: Quad, category: int, scale: Size | None) -> Box:
    x, y, width, height = in_pixels(bbox, scale) if scale else bbox
    degrees = annotation.attributes.rotation if isinstance(annotation.attributes, _Attributes) else 0
    corners = around_turned((x, y, x + width, y + height), degrees)
    return Box(corners, category, bool(annotation.iscrowd or annotation.difficult))

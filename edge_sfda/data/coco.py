"""COCO JSON: labels in, detections out."""

from collections import defaultdict
from pathlib import Path

from pydantic import BaseModel, FiniteFloat
from torchvision.ops import box_convert

from edge_sfda.data.labels import Box, LabelledFrame, Labels
from edge_sfda.data.stills import upright_size
from edge_sfda.errors import InputError
from edge_sfda.files import read_json
from edge_sfda.structures import Detections


class _Image(BaseModel):
    id: int | str
    file_name: str
    width: int | None = None
    height: int | None = None


class _Annotation(BaseModel):
    image_id: int | str
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    iscrowd: bool | None = None
    difficult: bool | None = None


class _Category(BaseModel):
    id: int
    name: str


class _File(BaseModel):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def read_coco(path: Path, folder: Path) -> Labels:
    content = read_json(path, _File, "a COCO label file")
    categories = {category.id: category.name for category in content.categories}
    image_ids = {str(image.id) for image in content.images}
    if len(image_ids) < len(content.images):
        raise InputError(f"{path} gives two images the same id.")
    if len(categories) < len(content.categories):
        raise InputError(f"{path} gives two categories the same id.")
    by_image: dict[str, list[_Annotation]] = defaultdict(list)
    for annotation in content.annotations:
        if str(annotation.image_id) not in image_ids:
            raise InputError(f"{path} has a box on image {annotation.image_id}, which it does not list.")
        if annotation.category_id not in categories:
            raise InputError(f"{path} has a box of category {annotation.category_id}, which it does not list.")
        by_image[str(annotation.image_id)].append(annotation)

    # Labelling tools on Windows write backslashes.
    paths = [folder / image.file_name.replace("\\", "/") for image in content.images]
    if missing := [frame for frame in paths if not frame.is_file()]:
        raise InputError(
            f"{len(missing)} of the {len(paths)} frames that {path} lists are missing, such as {missing[0]}. "
            "Check --images."
        )
    frames = [_frame(frame, image, by_image[str(image.id)]) for frame, image in zip(paths, content.images, strict=True)]
    return Labels(path, frames, categories)


def coco_results(found: Detections, image_id: int) -> list[dict[str, object]]:
    rows = zip(
        box_convert(found.boxes, "xyxy", "xywh").tolist(),
        found.scores.tolist(),
        found.labels.tolist(),
        strict=True,
    )
    return [{"image_id": image_id, "category_id": label, "bbox": box, "score": score} for box, score, label in rows]


def _frame(path: Path, image: _Image, annotations: list[_Annotation]) -> LabelledFrame:
    boxes = []
    for each in annotations:
        x, y, width, height = each.bbox
        boxes.append(Box((x, y, x + width, y + height), each.category_id, bool(each.iscrowd or each.difficult)))
    size = (image.height, image.width) if image.height and image.width else upright_size(path)
    return LabelledFrame.of(path, size, boxes)

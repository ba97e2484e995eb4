"""Detections drawn on their frame."""

import colorsys
import io
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from edge_sfda.data.frames.stills import to_picture
from edge_sfda.structures import Detections

GOLDEN_RATIO = 0.618  # as a step in hue, it keeps any number of classes apart
OPTIONS = {kind: {"quality": 90} for kind in ("JPEG", "MPO", "WEBP", "AVIF")}  # TIFF refuses a quality


def draw(frame: Tensor, found: Detections, classes: Sequence[str]) -> Image.Image:
    picture = to_picture(frame)
    pen = ImageDraw.Draw(picture)
    stroke = max(1, round(min(picture.size) / 200))
    font = ImageFont.load_default(max(9, min(picture.size) // 30))
    rows = zip(found.boxes.tolist(), found.scores.tolist(), found.labels.tolist(), strict=True)
    for box, score, label in reversed(list(rows)):  # the best ends up on top
        colour = tuple(round(255 * part) for part in colorsys.hsv_to_rgb(label * GOLDEN_RATIO % 1, 0.6, 1))
        pen.rectangle(box, outline=colour, width=stroke)
        caption = f"{classes[label]} {score:.2f}"
        _, _, width, height = pen.textbbox((0, 0), caption, font)
        x, y = max(0, min(box[0], picture.width - width)), max(0, box[1] - height - 1)
        pen.rectangle((x, y, x + width, y + height), fill=colour)
        pen.text((x, y), caption, "black", font)
    return picture


def encoded(picture: Image.Image, suffix: str) -> bytes:
    """In the format that a file name's suffix stands for."""
    file, kind = io.BytesIO(), Image.registered_extensions()[suffix.lower()]
    picture.save(file, kind, **OPTIONS.get(kind, {}))
    return file.getvalue()

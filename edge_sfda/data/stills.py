"""Decoding one image file, upright and in RGB."""

import stat
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageFile, ImageMode, ImageOps, UnidentifiedImageError
from torch import Tensor

from edge_sfda.data.pixel_range import PixelRange, to_bytes
from edge_sfda.errors import UnreadableFrameError
from edge_sfda.structures import Size

EXTENSIONS = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP")
MOST_PIXELS = 160_000_000
STRIP_ROWS = 256
TURNED = (5, 6, 7, 8)  # EXIF orientations that swap the sides
# Pillow keeps only the high bytes of 16-bit colour. Read as the other byte order, the file yields its low ones.
OTHER_BYTE_ORDER = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B"}
DEEP_GREY_WITH_ALPHA = "LA;16B"

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MOST_PIXELS is the limit


def read_frame(path: Path, pixel_range: PixelRange | None = None) -> Tensor:
    """Decode a whole file. The result is channels-last in memory."""
    with _opened(path) as picture:
        if (values := _deep_values(path, picture)) is not None:
            return as_frame(path, values, pixel_range)
        ImageOps.exif_transpose(picture, in_place=True)
        pixels = np.empty((picture.height, picture.width, 3), np.uint8)
        for top in range(0, picture.height, STRIP_ROWS):  # converting a whole 4K picture holds three more copies
            strip = picture.crop((0, top, picture.width, min(top + STRIP_ROWS, picture.height)))
            pixels[top : top + STRIP_ROWS] = np.asarray(strip.convert("RGB"))
    return torch.from_numpy(pixels).permute(2, 0, 1)


def as_frame(path: Path, values: np.ndarray, pixel_range: PixelRange | None) -> Tensor:
    """From (H, W, 1 or 3) values that are deeper than 8 bits."""
    if pixel_range is None:
        raise UnreadableFrameError(path, "it is deeper than 8 bits, unlike the others, and needs a --pixel-range")
    pixels = np.empty((*values.shape[:2], 3), np.uint8)
    for top in range(0, len(values), STRIP_ROWS):
        pixels[top : top + STRIP_ROWS] = to_bytes(values[top : top + STRIP_ROWS], pixel_range)
    return torch.from_numpy(pixels).permute(2, 0, 1)


def deep_values(path: Path) -> np.ndarray | None:
    """(H, W, 1 or 3) raw values. None, from the header alone, for a frame of 8 bits or fewer."""
    with _opened(path) as picture:
        return _deep_values(path, picture)


def to_picture(frame: Tensor) -> Image.Image:
    return Image.fromarray(frame.permute(1, 2, 0).numpy())


def stored_size(path: Path) -> Size:
    """From the header alone, before any EXIF rotation."""
    with _opened(path) as picture:
        return picture.height, picture.width


def upright_size(path: Path) -> Size:
    with _opened(path) as picture:
        # Pillow turns a TIFF itself, and its size with it.
        turned = picture.format != "TIFF" and picture.getexif().get(ExifTags.Base.Orientation) in TURNED
        return picture.size if turned else (picture.height, picture.width)


def require_within_limit(path: Path, width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise UnreadableFrameError(path, f"it is {width}×{height}, over the limit of {MOST_PIXELS:,} pixels")


@contextmanager
def _opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
            raise UnreadableFrameError(path, "it is not a regular file")
        with Image.open(path, formats=FORMATS) as picture:
            require_within_limit(path, *picture.size)
            yield picture
    except UnidentifiedImageError as error:
        raise UnreadableFrameError(path, "it is empty or not an image") from error
    except Image.DecompressionBombError as error:
        raise UnreadableFrameError(path, f"it is over the limit of {MOST_PIXELS:,} pixels") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise UnreadableFrameError(path, getattr(error, "strerror", None) or str(error)) from error


def _deep_values(path: Path, picture: ImageFile.ImageFile) -> np.ndarray | None:
    layout = _layout(picture)
    if np.dtype(ImageMode.getmode(picture.mode).typestr).itemsize > 1:
        return _upright(picture)[..., None]
    if layout == DEEP_GREY_WITH_ALPHA:
        return np.ascontiguousarray(_upright(picture, "RGBA")[..., :2]).view(">u2")
    if not layout.startswith("RGB") or layout[-4:] not in OTHER_BYTE_ORDER:
        return None
    values = _upright(picture)[..., :3].astype(np.uint16) << 8
    picture.close()  # so that only one decoded copy is held
    with _opened(path) as again:
        values |= _upright(again, layout[:-4] + OTHER_BYTE_ORDER[layout[-4:]])[..., :3]
    return values


def _layout(picture: ImageFile.ImageFile) -> str:
    """How the file stores a pixel, such as RGB;16B."""
    arguments = picture.tile[0].args if picture.tile else ""
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _upright(picture: ImageFile.ImageFile, layout: str | None = None) -> np.ndarray:
    if layout:
        picture.tile = [
            tile._replace(args=(layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout)
            for tile in picture.tile
        ]
    ImageOps.exif_transpose(picture, in_place=True)
    return np.asarray(picture)

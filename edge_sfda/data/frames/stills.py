"""Decoding one image file, upright and in RGB."""

import os
import stat
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageFile, ImageMode, UnidentifiedImageError
from torch import Tensor

from edge_sfda.data.frames.pixel_range import PixelRange, to_bytes
from edge_sfda.errors import UnreadableFrameError
from edge_sfda.structures import Size

COMMON_EXTENSIONS = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
EXTENSIONS = (*COMMON_EXTENSIONS, ".jfif", ".jpe", ".mpo", ".pgm", ".ppm", ".pnm", ".pbm", ".gif", ".avif", ".jp2")
FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "GIF", "JPEG2000", "AVIF")  # told apart by content
MOST_PIXELS = 160_000_000
MOST_ELONGATED = 128  # a detector shrinks a thinner picture to no rows at all
STRIP_ROWS = 256
TO_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
TURNED = (5, 6, 7, 8)  # the orientations that swap the sides
# What Pillow's readers raise on a damaged file.
DAMAGE = (OSError, SyntaxError, ValueError, TypeError, LookupError, EOFError, RuntimeError, OverflowError, struct.error)
# Pillow keeps only the high bytes of 16-bit colour. Read as the other byte order, the file yields its low ones.
OTHER_BYTE_ORDER = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B"}
DEEP_GREY_WITH_ALPHA = "LA;16B"

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MOST_PIXELS is the limit
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")  # about metadata, and they name no file


def read_frame(path: Path, pixel_range: PixelRange | None = None) -> Tensor:
    """Decode a whole file. The result is channels-last in memory."""
    with _opened(path) as picture:
        if (values := _deep_values(path, picture)) is not None:
            return as_frame(path, values, pixel_range)
        upright = _turned_upright(picture)
        pixels = np.empty((upright.height, upright.width, 3), np.uint8)
        for top in range(0, upright.height, STRIP_ROWS):  # converting a whole 4K picture holds three more copies
            strip = upright.crop((0, top, upright.width, min(top + STRIP_ROWS, upright.height)))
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
        return picture.size if _orientation(picture) in TURNED else (picture.height, picture.width)


def has_more_pictures(path: Path) -> bool:
    """Pages or an animation. Those that a phone adds to a JPEG are only previews and gain maps."""
    with _opened(path) as picture:
        return getattr(picture, "is_animated", False) and (picture.format != "MPO" or path.suffix.lower() == ".mpo")


def require_usable_size(path: Path, width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise UnreadableFrameError(path, f"it is {width}×{height}, over the limit of {MOST_PIXELS:,} pixels")
    if max(width, height) > MOST_ELONGATED * min(width, height):
        raise UnreadableFrameError(path, f"it is {width}×{height}, thinner than the limit of {MOST_ELONGATED} to 1")


def regular_file_status(path: Path) -> os.stat_result:
    if not stat.S_ISREG((status := path.stat()).st_mode):  # opening a pipe would wait for ever
        raise UnreadableFrameError(path, "it is not a regular file")
    return status


@contextmanager
def _opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    try:
        regular_file_status(path)
        with Image.open(path, formats=FORMATS) as picture:
            require_usable_size(path, *picture.size)
            yield picture
    except UnidentifiedImageError as error:
        raise UnreadableFrameError(path, "it is empty or not an image") from error
    except Image.DecompressionBombError as error:
        raise UnreadableFrameError(path, f"it is over the limit of {MOST_PIXELS:,} pixels") from error
    except DAMAGE as error:
        raise UnreadableFrameError(path, getattr(error, "strerror", None) or str(error)) from error


def _deep_values(path: Path, picture: ImageFile.ImageFile) -> np.ndarray | None:
    layout = _layout(picture)
    if picture.format == "PPM" and _is_deep_netpbm(picture):
        return _netpbm_values(path, picture)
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


def _is_deep_netpbm(picture: ImageFile.ImageFile) -> bool:
    arguments = picture.tile[0].args  # they end in the largest value, unless that is 255 or a grey file's 65535
    return isinstance(arguments, tuple) and arguments[-1] > 255


def _netpbm_values(path: Path, picture: ImageFile.ImageFile) -> np.ndarray:
    """Pillow would rescale the sensor's counts, a pixel at a time, and cut colour to 8 bits."""
    tile, count = picture.tile[0], picture.height * picture.width * len(picture.getbands())
    with path.open("rb") as file:
        file.seek(tile.offset)
        is_text = tile.codec_name == "ppm_plain"
        values = np.fromfile(file, np.uint16, count, sep=" ") if is_text else np.fromfile(file, ">u2", count)
    if len(values) < count:
        raise UnreadableFrameError(path, "image file is truncated")
    return values.reshape(picture.height, picture.width, -1)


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
    return np.asarray(_turned_upright(picture))


def _turned_upright(picture: ImageFile.ImageFile) -> Image.Image:
    """Unlike Pillow's `exif_transpose`, it does not write the EXIF block back, which fails on any damaged tag."""
    picture.load()
    if (method := TO_UPRIGHT.get(_orientation(picture))) is None:
        return picture
    upright = picture.transpose(method)
    picture.close()  # so that only one decoded copy is held
    return upright


def _orientation(picture: ImageFile.ImageFile) -> int:
    if picture.format == "TIFF":  # Pillow turns a TIFF itself, and its size with it
        return 1
    try:
        return picture.getexif().get(ExifTags.Base.Orientation, 1)
    except DAMAGE:  # viewers show such a picture as it is stored
        return 1

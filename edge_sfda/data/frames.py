"""Finding and decoding camera frames. They stream, so memory does not grow with their number."""

import hashlib
import logging
import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import Image, ImageMode, ImageOps, UnidentifiedImageError
from torch import Tensor

from edge_sfda.errors import InputError
from edge_sfda.files import is_own_folder
from edge_sfda.structures import Size

log = logging.getLogger(__name__)

T = TypeVar("T")
U = TypeVar("U")

EXTENSIONS = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
READ_ERRORS = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)
DECODE_AHEAD = 4
STRIP_ROWS = 256


class UnreadableFrameError(InputError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"Cannot read the frame {path}: {cause}.")
        self.cause = cause


def read_frame(path: Path) -> Tensor:
    """Decode a whole file, upright and in RGB. The result is channels-last in memory."""
    try:
        with Image.open(path) as picture:
            if np.dtype(ImageMode.getmode(picture.mode).typestr).itemsize > 1:
                # Converting would clip them to white.
                raise UnreadableFrameError(path, "frames deeper than 8 bits are not supported")
            ImageOps.exif_transpose(picture, in_place=True)
            pixels = _rgb_pixels(picture)
    except UnidentifiedImageError as error:
        raise UnreadableFrameError(path, "it is empty or not an image") from error
    except READ_ERRORS as error:
        raise UnreadableFrameError(path, getattr(error, "strerror", None) or str(error)) from error
    return torch.from_numpy(pixels).permute(2, 0, 1)


def _rgb_pixels(picture: Image.Image) -> np.ndarray:
    """In strips, because converting a whole 4K picture holds three more copies of it."""
    pixels = np.empty((picture.height, picture.width, 3), np.uint8)
    for top in range(0, picture.height, STRIP_ROWS):
        strip = picture.crop((0, top, picture.width, min(top + STRIP_ROWS, picture.height)))
        pixels[top : top + STRIP_ROWS] = np.asarray(strip.convert("RGB"))
    return pixels


def frame_sizes(paths: Iterable[Path]) -> Counter[Size]:
    """From the headers alone, before any EXIF rotation. A bad file is reported when it is decoded."""
    sizes: Counter[Size] = Counter()
    for path in paths:
        with suppress(*READ_ERRORS), Image.open(path) as picture:
            sizes[picture.height, picture.width] += 1
    return sizes


def read_ahead(read: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """`map`, a few items ahead on another thread, so that decoding overlaps compute."""
    with ThreadPoolExecutor(1, "decode") as decoder:
        pending: deque[Future[U]] = deque()
        for item in items:
            pending.append(decoder.submit(read, item))
            if len(pending) > DECODE_AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count` items, evenly spaced."""
    count = min(count, len(items))
    return [items[(2 * step + 1) * len(items) // (2 * count)] for step in range(count)]


class FrameFolder:
    """The frames under a folder, in name order, and those that turned out to be unreadable."""

    def __init__(self, folder: Path, only: list[Path] | None = None) -> None:
        if not folder.is_dir():
            raise InputError(f"The frame folder {folder} {'is a file' if folder.exists() else 'does not exist'}.")
        self.folder = folder
        self.paths = sorted(only or _scan(folder))
        self.skipped: dict[str, str] = {}  # name -> cause
        if not self.paths:
            raise InputError(f"No frames in {folder}: no file under it ends in {', '.join(EXTENSIONS)}.")

    def name(self, path: Path) -> str:
        return os.path.relpath(path, self.folder)

    def listing_hash(self) -> str:
        return hashlib.sha256(b"\0".join(os.fsencode(self.name(path)) for path in self.paths)).hexdigest()

    def stream(
        self, paths: Iterable[Path], prepare: Callable[[Tensor], Tensor] = lambda frame: frame
    ) -> Iterator[tuple[Path, Tensor]]:
        """Decode and prepare frames. An unreadable one is skipped, unless most of the folder is."""

        def attempt(path: Path) -> tuple[Path, Tensor | UnreadableFrameError]:
            try:
                return path, prepare(read_frame(path))
            except UnreadableFrameError as error:
                return path, error

        for path, outcome in read_ahead(attempt, paths):
            if isinstance(outcome, Tensor):
                yield path, outcome
            elif self.name(path) not in self.skipped:
                self.skipped[self.name(path)] = outcome.cause
                if 2 * len(self.skipped) > len(self.paths):
                    raise InputError(f"Most frames in {self.folder} are unreadable. {outcome}")
                log.warning("Skipping %s: %s.", path, outcome.cause)


def _scan(folder: Path) -> Iterator[Path]:
    visited: set[Path] = set()
    for name, folders, files in os.walk(folder, followlinks=True):
        here = Path(name)
        if here.resolve() in visited or (here != folder and is_own_folder(here)):
            folders.clear()
            continue
        visited.add(here.resolve())
        folders[:] = sorted(child for child in folders if not child.startswith("."))
        yield from (here / file for file in files if file.lower().endswith(EXTENSIONS) and not file.startswith("."))

"""A camera's frames, from folders, image files and videos. They stream, so memory does not grow with their number."""

import hashlib
import logging
import os
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from edge_sfda.data.frames import pixel_range as ranges
from edge_sfda.data.frames import stills, video
from edge_sfda.data.frames.ordering import in_natural_order
from edge_sfda.data.frames.pixel_range import PixelRange
from edge_sfda.data.frames.scanning import find_files
from edge_sfda.errors import InputError, UnreadableFrameError
from edge_sfda.structures import Size

log = logging.getLogger(__name__)

T = TypeVar("T")
U = TypeVar("U")
Sources = str | Path | Sequence[str | Path]

DECODE_AHEAD = 1  # each may be a whole 4K frame
RANGE_FRAMES, SEARCHED_FOR_DEPTH = 32, 256
WARNINGS = 20
NAMED_PER_CAUSE = 100  # files that are left out; the rest are counted
LATER_PICTURES = "it has several pages or is animated, and only its first picture is read"


def read_ahead(read: Callable[[T], U], items: Iterable[T]) -> Generator[U, None, None]:
    """`map`, ahead on another thread, so that decoding overlaps compute."""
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


def file_of(frame: Path) -> Path:
    return frame.parent if video.is_video(frame.parent) else frame


def has_video(frames: Iterable[Path]) -> bool:
    return any(file_of(frame) != frame for frame in frames)


def frame_sizes(paths: Iterable[Path]) -> Counter[Size]:
    """From the headers alone, before any rotation. A bad file is reported when it is decoded."""
    sizes: Counter[Size] = Counter()
    for path in paths:
        with suppress(UnreadableFrameError):
            sizes[stills.stored_size(path) if file_of(path) == path else video.shape_of(path).size] += 1
    return sizes


def stored_bytes(frame: Path) -> int:
    with suppress(OSError, UnreadableFrameError):
        if file_of(frame) == frame:
            return frame.stat().st_size
        return video.packet_bytes(frame)
    return 0


class Frames:
    """The frames that are in use, in natural order, and what was left out or turned out to be unreadable."""

    def __init__(self, sources: Sources, only: list[Path] | None = None) -> None:
        self.sources = [Path(each) for each in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
        if not self.sources:
            raise InputError("Give --images: a folder of frames, or a video.")
        if len(self.sources) > 1:
            self.sources = [Path(os.path.abspath(source)) for source in self.sources]  # noqa: PTH100
        # Names are relative to it.
        self.folder = Path(os.path.commonpath([each if each.is_dir() else each.parent for each in self.sources]))
        self.skipped: dict[str, str] = {}  # name -> cause, of frames that were found and then proved unreadable
        self.left_out: dict[str, str] = {}  # name -> cause, of what never counted as a frame
        self.pixel_range: PixelRange | None = None
        self.use(in_natural_order(only) if only else self._find())

    def __str__(self) -> str:
        return ", ".join(map(str, self.sources))

    @property
    def skipped_files(self) -> dict[str, str]:
        """Everything that was not read, for the user."""
        return self.left_out | self.skipped

    def use(self, paths: list[Path]) -> None:
        self.paths, self._lost = paths, set[Path]()

    def name(self, path: Path) -> str:
        return os.path.relpath(path, self.folder)

    def listing_hash(self) -> str:
        return hashlib.sha256(b"\0".join(os.fsencode(self.name(path)) for path in self.paths)).hexdigest()

    def fix_range(self, given: PixelRange | None, earlier: Iterable[PixelRange] = ()) -> PixelRange | None:
        """Deep frames take the `given` range, or the first `earlier` one that suits them, or else a measured one."""
        self.pixel_range = given
        if len(samples := np.concatenate([np.empty(0, np.float32), *self._deep_samples()])):
            measured = ranges.measure(samples)
            self.pixel_range = given or next((each for each in earlier if ranges.covers(each, measured)), measured)
            log.info(
                "These frames are deeper than 8 bits. Values from %g to %g span black to white.", *self.pixel_range
            )
            if not ranges.covers(self.pixel_range, measured):
                log.warning("They really span %g to %g, so much is clipped. Correct --pixel-range.", *measured)
        return self.pixel_range

    def stream(
        self, paths: Iterable[Path], prepare: Callable[[Tensor], Tensor] = lambda frame: frame
    ) -> Iterator[tuple[Path, Tensor]]:
        """Decode and prepare frames. An unreadable one is skipped, unless most of those in use are."""

        def attempt(path: Path) -> tuple[Path, Tensor | UnreadableFrameError]:
            try:
                return path, prepare(self._read(path, videos))
            except UnreadableFrameError as error:
                return path, error

        with video.VideoReader() as videos, closing(read_ahead(attempt, paths)) as outcomes:
            for path, outcome in outcomes:
                if isinstance(outcome, Tensor):
                    yield path, outcome
                    continue
                self._skip(path, outcome.cause)
                self._lost.add(path)
                if 2 * len(self._lost) > len(self.paths):
                    raise InputError(f"Most frames in {self} are unreadable. {outcome}")

    def _read(self, path: Path, videos: video.VideoReader) -> Tensor:
        if file_of(path) == path:
            frame = stills.read_frame(path, self.pixel_range)
            if stills.has_more_pictures(path):
                self._leave_out_later_pictures(path)
            return frame
        values = videos.read(path)
        if values.dtype != np.uint8:
            return stills.as_frame(path, values, self.pixel_range)
        return torch.from_numpy(values).permute(2, 0, 1)

    def _deep_samples(self) -> Iterator[np.ndarray]:
        """A wider search follows only if the first finds none, and reads only the headers of 8-bit files."""
        found = False
        with video.VideoReader() as videos:
            for count in (RANGE_FRAMES, SEARCHED_FOR_DEPTH):
                for path in () if found else spread(self.paths, count):
                    with suppress(UnreadableFrameError):
                        if file_of(path) == path:
                            values = stills.deep_values(path)
                        else:
                            values = videos.read(path) if video.shape_of(path).deep else None
                        if values is not None:
                            found = True
                            yield ranges.thinned(values)

    def _find(self) -> list[Path]:
        causes: dict[Path, str] = {}

        def unreadable_folder(error: OSError) -> None:
            causes[Path(error.filename)] = str(error.strerror)

        files, unread = find_files(self.sources, unreadable_folder)
        paths, failures = [], []
        for file in files:
            if not video.is_video(file):
                paths.append(file)
                continue
            try:
                if cause := video.index_of(file).left_out:
                    causes[file] = cause
                paths += video.frame_paths(file)
            except UnreadableFrameError as error:
                causes[file] = error.cause
                failures.append(error)
        self._leave_out(causes | unread)
        if 2 * len(failures) > len(files):
            raise InputError(f"Most files in {self} are unreadable. {failures[0]}")
        return paths

    def _leave_out(self, causes: dict[Path, str]) -> None:
        by_cause = defaultdict(list)
        for path, cause in causes.items():
            by_cause[cause].append(path)
        for number, (cause, paths) in enumerate(by_cause.items()):
            self.left_out |= dict.fromkeys(map(self.name, paths[:NAMED_PER_CAUSE]), cause)
            if rest := paths[NAMED_PER_CAUSE:]:
                self.left_out[self.name(rest[0]) + (f" and {len(rest) - 1} more" if rest[1:] else "")] = cause
            if number < WARNINGS:
                files = f"{len(paths)} files, such as {paths[0]}" if paths[1:] else paths[0]
                log.warning("Not read, or not in full: %s: %s.", files, cause)

    def _leave_out_later_pictures(self, path: Path) -> None:
        """Found only on decoding, because a scan opens no still. The entry's name is not that of a frame."""
        if (name := f"{self.name(path)}/*") not in self.left_out:
            if LATER_PICTURES not in self.left_out.values():
                log.warning("Not read in full: %s and any file like it: %s.", path, LATER_PICTURES)
            self.left_out[name] = LATER_PICTURES

    def _skip(self, path: Path, cause: str) -> None:
        if self.name(path) not in self.skipped:
            self.skipped[self.name(path)] = cause
            if len(self.skipped) <= WARNINGS:
                log.warning("Skipping %s: %s.", path, cause)

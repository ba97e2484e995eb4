"""Frames of video files. Each goes by a path inside its file, such as `clip.mp4/0000120.jpg`, and is read in place."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from edge_sfda.data.frames.stills import regular_file_status, require_usable_size
from edge_sfda.data.frames.video_index import Index, Shape, build_index, closed_group_start, is_deep, width_of
from edge_sfda.data.frames.video_packets import Decoder, pyav
from edge_sfda.errors import UnreadableFrameError

EXTENSIONS = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".3g2", ".mkv", ".webm", ".avi", ".flv", ".wmv", ".asf", ".dav", ".mxf", ".ogv"),
    *(".ts", ".mts", ".m2ts", ".m2t", ".mpg", ".mpeg", ".ps", ".vob"),
    *(".h264", ".264", ".avc", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg", ".m2v", ".ivf", ".y4m"),
)
INDEXES_KEPT = 16_384  # a week of one-minute clips


def is_video(path: Path) -> bool:
    return path.suffix.lower() in EXTENSIONS and not path.is_dir()


def frame_paths(video: Path) -> list[Path]:
    return [video / f"{number:07d}.jpg" for number in range(len(index_of(video).shown))]


def index_of(video: Path) -> Index:
    with _errors(video):
        status = regular_file_status(video)
        return _index(video, status.st_size, status.st_mtime_ns)


def shape_of(frame: Path) -> Shape:
    index, packet = _locate(frame)
    return index.shape_at(packet)


def packet_bytes(frame: Path) -> int:
    """Where pictures are reordered, this can be a neighbour's."""
    index, packet = _locate(frame)
    return index.packets.sizes[packet]


class VideoReader(AbstractContextManager):
    """It keeps its place in one file, so that reading in order does not seek."""

    def __init__(self) -> None:
        self._index: Index | None = None
        self._decoder: Decoder | None = None
        self._forget_place()

    def read(self, path: Path) -> np.ndarray:
        """(H, W, 3) bytes, or (H, W, 1) 16-bit values of a deep grey video. Upright, and with square pixels."""
        index, packet = _locate(path)
        with _errors(path):
            try:
                picture = self._picture(path.parent, index, int(path.stem))
            except BaseException:
                self.close()
                raise
            if picture is None or picture.is_corrupt:
                raise UnreadableFrameError(path, "the video is damaged there")
            width = width_of(picture, index.shape_at(packet).pixel_aspect)
            require_usable_size(path, width, picture.height)
            values = picture.to_ndarray(width=width, format="gray16le" if is_deep(picture) else "rgb24")
            return np.ascontiguousarray(np.rot90(np.atleast_3d(values), round(picture.rotation / 90)))

    def close(self) -> None:
        """It also lets go of the decoder, whose buffers outlive the open file."""
        self._forget_place()
        if self._decoder:
            self._decoder.close()
        self._index = self._decoder = None

    def __exit__(self, *_: object) -> None:
        self.close()

    def _forget_place(self) -> None:
        self._pictures: Iterator[tuple[int, Any]] = iter(())
        self._next: int | None = None  # the lowest number that `_pictures` can still give
        self._ahead: tuple[int, Any] | None = None  # what came out in place of a missing picture

    def _picture(self, video: Path, index: Index, number: int) -> Any:
        if index is not self._index or not self._decoder:
            self.close()
            self._index, self._decoder = index, Decoder(video, index.packets)
        group = index.group_of(index.shown[number])
        in_group, keys = index.pictures_of(group), index.packets.keys
        if self._next is None or not in_group.start <= self._next <= number:
            self._forget_place()
            if group and len(in_group) > 1 and group not in index.closed:
                first = closed_group_start(self._decoder, keys[group])
                index.closed[group] = first is not None
                if first and number == in_group.start:
                    return first
                del first  # it would be held while the others are decoded
            start = keys[group] if index.closed.get(group, True) else keys[group - 1]
            self._pictures = _numbered(index, self._decoder.pictures(start))
        return self._advance(number)

    def _advance(self, number: int) -> Any:
        self._next, found, self._ahead = number + 1, self._ahead, None
        while not found or found[0] < number:
            if not (found := next(self._pictures, None)):
                return None
        if found[0] == number:
            return found[1]
        self._ahead = found
        return None


def _numbered(index: Index, pictures: Iterator[Any]) -> Iterator[tuple[int, Any]]:
    counts: Counter[int] = Counter()
    for picture in pictures:
        group = index.group_of(picture.pts)
        counts.pop(group - 2, None)
        if counts[group] < len(numbers := index.pictures_of(group)):
            yield numbers[counts[group]], picture
        counts[group] += 1


def _locate(frame: Path) -> tuple[Index, int]:
    index = index_of(frame.parent)
    if (number := int(frame.stem)) >= len(index.shown):
        raise UnreadableFrameError(frame, "there is no such picture in the file")
    return index, int(index.shown[number])


@lru_cache(maxsize=INDEXES_KEPT)
def _index(video: Path, _size: int, _modified: int) -> Index:
    return build_index(video)


@contextmanager
def _errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, pyav().FFmpegError) as error:
        raise UnreadableFrameError(path, getattr(error, "strerror", None) or str(error)) from error

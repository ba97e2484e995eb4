"""Frames of video files. Each goes by a path inside its file, such as `clip.mp4/0000120.jpg`, and is read in place."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from edge_sfda.data.stills import require_within_limit
from edge_sfda.errors import UnreadableFrameError
from edge_sfda.optional import require
from edge_sfda.structures import Size

EXTENSIONS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".mpg", ".mpeg", ".flv", ".wmv")
# Only these are tried, so that a playlist with a video's name cannot pull in other files.
CONTAINERS = "mov,mp4,matroska,webm,avi,mpegts,mpeg,flv,asf"


@dataclass(frozen=True)
class Index:
    """In display order."""

    size: Size
    deep: bool  # grey, with more than 8 bits
    times: np.ndarray
    packet_bytes: np.ndarray
    key_times: np.ndarray


def is_video(path: Path) -> bool:
    return path.suffix.lower() in EXTENSIONS and not path.is_dir()


def frame_paths(video: Path) -> list[Path]:
    return [video / f"{number:07d}.jpg" for number in range(len(index_of(video).times))]


def index_of(video: Path) -> Index:
    with _errors(video):
        status = video.stat()
        return _index(video, status.st_size, status.st_mtime_ns)


class VideoReader(AbstractContextManager):
    """It keeps its place in one file, so that reading in order never seeks."""

    _video: Path | None = None
    _container: Any = None
    _frames: Any = None

    def read(self, path: Path) -> np.ndarray:
        """(H, W, 3) bytes, or (H, W, 1) 16-bit values of a deep grey video. Upright."""
        index = index_of(path.parent)
        with _errors(path):
            try:
                frame = self._frame_at(path.parent, index, int(index.times[int(path.stem)]))
            except BaseException:
                self._video = None
                raise
            if frame is None or frame.is_corrupt:
                raise UnreadableFrameError(path, "the video is damaged there")
            values = frame.to_ndarray(format="gray16le")[..., None] if index.deep else frame.to_ndarray(format="rgb24")
            return np.ascontiguousarray(np.rot90(values, round(frame.rotation / 90)))

    def close(self) -> None:
        """It also lets go of the decoder, whose buffers outlive the open file."""
        if self._container:
            self._container.close()
        self._video = self._container = self._frames = None

    def __exit__(self, *_: object) -> None:
        self.close()

    def _frame_at(self, video: Path, index: Index, time: int) -> Any:
        earlier_keys = index.key_times[index.key_times <= time].tolist()
        if video == self._video and self._time < time and all(key <= self._time for key in earlier_keys[-1:]):
            return self._advance(time)
        # Some containers seek past the key frame that was asked for, so the one before it is the second try.
        for key in [*earlier_keys[:-3:-1], None]:
            if video != self._video or key is None:
                self.close()
                self._container = _open(video)
                self._container.streams.video[0].thread_count = 1  # each thread would hold frames of its own
            if key is not None:
                self._container.seek(key, stream=self._container.streams.video[0])
            self._video, self._frames = video, self._container.decode(video=0)
            if frame := self._advance(time):
                return frame
        return None

    def _advance(self, time: int) -> Any:
        for frame in self._frames:
            self._time: int = _time_of(frame)
            if self._time >= time:
                return frame if self._time == time else None
        self._video = None
        return None


@lru_cache(maxsize=256)
def _index(video: Path, _size: int, _modified: int) -> Index:
    """From the packets, without decoding any."""
    with _open(video) as container:
        stream = container.streams.video[0]
        require_within_limit(video, stream.width, stream.height)
        shown = (packet for packet in container.demux(stream) if packet.size and not packet.is_discard)
        rows = sorted((_time_of(packet), packet.size, packet.is_keyframe) for packet in shown)
        if not rows:
            raise UnreadableFrameError(video, "it has no frames")
        times, sizes, keys = np.array(rows).T
        deep = bool(stream.format and stream.format.name.startswith("gray1"))
        return Index((stream.height, stream.width), deep, times, sizes, times[keys > 0])


def _time_of(item: Any) -> int:
    if item.pts is None:
        raise ValueError("it has no timestamps; put it into an MP4 or MKV file")
    return item.pts


def _open(video: Path) -> Any:
    return _av().open(str(video.absolute()), options={"format_whitelist": CONTAINERS})


def _av() -> Any:
    return require("av", "Reading video needs it: pip install av.")


@contextmanager
def _errors(path: Path) -> Iterator[None]:
    try:
        yield
    except IndexError as error:
        raise UnreadableFrameError(path, "there is no such picture in the file") from error
    except (OSError, ValueError, _av().FFmpegError) as error:
        raise UnreadableFrameError(path, getattr(error, "strerror", None) or str(error)) from error

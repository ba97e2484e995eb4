"""How many pictures a video has and of what shape, found by decoding only a few.

A group is a key frame and the packets up to the next. Groups are shown one after another, and only the decoder knows
the order inside one. So a picture's number is that of its group's first, plus its place in the decoder's output.
"""

import re
from bisect import bisect_right
from contextlib import closing
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from edge_sfda.data.frames.stills import require_usable_size
from edge_sfda.data.frames.video_packets import Decoder, Packets, list_packets
from edge_sfda.errors import UnreadableFrameError
from edge_sfda.structures import Size

REORDERED = 16  # packets that a picture can lag behind
STEADY = 16  # packets in a row that each give a picture, after which the rest are taken to
# After the last picture come an index and some sound, of up to a fixed size and a share of the file.
TRAILER_BYTES, TRAILER_SHARE = 1_000_000, 0.1
FILE_START = re.compile(
    rb"\0\0\0.ftyp|FLV\x01.\0\0\0\x09", re.DOTALL
)  # FFmpeg reads only the first of such joined files


@dataclass(frozen=True)
class Shape:
    size: Size  # with square pixels, before any rotation
    pixel_aspect: Fraction
    deep: bool


@dataclass(frozen=True)
class Index:
    packets: Packets
    shown: np.ndarray  # the packets that give a picture, in the file's order
    shapes: dict[bytes, Shape]  # by the stream's headers
    left_out: str  # why some pictures have no number, if any
    closed: dict[int, bool] = field(default_factory=dict)  # by group, once known: whether it needs no earlier one

    def shape_at(self, packet: int) -> Shape:
        return self.shapes.get(self.packets.headers_at(packet)) or next(iter(self.shapes.values()))

    def group_of(self, packet: int) -> int:
        return bisect_right(self.packets.keys, packet) - 1

    def pictures_of(self, group: int) -> range:
        keys = self.packets.keys
        end = keys[group + 1] if group + 1 < len(keys) else len(self.packets.sizes)
        return range(*self.shown.searchsorted(np.array([keys[group], end], self.shown.dtype)))


def build_index(video: Path) -> Index:
    packets, in_other_streams = list_packets(video)
    with closing(Decoder(video, packets)) as decoder:
        gives_picture = _giving_pictures(decoder, packets)
        shapes = _shapes(video, decoder, packets)
    gives_picture[packets.trimmed] = False
    if not shapes or not gives_picture.any():
        raise UnreadableFrameError(video, "none of its pictures can be decoded")
    shown = np.flatnonzero(gives_picture).astype(np.uint32)
    causes = []
    if early := len(set(range(shown[0])).difference(packets.trimmed)):
        causes.append(f"it starts between key frames, so {early} of its first pictures cannot be decoded")
    if in_other_streams:
        causes.append(f"the {in_other_streams} pictures of its other video streams are not read")
    elif unread := _unread_bytes(video, packets):
        causes.append(f"its last {unread:,} bytes give no pictures; if files were joined, give them one by one")
    return Index(packets, shown, shapes, "; ".join(causes))


def closed_group_start(decoder: Decoder, key: int) -> Any:
    """The key frame's picture, or None if the group needs the one before.

    Such a group has pictures that are shown before its key frame, and they come straight after it in the file.
    """
    pictures = [picture for picture in decoder.pictures(key, key + 2) if not picture.is_corrupt]
    return pictures[0] if [picture.pts for picture in pictures] == [key, key + 1] else None


def is_deep(picture: Any) -> bool:
    """Grey, with more than 8 bits."""
    return picture.format.name.startswith("gray1")


def width_of(picture: Any, pixel_aspect: Fraction) -> int:
    return max(1, round(picture.width * pixel_aspect))


def _giving_pictures(decoder: Decoder, packets: Packets) -> np.ndarray:
    """Not every packet does: some need pictures from before the start, and some are an interlaced picture's half."""
    first, gives = packets.keys[0], np.zeros(len(packets.sizes), bool)
    if closed_group_start(decoder, first):
        gives[first:] = True
        return gives
    for picture in decoder.pictures(first):
        gives[picture.pts] = True
        settled = picture.pts - REORDERED
        if settled >= STEADY and gives[settled - STEADY : settled].all():
            gives[settled:] = True
            break
    return gives


def _unread_bytes(video: Path, packets: Packets) -> int:
    """What follows the last picture, or 0 if that is only a trailer."""
    size = video.stat().st_size
    with video.open("rb") as file:
        file.seek(packets.end)
        is_joined = FILE_START.search(file.read(TRAILER_BYTES))
    rest = size - packets.end
    return rest if is_joined or rest > TRAILER_BYTES + TRAILER_SHARE * size else 0


def _shapes(video: Path, decoder: Decoder, packets: Packets) -> dict[bytes, Shape]:
    shapes = {}
    for (key, headers), (stop, _) in pairwise([*packets.headers, (len(packets.sizes), b"")]):
        if headers not in shapes and (picture := next(decoder.pictures(key, stop), None)):
            aspect = decoder.pixel_aspect()
            require_usable_size(video, width := width_of(picture, aspect), picture.height)
            shapes[headers] = Shape((picture.height, width), aspect, is_deep(picture))
    return shapes

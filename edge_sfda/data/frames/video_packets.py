"""A video's packets, known by their number in the file, because timestamps can repeat, jump back or be missing."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path
from typing import Any

from edge_sfda.data.frames.stills import require_usable_size
from edge_sfda.data.frames.video_headers import PARAMETER_SETS, headers_in
from edge_sfda.errors import UnreadableFrameError
from edge_sfda.optional import require

# These have no index of their own, and FFmpeg would search them as if their timestamps only rose.
SOUGHT_BY_BYTE = ("mpegts", "mpeg", "h264", "hevc", "m4v", "mpegvideo", "mjpeg", "jpeg_pipe")
SOUGHT_BY_TIME = ("mov", "matroska", "avi", "flv", "asf", "dhav", "mpjpeg", "mxf", "ogg", "ivf", "yuv4mpegpipe")
# Only these are tried, so that a playlist with a video's name cannot pull in other files.
OPTIONS = {"format_whitelist": ",".join(SOUGHT_BY_BYTE + SOUGHT_BY_TIME)}


def pyav() -> Any:
    return require("av", "Reading video needs it: pip install av.")


class Packets:
    """What one pass over a stream's packets shows, without decoding any."""

    def __init__(self, stream: Any) -> None:
        self.stream: int = stream.index
        self.pixels: int = stream.codec_context.width * stream.codec_context.height
        self.end = 0  # of the last packet, in the file
        self.sizes = array("I")
        self.trimmed = array("I")  # the packets that an edit list hides
        self.keys = array("I")
        self.headers: list[tuple[int, bytes]] = []  # from each key frame at which they change
        # The key frames that can be recognised after a seek, by their position in the file.
        self.landmarks, self.positions, self.times = array("I"), array("q"), array("q")

    def add(self, packet: Any) -> None:
        number = len(self.sizes)
        self.sizes.append(packet.size)
        self.end = max(self.end, (packet.pos or 0) + packet.size)
        if _is_trimmed(packet, number):
            self.trimmed.append(number)
        if not packet.is_keyframe:
            return
        self.keys.append(number)
        codec = packet.stream.codec_context
        headers = headers_in(memoryview(packet), codec.name, codec.extradata)
        if not self.headers or (headers and headers != self.headers[-1][1]):
            self.headers.append((number, headers))
        if packet.pos is not None and (not self.positions or packet.pos > self.positions[-1]):
            self.landmarks.append(number)
            self.positions.append(packet.pos)
            self.times.append((packet.dts or 0) if packet.pts is None else packet.pts)

    def headers_at(self, number: int) -> bytes:
        return self.headers[max(0, bisect_right(self.headers, number, key=lambda change: change[0]) - 1)][1]


def list_packets(video: Path) -> tuple[Packets, int]:
    """Those of the main stream, and how many pictures the other streams have, cover art aside."""
    with _open(video) as container:
        streams = [stream for stream in container.streams.video if stream.codec_context]
        if not streams:
            raise UnreadableFrameError(video, "it has no video stream in a known codec")
        listed = {stream.index: Packets(stream) for stream in streams}
        for packet in _demux(container, streams):
            listed[packet.stream.index].add(packet)
        counts = {each: len(each.sizes) for each in listed.values()}
        if not (most := max(counts.values())):
            raise UnreadableFrameError(video, "it has no frames")
        main = max(counts, key=lambda each: (2 * counts[each] > most, each.pixels, counts[each]))
        if main.pixels:
            codec = container.streams[main.stream].codec_context
            require_usable_size(video, codec.width, codec.height)
    if not main.keys:  # some recorders mark none
        main.keys.append(0)
        main.headers.append((0, b""))
    return main, sum(count for each, count in counts.items() if each is not main and count > 1)


class Decoder:
    """Decodes from any key frame. Each picture's `pts` is the number of its packet."""

    def __init__(self, video: Path, packets: Packets) -> None:
        self._video, self._packets = video, packets
        self._open()

    def pictures(self, key: int, stop: int | None = None) -> Iterator[Any]:
        """In display order, from the packets before `stop`. A new call ends the one before."""
        headers, joined = self._packets.headers_at(key), len(self._packets.headers) > 1
        if joined and not headers:  # only a new decoder goes back to the container's headers
            self._reopen()
        packets = islice(self._packets_from(key), (stop or len(self._packets.sizes)) - key)
        codec = self._stream.codec_context
        for number, packet in enumerate(packets, key):
            if packet.is_discard and not _is_trimmed(packet, number):
                packet = pyav().Packet(bytes(packet))  # a copy has no flags
            if codec.name in PARAMETER_SETS:
                if joined and number == key:  # some cameras write them only once
                    packet = pyav().Packet(headers + bytes(packet))
            elif number > key and self._packets.headers_at(number) != self._packets.headers_at(number - 1):
                yield from self._decode(None)  # at a new size, older codecs drop the picture that they hold back
                codec.flush_buffers()
            packet.pts = packet.dts = number
            yield from self._decode(packet)
        yield from self._decode(None)

    def pixel_aspect(self) -> Fraction:
        """Of the pictures last decoded."""
        aspect = self._container_aspect or self._stream.codec_context.sample_aspect_ratio
        return Fraction(aspect.numerator, aspect.denominator) if aspect else Fraction(1)

    def close(self) -> None:
        self._container.close()

    def _open(self) -> None:
        self._container = _open(self._video)
        self._stream = stream = self._container.streams[self._packets.stream]
        stream.codec_context.thread_count = 1  # each thread would hold frames of its own
        overrides = stream.sample_aspect_ratio != stream.codec_context.sample_aspect_ratio
        self._container_aspect = stream.sample_aspect_ratio if overrides else None

    def _reopen(self) -> None:
        self.close()
        self._open()

    def _decode(self, packet: Any) -> Iterator[Any]:
        with suppress(pyav().InvalidDataError, pyav().error.PermissionError, pyav().error.PatchWelcomeError):
            yield from self._stream.codec_context.decode(packet)

    def _packets_from(self, first: int) -> Iterator[Any]:
        listed = self._packets
        landmark = bisect_right(listed.landmarks, first) - 1
        # Some containers seek past the key frame that was asked for, so the one before it is the second try.
        for start in range(landmark, max(-1, landmark - 2), -1):
            with suppress(pyav().FFmpegError):
                self._seek(start)
                if packets := self._skip_to(landmark):
                    return islice(packets, first - listed.landmarks[landmark], None)
        self._reopen()
        return islice(_demux(self._container, [self._stream]), first, None)

    def _seek(self, landmark: int) -> None:
        if self._container.format.name in SOUGHT_BY_BYTE:
            self._container.seek(self._packets.positions[landmark], unsupported_byte_offset=True)
        else:
            self._container.seek(self._packets.times[landmark], stream=self._stream)

    def _skip_to(self, landmark: int) -> Iterator[Any] | None:
        position, size = self._packets.positions[landmark], self._packets.sizes[self._packets.landmarks[landmark]]
        packets = _demux(self._container, [self._stream])
        for packet in packets:
            if packet.is_keyframe and (packet.pos, packet.size) == (position, size):
                return chain([packet], packets)
            if (packet.pos or 0) > position:
                break
        return None


def _is_trimmed(packet: Any, number: int) -> bool:
    """Past the frames that an MP4's header lists, FFmpeg discards only fragments whose clock starts again."""
    return packet.is_discard and number < packet.stream.frames


def _open(video: Path) -> Any:
    return pyav().open(str(video.absolute()), container_options=OPTIONS)


def _demux(container: Any, streams: list[Any]) -> Iterator[Any]:
    with suppress(pyav().InvalidDataError):  # a recording that was cut off ends there
        yield from (packet for packet in container.demux(streams) if packet.size)

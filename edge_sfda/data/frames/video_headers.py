"""The headers inside a video stream that set its pictures' size. They change where recordings were joined."""

import re
from collections.abc import Iterator

SEARCHED_BYTES = 65_536  # headers come before the picture's data
START_CODE = b"\0\0\1"
# The first byte of an H.264 SPS or PPS, and of an H.265 VPS, SPS or PPS.
PARAMETER_SETS = {"h264": b"\x27\x47\x67\x28\x48\x68", "hevc": b"\x40\x42\x44"}
SIZE_HEADERS = {
    "mjpeg": re.compile(rb"\xff[\xc0-\xc2]\0[\x0b\x11]\x08.{4}", re.DOTALL),
    "mpeg2video": re.compile(rb"\0\0\x01\xb3.{4}", re.DOTALL),
    "mpeg4": re.compile(rb"\0\0\x01[\x20-\x2f].*?(?=\0\0\x01)", re.DOTALL),
}


def headers_in(packet: memoryview, codec: str, extradata: bytes | None) -> bytes:
    """Empty if the packet has none. Parameter sets keep their framing, so they can be put before another packet."""
    start = bytes(packet[:SEARCHED_BYTES])
    if codec in PARAMETER_SETS:
        has_lengths = extradata and extradata[0] == 1  # as in MP4 and MKV
        units = _units_with_lengths(start) if has_lengths else _units_with_start_codes(start)
        return b"".join(prefix + unit for prefix, unit in units if unit and unit[0] in PARAMETER_SETS[codec])
    found = SIZE_HEADERS[codec].search(start) if codec in SIZE_HEADERS else None
    return found[0] if found else b""


def _units_with_start_codes(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    return ((START_CODE, unit.rstrip(b"\0")) for unit in data.split(START_CODE)[1:])


def _units_with_lengths(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    start = 0
    while length := int.from_bytes(prefix := data[start : start + 4], "big"):
        yield prefix, data[start + 4 : start + 4 + length]
        start += 4 + length

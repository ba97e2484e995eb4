"""Videos as cameras and recorders really write them."""

import io
import os
import struct
from fractions import Fraction

import av
import numpy as np
import pytest

from edge_sfda.data.frames import video
from edge_sfda.data.frames.video_packets import Decoder
from edge_sfda.errors import UnreadableFrameError

BITS = 7
X264 = "keyint=10:scenecut=0:b-adapt=0:threads=1"
X265 = "keyint=10:min-keyint=10:scenecut=0:b-adapt=0:bframes=3:pools=none:frame-threads=1:log-level=none"
CODECS = {
    "h264": ("libx264", {"x264-params": f"{X264}:bframes=0"}),
    "h264 B": ("libx264", {"x264-params": f"{X264}:bframes=3"}),
    "h264 open": ("libx264", {"x264-params": f"{X264}:bframes=3:open-gop=1"}),
    "h264 refresh": ("libx264", {"x264-params": f"{X264}:bframes=0:ref=1:intra-refresh=1"}),
    "h265 open": ("libx265", {"x265-params": X265, "preset": "ultrafast"}),
    "mpeg2": ("mpeg2video", {"g": "12", "bf": "2", "sc_threshold": "1000000000"}),
    "mpeg4": ("mpeg4", {"g": "12", "bf": "2", "sc_threshold": "1000000000"}),
    "mjpeg": ("mjpeg", {"strict": "unofficial"}),
    "wmv": ("wmv2", {"g": "10"}),
    "vp9": ("libvpx-vp9", {"g": "10", "deadline": "realtime"}),
}


def picture_of(number, width=112, height=64):
    """Stripes that spell a number in binary."""
    bits = number >> (np.arange(width) * BITS // width) & 1
    return np.broadcast_to((40 + 170 * bits).astype(np.uint8)[None, :, None], (height, width, 3)).copy()


def number_in(pixels):
    row = pixels[len(pixels) // 2, :, 0]
    return sum(1 << bit for bit in range(BITS) if row[(2 * bit + 1) * len(row) // (2 * BITS)] > 125)


def recording(numbers, container, codec="h264 B", size=(112, 64), aspect=None, edit=lambda packets: packets, **options):
    """`edit` changes the list of packets before they are written."""
    file, (name, settings) = io.BytesIO(), CODECS[codec]
    with av.open(file, "w", container, container_options=options) as output:
        stream = output.add_stream(name, 25, settings)
        stream.codec_context.width, stream.codec_context.height = size
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        output.start_encoding()
        pictures = [av.VideoFrame.from_ndarray(picture_of(number, *size)) for number in numbers]
        output.mux(edit([packet for picture in [*pictures, None] for packet in stream.encode(picture)]))
    return file.getvalue()


def read_all(path, content=None):
    """In order, with None for a damaged picture. Any other order must give the same pixels."""
    if content:
        path.write_bytes(content)
    frames = video.frame_paths(path)

    def read(order):
        with video.VideoReader() as reader:
            for number in order:
                try:
                    yield number, reader.read(frames[number])
                except UnreadableFrameError:
                    yield number, None

    in_order = dict(read(range(len(frames))))
    for number, pixels in read(np.random.default_rng(0).permutation(2 * len(frames)) % len(frames)):
        assert np.array_equal(pixels, in_order[number]), number
    return list(in_order.values())


def numbers_in(path, content=None):
    return [None if pixels is None else number_in(pixels) for pixels in read_all(path, content)]


@pytest.mark.parametrize(
    ("name", "container", "codec"),
    [
        ("a.avi", "avi", "h264 B"),
        ("a.avi", "avi", "mpeg4"),
        ("a.avi", "avi", "mjpeg"),
        ("a.h264", "h264", "h264 B"),
        ("a.264", "h264", "h264 open"),
        ("a.264", "h264", "h264 refresh"),
        ("a.h265", "hevc", "h265 open"),
        ("a.mjpeg", "mjpeg", "mjpeg"),
        ("a.mjpg", "mpjpeg", "mjpeg"),
        ("a.m2ts", "mpegts", "h264 open"),
        ("a.mpg", "mpeg", "mpeg2"),
        ("a.mp4", "mpeg", "h264"),  # as Hikvision's recorders name theirs
        ("a.mp4", "mp4", "h265 open"),
        ("a.3gp", "3gp", "h264 B"),
        ("a.mkv", "matroska", "h264 open"),
        ("a.webm", "webm", "vp9"),
        ("a.flv", "flv", "h264 B"),
        ("a.wmv", "asf", "wmv"),
    ],
)
def test_every_picture_is_read_once_and_in_order(name, container, codec, tmp_path):
    assert numbers_in(tmp_path / name, recording(range(35), container, codec)) == list(range(35))
    assert not video.index_of(tmp_path / name).left_out


@pytest.mark.parametrize(
    ("name", "container", "codecs"),
    [
        ("a.ts", "mpegts", ("h264", "h264 open")),
        ("a.ts", "mpegts", ("h265 open", "h265 open")),
        ("a.ts", "mpegts", ("mpeg2", "mpeg2")),
        ("a.h264", "h264", ("h264 B", "h264")),
        ("a.mjpeg", "mjpeg", ("mjpeg", "mjpeg")),
    ],
)
def test_joined_recordings_keep_their_pictures_and_their_own_sizes(name, container, codecs, tmp_path):
    content = recording(range(15), container, codecs[0])
    content += recording(range(15, 40), container, codecs[1], size=(224, 128))
    content += recording(range(40, 55), container, codecs[0])
    pictures = read_all(tmp_path / name, content)
    assert list(map(number_in, pictures)) == list(range(55))
    sizes = [(64, 112)] * 15 + [(128, 224)] * 25 + [(64, 112)] * 15
    assert [pixels.shape[:2] for pixels in pictures] == sizes
    assert [video.shape_of(frame).size for frame in video.frame_paths(tmp_path / name)] == sizes


def test_joined_streams_that_each_have_their_headers_only_once(tmp_path):
    def once(numbers, size):
        units = recording(numbers, "h264", size=size).split(b"\0\0\1")
        return b"\0\0\1".join(unit for at, unit in enumerate(units) if at < 3 or unit[0] not in b"\x67\x68")

    content = once(range(25), (112, 64)) + once(range(25, 50), (224, 128))
    assert numbers_in(tmp_path / "a.h264", content) == list(range(50))


@pytest.mark.parametrize("container", ["mp4", "flv"])
def test_joined_files_of_which_only_the_first_can_be_read_say_so(container, tmp_path):
    assert numbers_in(tmp_path / f"a.{container}", 2 * recording(range(5), container)) == list(range(5))
    assert "if files were joined" in video.index_of(tmp_path / f"a.{container}").left_out


def test_joined_mp4_fragments(tmp_path):
    parts = [
        recording(part, "mp4", movflags="frag_keyframe+empty_moov+default_base_moof")
        for part in (range(25), range(25, 50))
    ]
    assert numbers_in(tmp_path / "a.mp4", b"".join(parts)) == list(range(50))


@pytest.mark.parametrize(
    ("name", "container", "time_of"),
    [
        ("a.mkv", "matroska", lambda number: 0),
        ("a.mkv", "matroska", lambda number: number // 3),
        ("a.ts", "mpegts", lambda number: 2**33 // 3600 - 15 + number),  # the clock wraps
    ],
)
def test_timestamps_do_not_matter(name, container, time_of, tmp_path):
    def restamp(packets):
        for number, packet in enumerate(packets):
            packet.pts = packet.dts = time_of(number)
        return packets

    assert numbers_in(tmp_path / name, recording(range(35), container, "h264", edit=restamp)) == list(range(35))


@pytest.mark.parametrize("codec", ["h264 B", "h264 open", "h265 open", "mpeg2"])
def test_a_recording_that_starts_between_key_frames_says_so(codec, tmp_path):
    content = recording(range(70), "mpegts", codec, edit=lambda packets: packets[4:])
    assert numbers_in(tmp_path / "a.ts", content) == list(range(12 if codec == "mpeg2" else 10, 70))
    assert "starts between key frames" in video.index_of(tmp_path / "a.ts").left_out


def test_pictures_that_an_edit_list_hides_are_not_frames(tmp_path):
    def trim(packets):
        for packet in packets:
            packet.pts, packet.dts = packet.pts - 4, packet.dts - 4
        return packets

    assert numbers_in(tmp_path / "a.mp4", recording(range(35), "mp4", edit=trim)) == list(range(4, 35))
    assert not video.index_of(tmp_path / "a.mp4").left_out


@pytest.mark.parametrize(
    ("container", "options"),
    [("mpegts", {}), ("h264", {}), ("matroska", {}), ("avi", {}), ("mp4", {"movflags": "frag_keyframe+empty_moov"})],
)
def test_a_recording_that_is_cut_off_is_read_up_to_there(container, options, tmp_path):
    content = recording(range(100), container, "h264", **options)
    *whole, _ = numbers_in(tmp_path / "a.dav", content[: len(content) * 3 // 4])
    assert len(whole) > 20 and whole == list(range(len(whole)))


def test_a_damaged_picture_costs_no_other(tmp_path):
    def damage(packets):
        packets[7].update(bytes(packets[7].size))
        return packets

    content = recording(range(12), "avi", "mjpeg", edit=damage)
    assert numbers_in(tmp_path / "a.avi", content) == [None if number == 7 else number for number in range(12)]


def test_a_dahua_recording(tmp_path):
    content = b""
    with av.open(io.BytesIO(recording(range(35), "h264", "h264"))) as raw:
        for number, packet in enumerate(each for each in raw.demux() if each.size):
            about = bytes([0x80, 0, 112 // 8, 64 // 8, 0x81, 0, 2, 25])  # size, codec and rate
            kind, length = 0xFD if packet.is_keyframe else 0xFC, 24 + len(about) + packet.size + 8
            content += struct.pack("<4sB3xIIIHBx", b"DHAV", kind, number, length, 0x60420000, 40 * number, len(about))
            content += about + bytes(packet) + struct.pack("<4sI", b"dhav", length)
    assert numbers_in(tmp_path / "a.dav", content) == list(range(35))


@pytest.mark.parametrize(("name", "container"), [("a.mp4", "mp4"), ("a.mkv", "matroska"), ("a.h264", "h264")])
def test_pixels_that_are_not_square_are_stretched(name, container, tmp_path):
    pictures = read_all(tmp_path / name, recording(range(3), container, aspect=Fraction(2)))
    assert [(number_in(pixels), pixels.shape) for pixels in pictures] == [(each, (64, 224, 3)) for each in range(3)]


def test_each_joined_recording_has_its_own_pixel_shape(tmp_path):
    content = recording(range(5), "mpegts", aspect=Fraction(2)) + recording(range(5), "mpegts")
    assert [pixels.shape[1] for pixels in read_all(tmp_path / "a.ts", content)] == [224] * 5 + [112] * 5


def test_a_video_is_stretched_as_its_container_says_and_then_turned(tmp_path):
    content = bytearray(recording([5], "mp4", aspect=Fraction(2)))
    struct.pack_into(">II", content, content.index(b"pasp") + 4, 3, 2)
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, 0, 1 << 16, 0, -1 << 16, 0)  # a quarter, clockwise
    (pixels,) = read_all(tmp_path / "a.mp4", content)
    assert pixels.shape == (168, 64, 3) and number_in(np.rot90(pixels)) == 5


def test_a_cover_and_a_small_second_stream_are_not_the_video(tmp_path):
    with av.open(str(tmp_path / "a.mkv"), "w") as output:
        streams = []
        for codec, size, count in (("mjpeg", (448, 256), 1), ("mpeg4", (56, 32), 8), ("mpeg4", (112, 64), 8)):
            stream = output.add_stream(codec, 25, {"strict": "unofficial"})
            stream.codec_context.width, stream.codec_context.height = size
            streams.append((stream, size, count))
        for stream, size, count in streams:
            for picture in [*(av.VideoFrame.from_ndarray(picture_of(each, *size)) for each in range(count)), None]:
                output.mux(stream.encode(picture))
    assert [pixels.shape for pixels in read_all(tmp_path / "a.mkv")] == [(64, 112, 3)] * 8
    assert "the 8 pictures of its other" in video.index_of(tmp_path / "a.mkv").left_out


@pytest.mark.parametrize(
    ("container", "codec"), [("h264", "h264 open"), ("mpegts", "h264"), ("avi", "h264 B"), ("mjpeg", "mjpeg")]
)
def test_a_jump_decodes_two_groups_at_most_and_never_starts_again(container, codec, tmp_path, monkeypatch):
    (tmp_path / "a.avi").write_bytes(recording(range(100), container, codec))
    decoded, decode = [], Decoder._decode
    monkeypatch.setattr(Decoder, "_decode", lambda self, packet: decoded.append(1) or decode(self, packet))
    monkeypatch.setattr(Decoder, "_reopen", None)
    frames = video.frame_paths(tmp_path / "a.avi")
    assert len(decoded) < 10
    with video.VideoReader() as reader:
        for number in (97, 15, 68, 40):
            decoded.clear()
            assert number_in(reader.read(frames[number])) == number and len(decoded) < 30


def test_a_file_that_is_no_video_is_refused_with_the_cause(tmp_path):
    os.mkfifo(tmp_path / "pipe.h264")
    (tmp_path / "noise.h264").write_bytes(np.random.default_rng(0).bytes(5000))
    (tmp_path / "empty.ts").touch()
    for path in tmp_path.iterdir():
        with pytest.raises(UnreadableFrameError, match=path.name):
            video.frame_paths(path)

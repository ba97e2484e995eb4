"""Frames as cameras really write them."""

import json
import os
import struct
import zlib
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from edge_sfda import adapt
from edge_sfda.data.frames import selection
from edge_sfda.data.frames.collection import DECODE_AHEAD, Frames, read_ahead, spread
from edge_sfda.data.frames.stills import deep_values, read_frame, upright_size
from edge_sfda.errors import InputError
from edge_sfda.files import make_own_folder
from helpers import scene

PICTURE = Image.fromarray(scene().permute(1, 2, 0).numpy())
GREY = np.asarray(PICTURE.convert("L"))


def test_a_scan_finds_frames_once_and_skips_hidden_files_and_our_folders(tmp_path):
    make_own_folder(tmp_path / "runs/0001")
    (tmp_path / "día 1").mkdir()
    (tmp_path / "día 1/loop").symlink_to(tmp_path)
    for name in ("b.JPG", "día 1/a.png", "._b.JPG", "Thumbs.db", "runs/0001/c.png", "clip.mp4"):
        (tmp_path / name).touch()
    for sources in (tmp_path, [tmp_path / "día 1/a.png", tmp_path / "b.JPG", tmp_path]):
        folder = Frames(sources)
        assert [folder.name(path) for path in folder.paths] == ["b.JPG", "día 1/a.png"]


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.bmp", "RGB"), ("a.webp", "RGBA"), ("a.tif", "CMYK"), ("a.jpg", "CMYK"), ("a.png", "P"), ("a.png", "LA")],
)
def test_every_format_and_mode_gives_the_picture(name, mode, tmp_path):
    PICTURE.convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / name, quality=None if "tif" in name else 98)
    expected = torch.tensor(GREY) if mode == "LA" else scene()
    assert (read_frame(tmp_path / name).float() - expected).abs().mean() < 4


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_a_rotated_frame_is_read_upright(name, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    PICTURE.rotate(90, expand=True).save(tmp_path / name, exif=exif)
    assert torch.equal(read_frame(tmp_path / name), scene()) and upright_size(tmp_path / name) == (96, 160)


def write_png(path, width, height, depth, colour_type, rows):
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))]
    chunks += [(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows))), (b"IEND", b"")]
    parts = [
        len(data).to_bytes(4, "big") + kind + data + zlib.crc32(kind + data).to_bytes(4, "big") for kind, data in chunks
    ]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))


@pytest.mark.parametrize(("colour_type", "channels", "kept"), [(0, 1, 1), (4, 2, 1), (2, 3, 3), (6, 4, 3)])
def test_all_16_bits_are_read_from_every_kind_of_png(colour_type, channels, kept, tmp_path):
    values = np.random.default_rng(0).integers(0, 2**16, (5, 7, channels)).astype(">u2")
    write_png(tmp_path / "a.png", 7, 5, 16, colour_type, [row.tobytes() for row in values])
    assert np.array_equal(deep_values(tmp_path / "a.png"), values[..., :kept])


def write_thermal(folder, offset=7000, hot=False):
    folder.mkdir()
    for number in range(3):
        values = offset + 4 * GREY.astype(np.uint16)
        values[:12, :30] = 60_000 if hot else values[:12, :30]
        Image.fromarray(values).save(folder / f"{number}.{'tif' if number else 'png'}")
    return folder


def test_a_narrow_range_is_stretched_and_a_hot_object_changes_nothing_else(tmp_path):
    seen = []
    for hot in (False, True):
        frames = Frames(write_thermal(tmp_path / str(hot), hot=hot))
        frames.fix_range(None)
        seen.append(torch.stack([frame for _, frame in frames.stream(frames.paths)]).int())
    assert seen[0].min() == 0 and seen[0].max() == 255 and seen[1][..., :12, :30].min() == 255
    assert (seen[0] - seen[1])[..., 12:, :].abs().max() <= 2
    assert torch.equal(read_frame(frames.paths[0], (7000, 7000 + 4 * 255))[0, 12:], torch.tensor(GREY[12:]))


def test_a_camera_keeps_its_range_from_run_to_run_unless_told_otherwise(cli, model):
    def range_after(folder, *options):
        cli("adapt", "--model", model, "--images", folder, *options)
        return json.loads(Path("runs/latest/model.json").read_text())["pixel_range"]

    first = range_after(write_thermal(Path("monday")))
    assert 7000 <= first[0] < first[1] <= 8020
    assert range_after(write_thermal(Path("covered"), 100))[1] < 7000
    assert range_after(write_thermal(Path("friday"), 7050)) == first
    assert range_after("friday", "--pixel-range", "0,9000") == [0, 9000]
    assert (
        "low to high" in cli("adapt", "--model", model, "--images", "friday", "--pixel-range", "9,1", expect=2)["error"]
    )


def test_unreadable_frames_are_skipped_and_named_until_they_are_most(tmp_path):
    for name in "abcdefg":
        PICTURE.save(tmp_path / f"{name}.jpg")
    os.mkfifo(tmp_path / "pipe.jpg")
    write_png(tmp_path / "vast.png", 13_000, 13_000, 8, 0, [])
    folder = Frames(tmp_path)
    (tmp_path / "a.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:2000])
    (tmp_path / "b.jpg").unlink()
    assert "".join(path.stem for path, _ in folder.stream(folder.paths)) == "cdefg"
    causes = {"a.jpg": "truncated", "b.jpg": "No such file", "pipe.jpg": "regular file", "vast.png": "over the limit"}
    assert all(cause in folder.skipped[name] for name, cause in causes.items())
    (tmp_path / "c.jpg").write_bytes(b"")
    with pytest.raises(InputError, match="Most frames"):
        list(folder.stream(folder.paths))


def write_video(path, codec="libx264", count=40):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, {"g": "12", "bf": "2", "b": "4M"})
        stream.codec_context.width, stream.codec_context.height = 160, 96
        for seed in range(count):
            pixels = np.ascontiguousarray(scene(seed // 4).roll(3 * seed, 2).permute(1, 2, 0).numpy())
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())


@pytest.mark.parametrize(("name", "codec"), [("a:b.mp4", "libx264"), ("a.ts", "libx264"), ("a.AVI", "mpeg4")])
def test_a_video_gives_the_same_frames_in_any_order(name, codec, tmp_path):
    write_video(tmp_path / name, codec)
    with av.open(str(tmp_path / name)) as container:
        expected = [torch.from_numpy(frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]
    frames, order = Frames(tmp_path), [*range(40), *torch.randperm(40).tolist()]
    read = [frame.permute(1, 2, 0) for _, frame in frames.stream(frames.paths[number] for number in order)]
    assert len(frames.paths) == 40 and torch.equal(torch.stack(read), torch.stack([expected[at] for at in order]))


def test_commands_take_videos_and_several_paths(cli, model, frames):
    write_video(Path("clip.mkv"), count=5)
    Path("cut.mp4").write_bytes(b"\0\0\0\x18ftyp")
    answer = cli("adapt", "--model", model, "--images", "clip.mkv", "cut.mp4", "--images", frames)
    assert answer["frames_used"] == len(list(Path("runs/latest/sample").iterdir())) == 11
    assert [Path(name).name for name in answer["skipped_files"]] == ["cut.mp4"]
    assert cli("predict", "--model", model, "--images", "clip.mkv", "--out", "out")["images"] == 5
    assert Path("out/clip.mkv/0000004.jpg").exists()
    assert "cut.mp4" in cli("adapt", "--model", model, "--images", "cut.mp4", expect=2)["error"]


def test_rare_events_are_found_in_a_large_folder_without_reading_it_all(model, tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "CANDIDATES", 300)
    (tmp_path / "cam").mkdir()
    Image.new("RGB", (160, 96), "grey").save(tmp_path / "empty.png")
    events = {f"{number:04d}.png" for number in range(7, 3000, 271)}
    for name in (f"{number:04d}.png" for number in range(3000)):
        if name in events:
            Image.fromarray(scene(int(name[:4])).permute(1, 2, 0).numpy()).save(tmp_path / "cam" / name)
        else:
            os.link(tmp_path / "empty.png", tmp_path / "cam" / name)
    totals = set()
    run = adapt(model, tmp_path / "cam", runs=tmp_path / "runs", progress=lambda _, __, total: totals.add(total))
    assert (run.record.frames, run.record.frames_used, totals) == (3000, len(events) + 1, {300})


def test_past_the_limit_the_most_novel_frames_stay(tmp_path):
    for number in range(12):
        pixels = scene(number if number > 8 else 0).permute(1, 2, 0).numpy().copy()
        pixels[:8, 10 * number : 10 * number + 8] //= 2
        Image.fromarray(pixels).save(tmp_path / f"{number:02d}.png")
    assert [path.stem for path in selection.varied_frames(Frames(tmp_path), 4)] == ["00", "09", "10", "11"]


def test_reading_ahead_is_bounded_and_in_order():
    asked = []
    stream = read_ahead(str, (asked.append(number) or number for number in range(100)))
    assert next(stream) == "0" and len(asked) == DECODE_AHEAD + 1
    assert list(stream) == [str(number) for number in range(1, 100)]


@given(st.integers(0, 200), st.integers(1, 50))
def test_spread_is_even_and_never_repeats(length, count):
    picks = spread(range(length), count)
    gaps = np.diff(picks)
    assert len(picks) == len(set(picks)) == min(length, count)
    assert len(gaps) == 0 or gaps.max() - gaps.min() <= 1

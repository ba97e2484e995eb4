import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from edge_sfda.data.frames import DECODE_AHEAD, FrameFolder, read_ahead, read_frame, spread
from edge_sfda.errors import InputError
from edge_sfda.files import make_own_folder
from helpers import scene

PICTURE = Image.fromarray(scene().permute(1, 2, 0).numpy())


def test_a_scan_finds_frames_once_and_skips_hidden_files_and_our_folders(tmp_path):
    make_own_folder(tmp_path / "runs/0001")
    (tmp_path / "día 1").mkdir()
    (tmp_path / "día 1/loop").symlink_to(tmp_path)
    for name in ("b.JPG", "día 1/a.png", "._b.JPG", "Thumbs.db", "runs/0001/c.png"):
        (tmp_path / name).touch()
    folder = FrameFolder(tmp_path)
    assert [folder.name(path) for path in folder.paths] == ["b.JPG", "día 1/a.png"]


def test_a_rotated_frame_is_read_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    PICTURE.rotate(90, expand=True).save(tmp_path / "a.png", exif=exif)
    assert torch.equal(read_frame(tmp_path / "a.png"), scene())


def test_a_deep_frame_is_refused_and_not_clipped_to_white(tmp_path):
    Image.fromarray(np.full((8, 8), 3000, np.uint16)).save(tmp_path / "a.png")
    with pytest.raises(InputError, match=r"a\.png.*8 bits"):
        read_frame(tmp_path / "a.png")


def test_unreadable_frames_are_skipped_and_named_until_they_are_most(tmp_path):
    for name in "abcde":
        PICTURE.save(tmp_path / f"{name}.jpg")
    folder = FrameFolder(tmp_path)
    (tmp_path / "a.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:2000])
    (tmp_path / "b.jpg").unlink()
    assert [path.stem for path, _ in folder.stream(folder.paths)] == ["c", "d", "e"]
    assert "truncated" in folder.skipped["a.jpg"] and "No such file" in folder.skipped["b.jpg"]
    (tmp_path / "c.jpg").write_bytes(b"")
    with pytest.raises(InputError, match="Most frames"):
        list(folder.stream(folder.paths))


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

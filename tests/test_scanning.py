"""Which files a scan reads, in what order, and what it says of the others."""

from pathlib import Path

import pytest
from PIL import Image

from edge_sfda.data.frames.collection import NAMED_PER_CAUSE, Frames
from edge_sfda.data.frames.ordering import in_natural_order
from edge_sfda.data.frames.selection import varied_frames
from edge_sfda.data.frames.stills import to_picture
from edge_sfda.errors import InputError
from helpers import scene
from test_video import recording


def touch(folder, *names):
    for name in names:
        (folder / name).touch()


@pytest.mark.parametrize(
    "names",
    [
        ["1.jpg", "02.jpg", "2.jpg", "10.jpg", "300.jpg", "a.jpg"],
        ["day 2/9.jpg", "day 2/10.jpg", "day 2 late/1.jpg", "day 10/1.jpg"],
        ["2027.1.9-7.jpg", "2027.1.10-6.jpg", "2027.10.1-5.jpg"],
        ["1799170000.125.jpg", "1799170000.25.jpg", "1799170000.5.jpg", "1799170001.0.jpg"],
    ],
)
def test_numbers_in_names_sort_by_value(names):
    assert in_natural_order(map(Path, reversed(names))) == list(map(Path, names))


def test_frames_stay_in_natural_order_when_given_or_chosen(tmp_path):
    paths = [tmp_path / f"{number}.png" for number in (1, 2, 10, 11, 100)]
    for seed, path in enumerate(paths):
        to_picture(scene(seed)).save(path)
    assert Frames(tmp_path).paths == Frames(tmp_path, sorted(paths)).paths == paths
    assert varied_frames(Frames(tmp_path), 5) == paths


def test_other_files_are_named_but_labels_are_not(tmp_path, caplog):
    touch(tmp_path, "1.jpg", "1.txt", "1.xml", "1.json", "classes.names", "2.HEIC", "clip.mp4", "3.jpg.001")
    frames = Frames(tmp_path)
    assert frames.paths == [tmp_path / "1.jpg"] and not frames.skipped
    causes = {"2.HEIC": ".heic is not a format", "clip.mp4": "--images", "3.jpg.001": "its name"}
    assert frames.skipped_files.keys() == causes.keys()
    assert all(cause in frames.skipped_files[name] and name in caplog.text for name, cause in causes.items())


def test_many_files_that_are_left_out_are_counted_in_one_line(tmp_path, caplog):
    touch(tmp_path, "a.jpg", *(f"{number}.dng" for number in range(500)))
    left_out = list(Frames(tmp_path).skipped_files)
    assert len(left_out) == NAMED_PER_CAUSE + 1 and left_out[-1] == "100.dng and 399 more"
    assert len(caplog.records) == 1 and "500 files" in caplog.text


def test_a_folder_with_nothing_to_read_names_what_it_has(tmp_path):
    touch(tmp_path, "1.heic", "2.heic", "notes.txt")
    with pytest.raises(InputError, match=r"Left out: 2, such as 1\.heic"):
        Frames(tmp_path)


def test_a_video_is_read_beside_a_preview_or_when_given_by_name(tmp_path):
    (tmp_path / "clip.mp4").write_bytes(recording(range(3), "mp4"))
    touch(tmp_path, "preview.gif")
    assert len(Frames(tmp_path).paths) == 4
    touch(tmp_path, "snapshot.jpg")
    frames = Frames([tmp_path, tmp_path / "clip.mp4"])
    assert len(frames.paths) == 5 and not frames.skipped_files


@pytest.mark.parametrize("name", ["a.tif", "a.gif", "a.png", "a.webp", "a.mpo"])
def test_later_pages_are_named_and_the_first_is_a_frame(name, tmp_path):
    first, second = (Image.new("RGB", (16, 16), colour) for colour in ("black", "white"))
    first.save(tmp_path / name, save_all=True, append_images=[second])
    first.save(tmp_path / "phone.jpg", "MPO", save_all=True, append_images=[second])
    frames = Frames(tmp_path)
    assert [frame.max() < 9 for _, frame in frames.stream(frames.paths)] == [True, True]
    assert list(frames.skipped_files) == [f"{name}/*"] and not frames.skipped

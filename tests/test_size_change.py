"""A camera whose resolution changes."""

import os
import random
import shutil
from pathlib import Path

import pytest
from PIL import Image

from edge_sfda.data.frames.collection import Frames
from edge_sfda.data.frames.size_change import since_size_change
from edge_sfda_export.camera import Camera, frames_for

WIDTHS = {"a": 40, "b": 48, "c": 56}


def write(folder, sizes):
    folder.mkdir(exist_ok=True)
    for number, letter in enumerate(sizes):
        Image.new("L", (WIDTHS[letter], 32)).save(folder / f"{number}.png")
    return Frames(folder)


@pytest.mark.parametrize(
    ("sizes", "width"),
    [
        ("a" * 30 + "b" * 3, 48),
        ("a" * 600 + "b" * 4, 48),
        ("a" * 3 + "b" * 30, 48),
        ("a" * 30 + "b" * 20 + "c" * 5, 56),
        ("a" * 10 + "b" * 30 + "a" * 5, 40),
        ("a" * 30 + "b" * 9 + "c", 48),
        ("a" * 30 + "bb", 40),
        ("aab" * 10 + "bc", 40),
    ],
    ids=lambda value: str(value)[-12:],
)
def test_an_export_is_for_the_size_that_arrives_now(sizes, width, tmp_path):
    assert Camera(write(tmp_path, sizes), calibrating=False).size == (32, width)


@pytest.mark.parametrize("seed", range(10))
def test_sizes_that_are_mixed_throughout_are_no_change(seed, tmp_path):
    assert since_size_change(write(tmp_path, random.Random(seed).choices("aab", k=40)).paths) == []


def test_a_recorder_that_restarts_its_numbers_is_followed_by_time(tmp_path):
    frames = write(tmp_path, "b" * 5 + "a" * 30)
    for number, path in enumerate(frames.paths[5:]):
        os.utime(path, (number, number))
    assert since_size_change(frames.paths) == frames.paths[:5]


def test_export_follows_a_change_that_came_after_the_run(cli, model, frames):
    shutil.copytree(frames, "cam")
    run = Path(cli("adapt", "--model", model, "--images", "cam")["run"])
    assert frames_for(run).folder == run / "sample"
    write(Path("cam"), "bbb")
    for path in Path("cam").glob("00*"):
        path.unlink()
    assert Camera(frames_for(run), calibrating=False).size == (32, 48)
    shutil.rmtree("cam")
    assert frames_for(run).folder == run / "sample"

"""Grouping frames by their look, and telling one view from another."""

import random
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from edge_sfda.data.frames.appearance import group_by_appearance
from edge_sfda.data.frames.collection import Frames
from edge_sfda.gate.conditions import find_conditions, has_moved, names_of
from weather import film


def grouped(folder, most=1000):
    conditions = find_conditions(Frames(folder), most)
    return {name: condition for condition, name in names_of(conditions).items()}


def weathers_in(paths):
    return {path.stem.split("-")[1] for path in paths}


def test_shuffled_weathers_are_told_apart_and_named(tmp_path):
    weathers = ["day"] * 60 + ["night"] * 40 + ["fog"] * 30 + ["infrared"] * 22
    random.Random(0).shuffle(weathers)
    found = grouped(film(tmp_path, weathers))
    assert {name: weathers_in(each.paths) for name, each in found.items()} == {
        "bright": {"day"},
        "dark": {"night"},
        "hazy": {"fog"},
        "grey, infrared": {"infrared"},
    }
    for each in found.values():
        assert len(each.held_out) >= 12 and len(each.training) >= 8 and not set(each.held_out) & set(each.training)


@pytest.mark.parametrize("weather", ["day", "night", "fog", "infrared"])
def test_one_weather_is_one_condition(weather, tmp_path):
    assert len(grouped(film(tmp_path, [weather] * 80))) == 1


def test_a_rare_condition_keeps_its_frames_when_there_are_too_many(tmp_path):
    found = grouped(film(tmp_path, ["day"] * 150 + ["night"] * 24), most=60)
    assert {name: len(each.paths) for name, each in found.items()} == {"bright": 36, "dark": 24}


def test_a_covered_lens_is_no_condition(tmp_path):
    [day] = grouped(film(tmp_path, ["day"] * 40 + ["covered"] * 60)).values()
    assert weathers_in(day.paths) == {"day"}


@given(st.integers(0, 1000), st.integers(1, 300), st.floats(0, 3))
def test_groups_hold_every_frame_once_and_none_is_too_small(seed, count, spread):
    points = torch.randn(count, 5, generator=torch.Generator().manual_seed(seed)) * spread
    groups = group_by_appearance(points, 20, 4)
    assert sorted(torch.cat(groups).tolist()) == list(range(count))
    assert len(groups) == 1 or (len(groups) <= 4 and min(map(len, groups)) >= 20)


def test_a_view_is_known_in_any_weather_and_only_a_fixed_camera_has_one(tmp_path):
    def filmed(weather, view):
        [condition] = grouped(film(Path(tmp_path, f"{weather}{view}"), [weather] * 30, view=view)).values()
        return [condition]

    day = filmed("day", 1)
    assert not any(has_moved(day, filmed(weather, 1)) for weather in ("night", "fog", "infrared"))
    assert has_moved(day, filmed("night", 2)) and has_moved(day, filmed("day", 3))
    assert not has_moved(day, filmed("day", None))

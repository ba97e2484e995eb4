"""What a workspace remembers, and for how long. Training is left out, except where it is the subject."""

import errno
import json
import shutil
import stat
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from edge_sfda import adapt
from edge_sfda.adaptation import gated, replay
from edge_sfda.adaptation.mean_teacher import MeanTeacher
from edge_sfda.adaptation.recipes import DEFAULT
from edge_sfda.data.frames.collection import Frames
from edge_sfda.errors import TryLaterError
from edge_sfda.gate import reference
from edge_sfda.gate.conditions import find_conditions
from edge_sfda.gate.holdout import split_in_time
from edge_sfda.models.registry import load_model
from edge_sfda.runs.workspace import Workspace
from edge_sfda_cli.scenes import write_scenes
from edge_sfda_export import evaluate, promote
from helpers import run_context
from weather import film

RUNS, DAY = Path("runs"), 86_400
SUNNY = ["day"] * 36


@pytest.fixture
def week(cli, trained, monkeypatch):
    """Adapt to some weathers and delete the frames. `week.sets` is what would have been trained on."""

    def self_train(start, sets, *_):
        run.sets = sets
        return start, gated.History()

    def run(weathers=SUNNY, *options, view=None, model=trained):
        film(Path("cam"), weathers, view=view)
        answer = cli("adapt", "--model", model, "--images", "cam", *options)
        shutil.rmtree("cam")
        return answer

    monkeypatch.setattr(gated, "self_train", self_train)
    monkeypatch.setattr(gated, "_judge_first_teachers", lambda *_: 0.0)
    return run


@pytest.fixture
def foggy(cli, demo):
    """The demo's workspace, which remembers fog."""
    shutil.copytree(demo / "runs", RUNS, symlinks=True, ignore=shutil.ignore_patterns("model.onnx*"))
    [folder] = remembered()
    return folder


def remembered():
    return sorted(path.parent for path in RUNS.glob("reference/*/condition.json"))


def conditions(answer):
    return {each["name"]: each["remembered"] for each in answer["conditions"]}


def test_a_later_week_rehearses_and_is_judged_on_an_earlier_one(foggy, week):
    answer = week()
    assert conditions(answer) == {"bright": False, "hazy": True} and len(remembered()) == 2
    new, old = week.sets
    assert reference.read_condition(foggy).condition.adapted
    assert new.labels is None and old.per_epoch == new.per_epoch and set(old.labels) == set(old.paths)
    assert {path.parent for path in old.paths} == {foggy}
    boxes = answer["conditions"][0]["boxes_per_frame"]
    assert boxes.keys() == {"person", "car"} and boxes["car"]["before"] == boxes["car"]["after"] > 0.3
    assert "hazy" in (RUNS / "latest/report.html").read_text()
    assert all(stat.S_IMODE(path.stat().st_mode) & 0o77 == 0 for path in (foggy.parent, foggy, *foggy.iterdir()))


def test_remembered_labels_are_the_adapted_models_and_reach_the_student(foggy, demo, trained):
    write_scenes(Path("truth"), 120, seed=1, fog=True)  # the demo's camera
    truth = json.loads(Path("truth.json").read_text())["annotations"]
    known = reference.read_condition(foggy).condition
    numbers, _ = split_in_time(list(range(120)))
    sets = [gated.TrainingSet(known.frames, known.training, len(numbers), labels=known.labels)]
    examples = MeanTeacher(load_model(trained), sets, DEFAULT, run_context())._labelled(list(range(len(numbers))), 0)
    found = []
    for number, example in zip(numbers, examples, strict=True):
        real = torch.tensor([each["bbox"] for each in truth if each["image_id"] == number]).view(-1, 4).float()
        real[:, 2:] += real[:, :2]
        found += (torch.cdist(real, example.target.boxes, p=torch.inf) < 8).any(1).tolist()
    assert np.mean(found) > 0.5 and sum(len(each.target.boxes) for each in examples) < 1.5 * len(found)


def test_a_model_that_is_better_today_but_worse_in_a_remembered_condition_is_refused(week, demo, monkeypatch):
    week()
    adapted, show = load_model(demo / "runs/latest/model.pth"), gated.ModelSelector.enter

    def blind_by_day(selector, candidates, *arguments, **options):
        show(selector, candidates, *arguments, **options)
        for condition, evaluator in selector.evaluators.items():
            for entry in evaluator.entries if condition not in selector.new else ():
                entry.predictions = {frame: tuple(each[:0] for each in own) for frame, own in entry.predictions.items()}

    monkeypatch.setattr(
        gated, "self_train", lambda start, *_: (adapted.arranged(torch.device("cpu"), True), gated.History())
    )
    monkeypatch.setattr(gated.ModelSelector, "enter", blind_by_day)
    record = adapt(demo / "factory/latest/model.pth", demo / "camera").record
    assert {each["name"]: each["verdict"] for each in record.conditions} == {"hazy": "better", "bright": "worse"}
    assert record.verdict == "kept-source" and "(bright)" in record.reasons[1]
    assert 'did harm in "bright", so give it more frames' in record.reasons[0]


@pytest.mark.exhaustive
def test_a_rare_condition_is_repeated(week):
    assert conditions(week(["day"] * 90 + ["fog"] * 24)) == {"bright": False, "hazy": False}
    assert [(len(own.paths), own.per_epoch) for own in week.sets] == [(60, 60), (12, 48)]


def test_the_same_weather_replaces_its_memory_and_never_learns_from_it(week):
    week()
    [first] = remembered()
    assert conditions(week()) == {"bright": True} and len(week.sets) == 1
    assert len(remembered()) == 1 and not first.exists()


@pytest.mark.exhaustive
def test_a_week_that_the_gate_refused_does_not_replace_one_that_it_accepted(foggy, week):
    assert week(["fog"] * 80)["verdict"] == "kept-source" and remembered() == [foggy]


def test_junk_is_not_remembered_and_changes_nothing(foggy, cli, trained):
    Path("cam").mkdir()
    for number, noise in enumerate(np.random.default_rng(0).integers(0, 255, (36, 96, 160, 3), np.uint8)):
        Image.fromarray(noise).save(f"cam/{number}.png")
    assert cli("adapt", "--model", trained, "--images", "cam", "--epochs", 1)["verdict"] == "kept-source"
    assert remembered() == [foggy]


def test_a_moved_camera_lets_go_of_its_old_view(foggy, week):
    week(view=1)
    answer = week(view=2)
    assert conditions(answer) == {"bright": False} and "view has changed" in " ".join(answer["reasons"])
    assert [reference.read_condition(each).stored.run for each in remembered()] == ["0003"]


@pytest.mark.exhaustive
def test_labels_from_another_source_model_are_not_trusted(foggy, week, demo):
    week(model=shutil.copytree(demo / "runs/0001", "other") + "/model.pth")
    assert week.sets[1].paths[0].parent == foggy and week.sets[1].labels is None


@pytest.mark.parametrize(
    ("age", "days", "kept"), [(399, 400, True), (401, 400, False), (8, 7, False), (-8, 7, False), (-20_000, 7, True)]
)
def test_frames_expire_unless_the_clock_has_reset(age, days, kept, foggy, monkeypatch):
    now = time.time()
    monkeypatch.setattr(reference.time, "time", lambda: now + age * DAY)
    reference.ReferenceSet(Workspace(RUNS)).open(days)
    assert foggy.exists() == kept


def test_memory_can_be_turned_off_but_not_lengthened(foggy, week, cli, trained, frames, monkeypatch):
    monkeypatch.setenv("EDGE_SFDA_REFERENCE_DAYS", "0")
    assert conditions(week()) == {"bright": False} and not list(RUNS.rglob("*.jpg"))
    assert (
        "0 to 400" in cli("adapt", "--model", trained, "--images", frames, "--reference-days", 401, expect=2)["error"]
    )


DAMAGE = {
    "one picture deleted": (lambda folder: (folder / "030.jpg").unlink(), True),
    "one picture cut short": (lambda folder: (folder / "000.jpg").write_bytes(b"\xff\xd8"), True),
    "its index cut short": (lambda folder: (folder / "condition.json").write_text("{"), False),
    "all pictures deleted": (lambda folder: [each.unlink() for each in folder.glob("*.jpg")], False),
}


@pytest.mark.parametrize(("damage", "kept"), DAMAGE.values(), ids=DAMAGE)
def test_damage_loses_only_what_it_touched(damage, kept, foggy):
    damage(foggy)
    entries = reference.ReferenceSet(Workspace(RUNS)).open(400)
    assert [len(each.condition.paths) for each in entries] == [119] * kept and foggy.exists() == kept


@pytest.mark.exhaustive
def test_a_full_disk_costs_the_new_memory_but_not_the_run_or_the_old_one(foggy, week, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(replay, "write_index", full)
    assert "No space left" in week()["stderr"] and remembered() == [foggy]
    assert not list(RUNS.rglob("*.partial"))


@pytest.mark.exhaustive
def test_a_run_that_is_stopped_at_its_end_resumes_with_the_same_memory(foggy, week, cli, trained, monkeypatch):
    def stop(*_):
        raise TryLaterError("stopped")

    command = ("adapt", "--model", trained, "--images", film(Path("cam"), SUNNY), "--resume")
    with monkeypatch.context() as patch:
        patch.setattr("edge_sfda.engine.job.Job.finish", stop)
        cli(*command, expect=75)
    assert remembered() == [foggy]
    assert cli(*command)["run"] == "runs/0002" and len(remembered()) == 2


def test_a_workspace_from_before_memory_gains_it_once(foggy, week):
    for folder in (foggy.parent, RUNS / "0001/held-out"):
        shutil.rmtree(folder)
    record = json.loads((RUNS / "0001/run.json").read_text())
    del record["conditions"]
    (RUNS / "0001/run.json").write_text(json.dumps(record))
    assert conditions(week())["hazy"] and week.sets[1].labels is None
    shutil.rmtree(RUNS / "reference")
    assert "hazy" not in conditions(week())


def test_the_set_is_bounded_whatever_the_frames(tmp_path, monkeypatch):
    monkeypatch.setattr(reference, "CONDITION_BYTES", 60_000)
    [condition] = find_conditions(Frames(film(tmp_path / "cam", ["day"] * 60)), 100)
    own = reference.ReferenceSet(Workspace(tmp_path))
    for number in range(8):
        copy = reference.write_pictures(condition, tmp_path / "drafts", lambda size: size, lambda: None)
        assert sum(path.stat().st_size for path in copy.paths) <= 60_000
        own.update([reference.write_index(copy, Path(str(number)), time.time(), 400, "source", True)], [], 400)
    assert [entry.stored.run for entry in own.open(400)] == list("765432")


@pytest.mark.exhaustive
def test_ten_weeks_forget_nothing_and_compound_nothing(trained, tmp_path, monkeypatch):
    for step in ("require_ready", "keep_shipped_model"):  # exports are left out
        monkeypatch.setattr(f"edge_sfda_export.promotion.promote.{step}", lambda *_: None)
    weeks = ["fog", "night", "day", "covered", "night", "night", "day", "night", "day", "night"]
    tests, first = {weather: film(tmp_path / weather, [weather] * 100, seed=99) for weather in set(weeks)}, {}
    for number, weather in enumerate(weeks):
        camera = film(tmp_path / "cam", [weather] * 120, seed=number)
        adapt(trained, camera, runs=tmp_path / "runs")
        shutil.rmtree(camera)
        promote(tmp_path / "runs", keep=1)
        for seen in set(weeks[: number + 1]) - {"covered"}:
            score = evaluate(tmp_path / "runs/current/model.pth", tests[seen], tests[seen].with_suffix(".json")).mAP50
            assert score > first.setdefault(seen, score) - 3, (number, seen)

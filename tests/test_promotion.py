"""Which model `promote` puts in service, with real models and exports."""

import json
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from edge_sfda.gate.succession import Comparison, objection
from edge_sfda.models.registry import load_model
from edge_sfda.runs.workspace import Workspace
from edge_sfda_export import evaluate
from edge_sfda_export.manifest import read_manifest
from edge_sfda_export.promotion import promote as promotion
from helpers import same_weights

RUNS = Path("runs")
BACKGROUND_BIAS = "roi_heads.box_predictor.cls_score.bias"


@pytest.fixture
def served(cli, demo, monkeypatch):
    """The demo's foggy week, in service. Exports are left out, as these tests change the models."""
    shutil.copytree(demo / "runs", RUNS, symlinks=True, ignore=shutil.ignore_patterns("model.onnx*"))
    for frame in RUNS.glob("0001/held-out/?[13579].png"):  # the fewest that can be judged by
        frame.unlink()
    monkeypatch.setattr(promotion, "keep_shipped_model", lambda *_: None)
    monkeypatch.setattr(promotion, "require_ready", lambda *_: None)
    cli("promote")
    return RUNS / "0001"


def next_week(frames=None, **record):
    run = shutil.copytree(RUNS / "0001", RUNS / "0002")
    Workspace(RUNS).link("latest", run)
    (run / "run.json").write_text(json.dumps(json.loads((run / "run.json").read_text()) | record))
    if frames:
        shutil.rmtree(run / "held-out")
        shutil.copytree(frames, run / "held-out", ignore=shutil.ignore_patterns("00[2-9]*", "001[2-9]*"))
    return run


def blind(run):
    model = load_model(run / "model.pth")
    model.weights[BACKGROUND_BIAS][0] += 1e3
    model.save(run / "model.pth")


def current():
    return (RUNS / "current").readlink().name


def test_an_equal_model_is_promoted_by_frames_that_neither_trained_on(cli, served, demo):
    next_week()
    assert (
        "+0% on 12 of its own frames (hazy) and +0% on 12 frames of the run" in cli("promote")["reason"]
        and current() == "0002"
    )
    camera = [path.read_bytes() for path in sorted((demo / "camera").iterdir())]
    assert [camera.index(path.read_bytes()) for path in sorted(demo.glob("runs/0001/held-out/*"))][:5] == [
        8,
        9,
        10,
        11,
        28,
    ]


def test_a_model_that_beats_the_source_but_not_the_one_in_service_stays_out(cli, served, trained):
    run = next_week()
    load_model(run / "model.pth").moved_toward(load_model(trained), 0.7).save(run / "model.pth")
    assert "own frames (hazy) it is clearly worse" in cli("promote")["reason"] and current() == "0001"
    assert cli("promote", "--force")["changed"]


@pytest.mark.parametrize("kept", ["held-out", "sample"])  # earlier releases kept only the sample
def test_a_model_that_is_fine_today_but_worse_in_the_earlier_weather_stays_out(kept, cli, served, demo, trained):
    shutil.copy(trained, next_week(demo / "test-clear") / "model.pth")
    if kept == "sample":
        shutil.rmtree(served / "sample")
        (served / "held-out").rename(served / "sample")
    assert "frames of the run in service (hazy) it is clearly worse" in cli("promote")["reason"] and current() == "0001"


def test_the_source_comes_back_when_the_model_in_service_is_blind(cli, served, demo, trained):
    shutil.copy(trained, next_week(demo / "test-clear", verdict="kept-source") / "model.pth")
    blind(served)
    assert cli("promote")["changed"]


def new_source(run):
    (run / "run.json").write_text((run / "run.json").read_text().replace('"model_sha256": "', '"model_sha256": "0'))


def new_classes(run):
    (run / "model.json").write_text((run / "model.json").read_text().replace("car", "van"))


def damaged_incumbent(_run):
    (RUNS / "0001/model.pth").write_text("")


@pytest.mark.parametrize("verdict", ["adapted", "kept-source"])
@pytest.mark.parametrize(
    ("change", "reason"), [(new_source, "another source"), (new_classes, "classes"), (damaged_incumbent, "damaged")]
)
def test_a_new_model_replaces_the_incumbent_without_a_contest(change, reason, verdict, cli, served):
    blind(run := next_week(verdict=verdict))
    change(run)
    assert reason in cli("promote")["reason"] and current() == "0002"


WON, LOST = {"against_incumbent": ("worse",)}, {"against_challenger": ("worse",)}


@pytest.mark.parametrize(
    ("on_new", "on_old", "promoted"),
    [
        (Comparison(60, -0.02), Comparison(60, -0.02), True),
        (Comparison(), Comparison(), True),
        (Comparison(60, -0.1, **LOST), Comparison(60, 0.9, **WON), False),
        (Comparison(60, 0.3, **WON), Comparison(60, -0.25, **LOST), False),
        (Comparison(60, 3.0, **WON), Comparison(60, -0.25, **LOST), True),
        (Comparison(60, 3.0, **WON), Comparison(60, -0.9, **LOST), False),
    ],
)
def test_a_loss_on_the_earlier_frames_is_accepted_only_for_a_far_larger_gain(on_new, on_old, promoted):
    assert (objection([on_new], [on_old], learnt_nothing=False) is None) == promoted


def test_three_weeks_of_a_fleet(cli, demo, trained, monkeypatch):
    """A good week, which can be undone; a week of junk; and a week in which the resolution changes."""
    shutil.copytree(demo / "runs", RUNS, symlinks=True)
    monkeypatch.setenv("EDGE_SFDA_MODEL", str(trained))
    monkeypatch.setenv("EDGE_SFDA_IMAGES", "cam")
    assert cli("promote")["previous"] == "runs/shipped"
    for run in (RUNS / "0001", RUNS / "shipped"):
        shared = {path.name for path in run.iterdir() if path.stat().st_mode & stat.S_IRWXO}
        assert shared == {"model.pth", "model.json", "model.onnx", "model.onnx.json"}
        assert run.stat().st_mode & stat.S_IXOTH
    assert cli("rollback")["pinned"] and not cli("promote")["changed"]
    assert same_weights(load_model(RUNS / "current/model.pth").weights, load_model(trained).weights)
    before = json.loads((demo / "result.json").read_text())["mAP50_before"]
    assert evaluate(RUNS / "current/model.onnx", demo / "test-fog", demo / "test-fog.json").mAP50 == pytest.approx(
        before, abs=0.2
    )
    cli("rollback", expect=5)
    assert cli("promote", "--unpin")["changed"] and current() == "0001"

    Path("cam").mkdir()
    rng = np.random.default_rng(0)
    for number in range(20):
        Image.fromarray(rng.integers(0, 255, (96, 160, 3), np.uint8)).save(f"cam/{number}.png")
    assert cli("adapt", "--resume")["verdict"] == "kept-source"
    assert cli("export")["run"] == "runs/0002"
    assert "kept the source" in cli("promote")["reason"] and current() == "0001"

    for number in range(20, 26):
        Image.open(demo / f"test-clear/00{number}.png").resize((200, 120)).save(f"cam/{number}.png")
    assert cli("adapt", "--resume")["verdict"] == "kept-source"
    assert {Image.open(path).size for path in RUNS.glob("latest/sample/*")} == {(200, 120)}
    cli("export")
    answer = cli("promote")
    assert "now 200×120" in answer["reason"] and answer["previous"] is None
    assert read_manifest(RUNS / "current/model.onnx").frame_width == 200

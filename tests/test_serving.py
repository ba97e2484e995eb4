"""Promoting, rolling back and pruning."""

import json
import shutil
import stat
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image

from edge_sfda.detectors.model import load_model
from edge_sfda.files import make_own_folder, sha256
from edge_sfda.runs.workspace import Workspace
from edge_sfda_export.manifest import Manifest, write_manifest
from edge_sfda_export.parity import Parity

RUNS = Path("runs")
PASSED = Manifest(sha256="", classes=(), frame_width=1, frame_height=1, parity=Parity("passed", ""))


def add_run(verdict="adapted", parity="passed", command="adapt", source="src.pth"):
    with Workspace(RUNS).new_run() as run:
        (run / "run.json").write_text(json.dumps({"command": command, "verdict": verdict, "inputs": {"model": source}}))
        (run / "model.pth").write_text(run.name)
        if parity:
            (file := run / "model.onnx").write_text(run.name)
            write_manifest(file, replace(PASSED, sha256=sha256(file), parity=Parity(parity, "")))
    return run


def current():
    return (RUNS / "current").readlink().name


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: add_run("ungated"), "no gate"),
        (lambda: add_run(parity=None), "no exported file"),
        (lambda: add_run(parity="not-run"), "model.onnx is not-run"),
        (lambda: (add_run() / "model.onnx").write_text("swapped"), "stale"),
        (lambda: (add_run() / "model.engine").touch(), "model.engine has no manifest"),
    ],
)
def test_only_force_promotes_an_unchecked_run(make, cause, cli):
    make()
    assert cause in cli("promote", expect=5)["error"] and not (RUNS / "current").exists()
    assert cli("promote", "--force")["changed"] and current() == "0001"


def test_rollback_walks_back_even_while_a_run_is_under_way(cli):
    assert "has been promoted" in cli("rollback", expect=2)["error"]
    for _ in range(3):
        add_run()
        cli("promote")
    assert not cli("promote")["changed"]
    with Workspace(RUNS).locked():
        assert [cli("rollback")["current"] for _ in range(2)] == ["runs/0002", "runs/0001"]
    cli("rollback", expect=5)
    add_run()
    assert cli("promote")["previous"] == "runs/0001"


def test_pruning_spares_what_is_needed_locked_or_not_ours(cli):
    add_run(command="train")
    for _ in range(2):
        add_run()
        cli("promote")
    locked, _, source = add_run(), add_run(), add_run()
    (RUNS / "0007").mkdir()
    add_run("ungated", source=str(source / "model.pth"))
    make_own_folder(RUNS / "pictures")
    with FileLock(locked / ".lock"):
        cli("promote", "--keep", 1, expect=5)
    assert [path.name for path in sorted(RUNS.glob("[0p]*[!n]"))] == [
        *("0001", "0002", "0003", "0004", "0006", "0007", "0008"),
        "pictures",
    ]


def test_a_week_of_junk_leaves_last_weeks_model_in_service(cli, demo, trained, monkeypatch):
    shutil.copytree(demo / "runs", RUNS, symlinks=True)
    assert cli("promote")["changed"]
    shared = {path.name for path in (RUNS / "current").iterdir() if path.stat().st_mode & stat.S_IRWXO}
    assert shared == {"model.pth", "model.json", "model.onnx", "model.onnx.json"}
    assert (RUNS / "current").stat().st_mode & stat.S_IXOTH

    Path("cam").mkdir()
    dice = np.random.default_rng(0)
    for number in range(20):
        Image.fromarray(dice.integers(0, 255, (96, 160, 3), np.uint8)).save(f"cam/{number}.png")
    monkeypatch.setenv("EDGE_SFDA_MODEL", str(trained))
    monkeypatch.setenv("EDGE_SFDA_IMAGES", "cam")
    assert cli("adapt", "--resume")["verdict"] == "kept-source"
    assert cli("export")["run"] == "runs/0002"
    answer = cli("promote")
    assert not answer["changed"] and "kept the source" in answer["reason"] and current() == "0001"

    shutil.copytree(RUNS / "0001", RUNS / "0003")  # the third week is as good as the first
    Workspace(RUNS).link("latest", RUNS / "0003")
    assert cli("promote")["previous"] == "runs/0001" and current() == "0003"


def test_the_source_comes_back_when_it_clearly_beats_the_current_model(cli, demo, trained):
    shutil.copytree(demo / "runs", RUNS, symlinks=True)
    cli("promote")
    blind = load_model(trained)  # as a model may be once the weather that it was adapted to has gone
    blind.weights["roi_heads.box_predictor.cls_score.bias"][0] += 1e3
    blind.save(RUNS / "0001/model.pth")
    run = add_run("kept-source", parity=None)
    for name in ("model.pth", "model.json"):
        shutil.copy(trained.with_name(name), run)
    shutil.copytree(demo / "test-clear", run / "sample", ignore=shutil.ignore_patterns("00[3-9]*"))
    assert "no exported file" in cli("promote", expect=5)["error"]

"""The links, the pin and pruning. These runs hold stand-ins for models, so that any state can be staged."""

import errno
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from filelock import FileLock

from edge_sfda.files import make_own_folder, sha256
from edge_sfda.runs import serving
from edge_sfda.runs.workspace import Workspace
from edge_sfda_export.layouts.triton import write_repository
from edge_sfda_export.manifest import Manifest, read_manifest, write_manifest
from edge_sfda_export.parity import Parity
from edge_sfda_export.promotion import promote as promotion
from edge_sfda_export.promotion.challenge import Decision
from edge_sfda_export.tensors import TensorLayout

RUNS = Path("runs")
IMAGE = TensorLayout("image", "uint8", (1, 96, 160, 3), "")
PASSED = Manifest(sha256="", classes=(), frame_width=160, frame_height=96, inputs=(IMAGE,), parity=Parity("passed", ""))


@pytest.fixture(autouse=True)
def every_challenger_wins(monkeypatch):
    monkeypatch.setattr(promotion, "challenge", lambda *_: Decision(True, "Promoted."))


def add_export(run, name="model.onnx", **changes):
    (file := run / name).write_text(f"{run.name} {name} {changes}")
    write_manifest(file, replace(PASSED, sha256=sha256(file), **changes))
    return run


def add_run(verdict="adapted", parity="passed", command="adapt", inputs=None, **changes):
    with Workspace(RUNS).new_run() as run:
        record = {"command": command, "verdict": verdict, "inputs": inputs or {"model": "src.pth"}}
        (run / "run.json").write_text(json.dumps(record))
        (run / "model.pth").write_text(run.name)
    return add_export(run, parity=Parity(parity, ""), **changes) if parity else run


def with_triton():
    file = add_run() / "model.onnx"
    return write_repository(file.parent, file.read_bytes(), read_manifest(file)) / "detector"


def edit(file, old, new):
    file.write_text(file.read_text().replace(old, new))


def current():
    return (RUNS / "current").readlink().name


def numbered():
    return [path.name for path in sorted(RUNS.glob("[0-9]*"))]


UNCHECKED = {
    "no gate": lambda: add_run("ungated"),
    "no exported file": lambda: add_run(parity=None),
    "model.onnx is not-run": lambda: add_run(parity="not-run"),
    "run.json is damaged": lambda: (add_run() / "run.json").write_text("{"),
}
BROKEN = {
    "model.onnx is stale": lambda: (add_run() / "model.onnx").write_text("swapped"),
    "model.engine has no manifest": lambda: (add_run() / "model.engine").touch(),
    "manifest of model.onnx is damaged": lambda: (add_run() / "model.onnx.json").write_text(""),
    "from another model": lambda: add_run(model_sha256="0"),
    "failed its check": lambda: add_run(parity="failed"),
    "model.int8.onnx takes 320×96": lambda: add_export(add_run(), "model.int8.onnx", frame_width=320),
    "model is missing": lambda: (add_run() / "model.pth").unlink(),
    "1/model.onnx is stale": lambda: add_export(with_triton().parent.parent, proposals=8),
    "1/model.onnx is stale or damaged": lambda: (with_triton() / "1/model.onnx").write_text(""),
    "triton/ holds no model": lambda: shutil.rmtree(with_triton() / "1"),
    "config.pbtxt is missing": lambda: (with_triton() / "config.pbtxt").unlink(),
    "does not describe": lambda: edit(with_triton() / "config.pbtxt", "160", "320"),
}


@pytest.mark.parametrize("cause", UNCHECKED)
def test_only_force_promotes_an_unchecked_run(cause, cli):
    UNCHECKED[cause]()
    for named in ([], ["0001"]):
        assert cause in cli("promote", *named, expect=5)["error"] and not list(RUNS.glob("[cp]*"))
    assert cli("promote", "--force")["changed"] and current() == "0001"


@pytest.mark.parametrize("cause", BROKEN)
def test_nothing_promotes_a_stale_or_broken_export(cause, cli):
    BROKEN[cause]()
    for options in ([], ["--force"], ["0001", "--force"]):
        assert cause in cli("promote", *options, expect=5)["error"] and not list(RUNS.glob("[cp]*"))


def test_a_triton_config_may_be_laid_out_anew_and_added_to(cli):
    config = with_triton() / "config.pbtxt"
    edit(config, "input { name", "instance_group [{ count: 2 }]  # ours\ninput [\n  {\n    name")
    edit(config, "3] }", "3 ]\n  }\n]")
    assert cli("promote")["changed"]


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
    assert cli("promote", "--unpin")["previous"] == "runs/0001"


def test_rollback_passes_over_damaged_runs_and_those_for_other_frames(cli):
    for width in (160, 320, 160, 160):
        add_run(frame_width=width)
        cli("promote")
    (RUNS / "0003/model.onnx").write_text("")
    assert cli("rollback")["current"] == "runs/0001"


@pytest.mark.parametrize("pin", [["rollback"], *(["promote", name] for name in ("0001", "1", "runs/0001/"))])
def test_a_pin_holds_until_it_is_let_go(pin, cli):
    for _ in range(2):
        add_run()
        assert not cli("promote")["pinned"]
    assert cli(*pin)["pinned"] and current() == "0001"
    for make in (add_run, lambda: add_run(frame_width=320), lambda: add_run("ungated", None), add_run):
        make()
        for options in ([], ["--force"]):
            answer = cli("promote", "--keep", 1, *options)
            assert (answer["changed"], answer["pinned"], current()) == (False, True, "0001")
    assert set(numbered()) - {"0002"} == {"0001", "0006"}  # a chosen run can be rolled back to the one before it
    assert not cli("promote", "--unpin")["pinned"] and current() == "0006"


def test_a_chosen_run_is_promoted_while_another_is_under_way_and_must_exist(cli):
    add_run()
    with Workspace(RUNS).new_run():
        assert cli("promote", "latest")["pinned"] and current() == "0001"
        for name in ("0002", "../elsewhere", ""):
            assert "which has 0001" in cli("promote", name, expect=2)["error"]
    cli("promote", "0001", "--unpin", expect=2)


def test_a_rollback_that_comes_while_the_models_are_judged_wins(cli, monkeypatch):
    for _ in range(2):
        add_run()
        cli("promote")
    add_run()
    monkeypatch.setattr(promotion, "challenge", lambda *_: serving.rollback(RUNS) and Decision(True, ""))
    assert not cli("promote")["changed"] and current() == "0001"


def test_pruning_spares_what_is_needed_locked_or_not_ours(cli):
    add_run(command="train")
    for _ in range(2):
        add_run()
        cli("promote")
    locked, _, source, linked, with_pictures = (add_run() for _ in range(5))
    (RUNS / "0009").mkdir()
    make_own_folder(with_pictures / "pictures")
    add_run(inputs={"model": "runs/latest/model.pth", "model_sha256": sha256(linked / "model.pth")})
    add_run("ungated", inputs={"model": str(source / "model.pth")})
    with FileLock(locked / ".lock"):
        cli("promote", "--keep", 1, expect=5)
    assert numbered() == [f"{number:04d}" for number in (1, 2, 3, 4, 6, 7, 8, 9, 11)]


@pytest.mark.parametrize("damaged", ["0001/run.json", "0003/run.json", "promoted.json"])
def test_a_damaged_record_of_the_past_stops_nothing(damaged, cli):
    for _ in range(3):
        add_run()
        cli("promote")
    (RUNS / damaged).write_text('{"verd')
    add_run()
    answer = cli("promote", "--keep", 1)
    assert current() == "0004" and damaged in answer["stderr"] and (RUNS / damaged).exists()
    assert "0002" not in numbered()


def test_a_full_disk_is_pruned_first_and_never_stops_a_rollback(cli, monkeypatch):
    def write_if_there_is_room(*arguments):
        if len(numbered()) > room:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(*arguments)

    write, room = serving.write_json, 3
    monkeypatch.setattr(serving, "write_json", write_if_there_is_room)
    add_run()
    cli("promote")
    for _ in range(4):
        add_run()
    assert cli("promote", "--keep", 1)["pruned"] == ["runs/0002", "runs/0003", "runs/0004"] and current() == "0005"
    room = 0
    assert cli("rollback")["current"] == "runs/0001"


def test_the_run_that_filled_the_disk_does_not_stop_the_pruning(cli):
    for _ in range(3):
        add_run()
    make_own_folder(RUNS / "0004")
    (RUNS / "0004/checkpoint.pt").touch()
    cli("promote", "--keep", 1, expect=75)
    assert numbered() == ["0003", "0004"]


def test_predictions_in_a_workspace_are_kept_and_private_or_refused(cli, model, frames):
    def predict(out, expect=0):
        return cli("predict", "--model", model, "--images", frames / "0000.png", "--out", out, expect=expect)

    predict("runs/20270105")  # before it is a workspace
    run = add_run()
    cli("promote")
    for out in ("runs/current", run, "runs/shipped", "runs/pinned/x", "runs/latest/sample", "runs/latest/triton/x"):
        assert "workspace" in predict(out, expect=2)["error"]
    predict("runs/current/pictures")
    for _ in range(3):
        add_run()
        cli("promote", "--keep", 1)
    for picture in (RUNS / "20270105/0000.png", run / "pictures/0000.png"):
        assert not picture.stat().st_mode & 0o077

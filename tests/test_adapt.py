import json
import shutil
import stat
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from edge_sfda import adapt
from edge_sfda.adaptation import gated
from edge_sfda.adaptation.recipes import PAPER
from edge_sfda.errors import DivergedError
from edge_sfda.files import sha256
from edge_sfda.models.registry import load_model
from edge_sfda.runs.workspace import Workspace
from helpers import CLASSES, MOBILE, exhaustive, same_weights, stock_network

QUICK = ("--recipe", "mean-teacher", "--epochs", "1", "--device", "cpu")


def weights(path):
    return torch.load(path, weights_only=True)


@pytest.mark.parametrize(("recipe", "graph"), [("paper", True), ("mean-teacher", False)])
def test_a_run_leaves_the_documented_files_and_its_inputs_alone(recipe, graph, cli, model, frames):
    inputs = {path: sha256(path) for path in (model, *frames.iterdir())}
    answer = cli("adapt", "--model", model, "--images", frames, "--recipe", recipe, "--epochs", "1")
    run = Path("runs/latest")
    record = json.loads((run / "run.json").read_text())
    assert record.items() <= answer.items()
    assert (record["format_version"], record["verdict"], record["images_trained"]) == (1, "ungated", 6)
    assert record["inputs"]["model_sha256"] == inputs[model]
    assert ("graph_contrast" in record["epoch_losses"][0]) == graph
    assert json.loads((run / "model.json").read_text())["classes"] == CLASSES
    assert len(list((run / "sample").iterdir())) == 6
    assert stat.S_IMODE(run.stat().st_mode) == 0o700
    assert inputs == {path: sha256(path) for path in (model, *frames.iterdir())}

    old, new = weights(model), weights(run / "model.pth")
    stock_network(MOBILE).load_state_dict(new)
    changed = {key for key in old if not torch.equal(old[key], new[key])}
    assert "roi_heads.box_head.fc6.weight" in changed and "backbone.body.4.block.0.0.weight" in changed
    assert not [key for key in changed if "running_" in key or key.startswith(("backbone.body.0.", "backbone.body.3."))]


def test_a_seed_repeats_a_run_and_runs_are_numbered(model, frames, tmp_path):
    runs = [
        adapt(model, frames, runs=tmp_path, recipe="mean-teacher", epochs=1, device="cpu", seed=seed)
        for seed in (1, 1, 2)
    ]
    assert [run.folder.name for run in runs] == ["0001", "0002", "0003"]
    assert (tmp_path / "latest").readlink() == Path("0003")
    first, again, other = (weights(run.model) for run in runs)
    assert same_weights(first, again) and not same_weights(first, other)


def test_mixed_sizes_and_a_broken_file_do_not_stop_a_run(cli, model, frames):
    shutil.copytree(frames, "cam")
    Image.open("cam/0000.png").resize((301, 533)).convert("L").save("cam/portrait.jpg")
    Path("cam/half.jpg").write_bytes(b"\xff\xd8")
    answer = cli("adapt", "--model", model, "--images", "cam", *QUICK)
    assert (answer["images_trained"], list(answer["skipped_files"])) == (7, ["half.jpg"])


def test_no_frames_is_a_clear_error(cli, model):
    Path("cam").mkdir()
    assert "No frames in cam" in cli("adapt", "--model", model, "--images", "cam", expect=2)["error"]


def biased(model, folder, background):
    loaded = load_model(model)
    loaded.weights["roi_heads.box_predictor.cls_score.bias"][0] += background
    loaded.save(folder / "biased.pth")
    return folder / "biased.pth"


def test_a_model_that_finds_nothing_is_refused_by_the_paper_recipes(cli, model, frames, tmp_path):
    answer = cli("adapt", "--model", biased(model, tmp_path, 1e4), "--images", frames, *QUICK, expect=2)
    assert "finds nothing" in answer["error"]
    assert [path.name for path in Path("runs").iterdir() if path.name != ".lock"] == []


def test_a_locked_workspace_exits_75(cli, model, frames):
    with Workspace(Path("runs")).new_run():
        cli("adapt", "--model", model, "--images", frames, *QUICK, expect=75)
        cli("export", expect=75)


JUNK = {
    "black": lambda rng, frame: np.abs(rng.normal(0, 2, frame.shape)),
    "static": lambda rng, frame: rng.uniform(0, 255, frame.shape),
    "stuck": lambda rng, frame: frame + rng.normal(0, 2, frame.shape),
}


def assert_kept_source(answer, source):
    assert answer["verdict"] == "kept-source", answer["reasons"]
    assert same_weights(weights("runs/latest/model.pth"), weights(source))


@pytest.mark.parametrize("junk", JUNK.values(), ids=JUNK)
def test_useless_frames_keep_the_source(junk, cli, trained, frames):
    Path("cam").mkdir()
    rng, frame = np.random.default_rng(0), np.asarray(Image.open(frames / "0000.png"))
    for number in range(60):
        Image.fromarray(junk(rng, frame).clip(0, 255).astype(np.uint8)).save(f"cam/{number:02d}.png")
    assert_kept_source(cli("adapt", "--model", trained, "--images", "cam"), trained)


def test_a_handful_of_frames_keeps_the_source(cli, model, frames):
    answer = cli("adapt", "--model", model, "--images", frames)
    assert_kept_source(answer, model)
    assert "at least 50 frames" in answer["reasons"][0]


def test_a_model_that_finds_nothing_is_kept(cli, model, demo, tmp_path):
    blind = biased(model, tmp_path, 1e9)
    answer = cli("adapt", "--model", blind, "--images", *sorted((demo / "camera").iterdir())[:48])
    assert_kept_source(answer, blind)
    assert "finds nothing" in answer["reasons"][0]


@pytest.fixture
def no_first_teachers(monkeypatch):
    monkeypatch.setattr(gated, "_judge_first_teachers", lambda *_: 0.0)


def test_training_that_ruins_the_model_is_not_shipped(cli, trained, demo, monkeypatch, no_first_teachers):
    def ruin(start, *_):
        noisy = {key: value + 0.3 * torch.randn_like(value) for key, value in start.weights.items() if value.dim() == 4}
        return start.changed(noisy), gated.History()

    monkeypatch.setattr(gated, "self_train", ruin)
    answer = cli("adapt", "--model", trained, "--images", demo / "test-clear")
    assert answer["findings"]["candidates"][-1]["objections"]
    kernel = "backbone.body.0.0.weight"
    assert torch.equal(weights("runs/latest/model.pth")[kernel], weights(trained)[kernel])


def test_a_run_that_goes_wrong_late_ships_its_halfway_model(cli, trained, demo, monkeypatch, no_first_teachers):
    def collapse_late(start, _sets, _recipe, _context, halfway):
        good = load_model(demo / "runs/latest/model.pth").arranged(torch.device("cpu"), True).tensors()
        halfway.take({key: value for key, value in good.items() if key.startswith("backbone")})
        return start.changed({key: 0 * value for key, value in good.items() if value.dim() == 4}), gated.History()

    monkeypatch.setattr(gated, "self_train", collapse_late)
    answer = cli("adapt", "--model", trained, "--images", demo / "camera", "--reference-days", 0)
    assert answer["verdict"] == "adapted" and "halfway" in answer["findings"]["chosen"]
    assert "Refused the self-trained model" in answer["reasons"][2]


@pytest.mark.parametrize("camera", [exhaustive("overwrites"), "deletes"])
def test_held_out_frames_may_change_during_training(camera, cli, trained, demo, monkeypatch, no_first_teachers):
    shutil.copytree(demo / "camera", "cam")

    def meanwhile(start, sets, *_):
        frames, training = sets[0].frames, sets[0].paths
        for path, clear in zip(
            sorted(set(frames.paths) - set(training)), (demo / "test-clear").iterdir(), strict=False
        ):
            path.unlink() if camera == "deletes" else shutil.copy(clear, path)
        return start, gated.History()

    monkeypatch.setattr(gated, "self_train", meanwhile)
    answer = cli("adapt", "--model", trained, "--images", "cam")
    assert_kept_source(answer, trained)
    assert ("vanished" if camera == "deletes" else "not clearly better") in answer["reasons"][-1]


def test_divergence_keeps_the_source_however_good_its_new_norm_statistics_look(cli, trained, demo, monkeypatch):
    def diverge(*_):
        raise DivergedError("the loss is nan")

    monkeypatch.setattr(gated, "self_train", diverge)
    answer = cli("adapt", "--model", trained, "--images", demo / "camera")
    assert_kept_source(answer, trained)
    assert "norms re-estimated" in answer["findings"]["first_teacher"]
    assert "the loss is nan" in answer["reasons"][-1]


def test_an_ungated_recipe_whose_rate_is_far_too_high_ships_nothing(trained, frames, tmp_path):
    rash = replace(PAPER, graph=None, schedule=replace(PAPER.schedule, rate=100 * PAPER.schedule.rate))
    with pytest.raises(DivergedError):
        adapt(trained, frames, runs=tmp_path, recipe=rash, device="cpu")
    assert not list(tmp_path.glob("0*"))


def test_an_ungated_result_that_has_gone_blind_is_not_shipped(cli, trained, frames, tmp_path, monkeypatch):
    blind = load_model(biased(trained, tmp_path, 1e4))
    monkeypatch.setattr("edge_sfda.adaptation.ungated.self_train", lambda *_: (blind, gated.History()))
    assert "sure of 0 of the" in cli("adapt", "--model", trained, "--images", frames, *QUICK, expect=2)["error"]

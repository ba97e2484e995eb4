"""Stopping when memory runs short, and going on afterwards."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from edge_sfda import adapt
from edge_sfda.adaptation.recipes import DEFAULT, PAPER
from edge_sfda.adaptation.workload import AdaptingWorkload
from edge_sfda.errors import MemoryFellError
from edge_sfda.memory.budget import Budget
from edge_sfda.memory.workload import Layout
from edge_sfda.models.registry import load_model
from helpers import same_weights

QUICK = ("--recipe", "mean-teacher", "--epochs", "1", "--device", "cpu")


def until_done(**settings):
    stops = 0
    while True:
        try:
            return adapt(**settings, resume=True, device="cpu"), stops
        except MemoryFellError:
            stops += 1


@pytest.mark.exhaustive
def test_a_gated_run_ends_the_same_wherever_it_is_stopped(starve, trained, demo, tmp_path):
    shutil.copytree(demo / "camera", tmp_path / "cam", ignore=shutil.ignore_patterns("*[13579].png"))
    recipe = replace(DEFAULT, batches_ahead=2, gating=replace(DEFAULT.gating, teacher_norm_depths=(4,)))
    settings = {"model": trained, "images": tmp_path / "cam", "recipe": recipe, "epochs": 2}
    whole = adapt(**settings, runs=tmp_path / "whole", device="cpu")
    # In the gate's first round, between two views of the labeller, within a group, in the second epoch, at the end.
    due = [("Judging first teachers", 8, 1), ("Training", 2, 2), ("Training", 1, 1), ("Training", 3, 1)]
    due.append(("Judging the self-trained model", 8, 1))

    def progress(stage, done, _total):
        if due and (stage, done) == due[0][:2]:
            starve(due.pop(0)[2])

    broken, stops = until_done(**settings, runs=tmp_path / "broken", progress=progress)
    assert stops == 5 and broken.record.resumed_from_step > 0 and broken.folder.name == "0001"
    assert broken.record.findings == whole.record.findings
    assert broken.record.epoch_losses == whole.record.epoch_losses
    assert same_weights(load_model(broken.model).weights, load_model(whole.model).weights)
    assert not (broken.folder / "checkpoint.pt").exists()


@pytest.mark.exhaustive
def test_a_run_with_its_teacher_on_disk_ends_the_same(starve, model, frames, tmp_path, monkeypatch):
    monkeypatch.setattr(AdaptingWorkload, "layouts", lambda *_: [Layout(10**6, True, "none", park_teacher=True)])
    recipe = replace(PAPER, schedule=replace(PAPER.schedule, batch_size=3), sampling=DEFAULT.sampling, graph=None)
    settings = {"model": model, "images": frames, "recipe": recipe, "epochs": 2}
    whole = adapt(**settings, runs=tmp_path / "whole", device="cpu")
    # Each attempt first counts detections in six passes.
    starve(9, 17, 26)  # in the second step, while labelling for the second epoch, and in the last step
    broken, stops = until_done(**settings, runs=tmp_path / "broken")
    assert (stops, broken.record.resumed_from_step) == (3, 3)
    assert same_weights(load_model(broken.model).weights, load_model(whole.model).weights)


def test_the_command_exits_75_and_resumes_the_frames_that_it_began_with(cli, starve, model, frames):
    shutil.copytree(frames, "cam")
    command = ("adapt", "--model", model, "--images", "cam", *QUICK)
    starve(10)
    assert "--resume" in cli(*command, expect=75)["error"]
    assert not Path("runs/latest").exists()
    cli(*command, "--resume", "--memory-budget", "10MB", expect=4)

    shutil.copy("cam/0000.png", "cam/later.png")
    answer = cli(*command, "--resume")
    assert (answer["run"], answer["resumed_from_step"], answer["images_trained"]) == ("runs/0001", 2, 6)


def new_model():
    model = load_model("src.pth")
    model.weights["rpn.head.cls_logits.bias"] += 0.01
    model.save(Path("src.pth"))
    return ()


def later_format():
    torch.save(torch.load("runs/0001/checkpoint.pt") | {"format": {"version": 2}}, "runs/0001/checkpoint.pt")
    return ()


CHANGES = {
    "the model file": new_model,
    "recipe": lambda: ("--recipe", "default"),
    "model_description": lambda: ("--min-size", "64"),
    "format version 2": later_format,
}


@pytest.mark.parametrize("cause", CHANGES)
def test_adapt_starts_afresh_and_says_why(cause, cli, starve, model, frames):
    load_model(model).save(Path("src.pth"))
    command = ("adapt", "--model", "src.pth", "--images", frames, *QUICK, "--resume")
    starve(1)
    cli(*command, expect=75)
    answer = cli(*command, *CHANGES[cause]())
    assert (answer["run"], answer["resumed_from_step"]) == ("runs/0002", 0) and not Path("runs/0001").exists()
    assert cause in answer["reasons"][-1] and cause in answer["stderr"]


def test_train_does_not_drop_a_checkpoint_of_a_later_format(cli, starve, model, frames):
    command = ("train", "--images", frames, "--labels", frames.with_suffix(".json"), "--model", model, "--resume")
    starve(1)
    cli(*command, expect=75)
    later_format()
    assert "format version 2" in cli(*command, expect=2)["error"] and Path("runs/0001/checkpoint.pt").exists()


def test_a_fresh_run_supersedes_one_whose_checkpoint_is_damaged(cli, starve, model, frames):
    command = ("adapt", "--model", model, "--images", frames, *QUICK)
    starve(1)
    cli(*command, expect=75)
    Path("runs/0001/checkpoint.pt").write_bytes(b"PK")
    answer = cli(*command, "--resume")
    assert answer["run"] == "runs/0002" and "runs/0001/checkpoint.pt is damaged" in answer["stderr"]
    assert not Path("runs/0001").exists()


def test_resuming_starts_afresh_once_the_camera_has_replaced_the_frames(cli, starve, model, frames):
    shutil.copytree(frames, "cam/monday")
    command = ("adapt", "--model", model, "--images", "cam", *QUICK, "--resume")
    starve(1)
    cli(*command, expect=75)
    Path("cam/monday").rename("cam/friday")
    answer = cli(*command)
    assert (answer["run"], answer["resumed_from_step"], answer["images_trained"]) == ("runs/0002", 0, 6)


def test_outgrowing_the_budget_stops_the_run(cli, model, frames, monkeypatch):
    check = Budget.check

    def swollen(self):
        self.peak.bytes = self.asked + 1
        check(self)

    monkeypatch.setattr(Budget, "check", swollen)
    answer = cli("adapt", "--model", model, "--images", frames, *QUICK, "--memory-budget", "20GB", expect=4)
    assert "over the budget" in answer["error"] and Path("runs/0001/checkpoint.pt").exists()

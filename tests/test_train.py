import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from edge_sfda import train
from edge_sfda.engine.loop import History
from edge_sfda.errors import DivergedError
from edge_sfda.models.registry import load_model
from edge_sfda.training.recipes import FINE_TUNING
from edge_sfda.training.supervised import Supervised
from helpers import CLASSES, MOBILE, same_weights, stock_network


def described():
    return json.loads(Path("runs/latest/model.json").read_text())


def test_fine_tuning_keeps_the_class_order_of_a_model_that_covers_the_labels(cli, model, frames):
    labels = frames.with_suffix(".json")
    answer = cli(
        "train", "--images", frames, "--labels", labels, "--model", model, "--classes", "Car,Person", "--epochs", "1"
    )
    assert answer["images_trained"] == 6
    assert described()["classes"] == ["background", "Car", "Person"]


def test_new_classes_get_a_new_head_and_odd_boxes_do_no_harm(cli, model, frames):
    labels = json.loads(frames.with_suffix(".json").read_text())
    labels["categories"] += [{"id": 7, "name": "dog"}, {"id": 0, "name": "everything"}]
    odd = ([10, 10, 30, 30], 0), ([5, 5, 0, 9], 0), ([900, 900, 9, 9], 0), ([60, 20, 50, 50], 1)
    labels["annotations"] += [{"image_id": 0, "category_id": 7, "bbox": box, "iscrowd": crowd} for box, crowd in odd]
    Path("labels.json").write_text(json.dumps(labels))
    cli("train", "--images", frames, "--labels", "labels.json", "--model", model, "--epochs", "1")
    assert described()["classes"] == [*CLASSES, "dog"]
    stock_network(MOBILE, classes=4).load_state_dict(torch.load("runs/latest/model.pth", weights_only=True))


@pytest.fixture
def labelled(frames):
    return ("train", "--images", frames, "--labels", frames.with_suffix(".json"), "--device", "cpu")


@pytest.mark.parametrize(("family", "matching"), [("model", "single"), ("fcos", "bce")])
def test_sigma_ships_a_plain_detector_and_shows_its_affinities(family, matching, cli, labelled, frames, request):
    start = request.getfixturevalue(family)
    shutil.copytree(frames, "cam")
    Path("cam/broken.png").touch()
    settings = ("--matching", matching, "--node-weight", 0.5, "--matching-weight", 0, "--epochs", 1)
    answer = cli(*labelled, "--model", start, "--method", "sigma", "--target-images", "cam", *settings)
    [losses] = answer["epoch_losses"]
    assert all(losses[name] > 0 for name in ("class", "node_class", "quadratic", "node_domain", "map_domain"))
    assert losses["matching"] == 0 and answer["settings"]["sigma"]["matching"] == matching
    assert answer["skipped_files"].keys() == {"broken.png"} and answer["inputs"]["target_images"] == "cam"
    assert load_model(answer["model"]).weights.keys() == load_model(start).weights.keys()
    page = Path(answer["report"]).read_text()
    assert all(words in page for words in ("The learnt affinity", "Its ground truth", "before and after"))


@pytest.mark.parametrize("method", ["supervised", "sigma"])
def test_a_stopped_run_ends_with_the_weights_of_an_unbroken_one(method, cli, starve, labelled, fcos, frames):
    start = ("--model", fcos, "--method", method, "--target-images", frames)
    if method == "supervised":  # with live norms, whose statistics are saved too
        start = ("--arch", "fcos_mobilenet_v3_small_fpn", "--min-size", 96, "--max-size", 160)
    command = (*labelled, *start, "--epochs", 2, "--batch-size", 2)
    whole = cli(*command, "--runs", "whole")
    starve(2, 5, 7)  # within an epoch, at the start of the next, and within that
    for _ in range(3):
        cli(*command, "--resume", expect=75)
    assert "schedule" in cli(*command, "--resume", "--batch-size", 3, expect=2)["error"]
    broken = cli(*command, "--resume")
    assert (broken["run"], broken["resumed_from_step"]) == ("runs/0001", 4)
    assert same_weights(load_model(broken["model"]).weights, load_model(whole["model"]).weights)


def test_a_run_does_not_resume_on_other_labels(cli, starve, model, frames):
    shutil.copytree(frames, "cam")
    Path("labels").mkdir()
    Path("labels/classes.txt").write_text("person\ncar\n")
    Path("labels/0000.txt").write_text("1 0.5 0.5 0.2 0.2")
    command = ("train", "--images", "cam", "--labels", "labels", "--model", model, "--resume")
    starve(1)
    cli(*command, expect=75)
    Path("labels/0000.txt").write_text("1 0.5 0.5 0.3 0.2")
    assert "labelled_frames" in cli(*command, expect=2)["error"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--method", "sigma"), "needs --target-images"),
        (("--target-images", "."), "need --method sigma"),
        (("--node-weight", 1), "need --method sigma"),
        (("--method", "irg"), "Unknown method"),
        (("--method", "sigma", "--target-images", "absent"), "absent"),
        (("--method", "sigma", "--target-images", ".", "--matching", "many"), "Unknown matching"),
        (("--method", "sigma", "--target-images", ".", "--node-weight", "nan"), "node weight"),
        (("--model", "a.pth", "--backbone", "imagenet"), "either --model or --backbone"),
        (("--model", "torchvision:fcos_resnet18_fpn"), "publishes no weights"),
    ],
)
def test_bad_usage_is_named(arguments, cause, cli, labelled):
    assert cause in cli(*labelled, *arguments, expect=2)["error"]


def test_a_frame_that_goes_bad_costs_no_saved_progress(cli, starve, model, frames):
    shutil.copytree(frames, "cam")
    command = ("train", "--images", "cam", "--labels", frames.with_suffix(".json"), "--model", model, "--epochs", 1)
    starve(2)
    cli(*command, expect=75)
    Path("cam/0003.png").write_bytes(b"")
    assert "0003.png" in cli(*command, "--resume", expect=2)["error"]
    shutil.copy(frames / "0003.png", "cam")
    assert cli(*command, "--resume")["resumed_from_step"] == 1


def test_a_rate_a_hundred_times_too_high_saves_no_model(trained, frames, tmp_path):
    rash = replace(FINE_TUNING, schedule=replace(FINE_TUNING.schedule, rate=100 * FINE_TUNING.schedule.rate))
    with pytest.raises(DivergedError):
        train(frames, frames.with_suffix(".json"), model=trained, recipe=rash, epochs=4, runs=tmp_path, device="cpu")
    assert not list(tmp_path.glob("0*"))


def test_training_that_blinds_a_useful_model_saves_none_even_if_its_loss_is_calm(cli, labelled, trained, monkeypatch):
    def blind(self):
        self.detector.classifier.bias.data[0] += 1e3
        return History()

    monkeypatch.setattr(Supervised, "train", blind)
    assert "to 0 on 6 of its own training frames" in cli(*labelled, "--model", trained, expect=2)["error"]

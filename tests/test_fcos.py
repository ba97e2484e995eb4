"""FCOS against stock torchvision, and through every command."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from custom_models import small_fcos
from edge_sfda.models.interface import ExportOptions, Sampling
from edge_sfda.models.registry import load_model
from edge_sfda.structures import Detections, Target
from helpers import CPU, assert_finds, random_boxes, scene

NO_BOXES = torch.zeros(0, 4)


@pytest.fixture(scope="module")
def pair(fcos):
    """Ours and torchvision's."""
    model, stock = load_model(fcos), small_fcos()
    stock.load_state_dict(model.weights)
    return model.detector(CPU).trainable_copy([]), stock.eval()


def stock_losses(stock, image, boxes, labels):
    stock.training = True  # and the norms stay frozen
    try:
        return stock([image], [{"boxes": boxes, "labels": labels}])
    finally:
        stock.training = False


@given(seed=st.integers(0, 1000), count=st.integers(0, 6))
@torch.no_grad()
def test_the_losses_are_torchvisions(pair, seed, count):
    boxes, labels = random_boxes(count, (160, 96), seed), torch.arange(count) % 3
    ours, _ = pair[0].losses([scene() / 255], [Target(boxes, labels, NO_BOXES)], Sampling(), [NO_BOXES])
    expected = stock_losses(pair[1], scene() / 255, boxes, labels)
    torch.testing.assert_close(list(ours.values()), list(expected.values()), rtol=2e-3, atol=1e-4)


def test_the_gradients_are_torchvisions_and_add_up_over_a_batch(pair):
    detector, stock = pair
    images, labels = [scene(seed) / 255 for seed in (0, 1)], torch.tensor([1, 2, 1])
    targets = [Target(random_boxes(3, (160, 96), seed), labels, NO_BOXES) for seed in (0, 1)]
    ours = sum(detector.losses(images, targets, Sampling(), [NO_BOXES] * 2)[0].values())
    theirs = sum(
        sum(stock_losses(stock, image, own.boxes, labels).values()) for image, own in zip(images, targets, strict=True)
    )
    [gradient] = torch.autograd.grad(ours, detector.stages.backbone.body["0"][0].weight)
    [expected] = torch.autograd.grad(theirs / 2, stock.backbone.body["0"][0].weight)
    assert (gradient - expected).norm() < 1e-2 * expected.norm()


def test_ignored_areas_are_not_trained_as_background(pair):
    def class_loss(ignored):
        target = Target(NO_BOXES, torch.zeros(0, dtype=torch.int64), ignored)
        return pair[0].losses([scene() / 255], [target], Sampling(), [NO_BOXES])[0]["class"]

    assert class_loss(pair[0].observe([scene() / 255])[0][0].above(0.5).boxes) < 0.5 * class_loss(NO_BOXES)


def test_the_graphs_nodes_are_the_top_scoring_locations_and_the_student_finds_them_again(pair):
    detector, stock = pair
    [(_, nodes)] = detector.observe([scene() / 255], 20)
    with torch.no_grad():
        outputs = stock.head(list(stock.backbone(stock.transform([scene() / 255])[0].tensors).values()))
    best = (outputs["cls_logits"].sigmoid() * outputs["bbox_ctrness"].sigmoid())[0].amax(1).topk(20).indices
    torch.testing.assert_close(nodes.logits[:, 1:], outputs["cls_logits"][0, best, 1:], atol=1e-2, rtol=0)
    nothing = Target(NO_BOXES, best[:0], NO_BOXES)
    _, again = detector.losses([scene() / 255], [nothing], Sampling(), [nodes.regions + 1])
    torch.testing.assert_close(again.features, nodes.features)
    assert torch.autograd.grad(again.logits.sum(), detector.stages.backbone.body["0"][0].weight)[0].any()


def test_confidence_keeps_one_half_and_takes_the_faintest_score_to_the_shared_floor(pair):
    torch.testing.assert_close(pair[0].confidence(torch.tensor([0.2, 0.5, 1.0])), torch.tensor([0.05, 0.5, 1.0]))


def test_boxes_without_an_area_are_exported_once(fcos):
    model, key = load_model(fcos), "head.regression_head.bbox_reg.bias"
    model = model.changed({key: model.weights[key] - torch.tensor([9.0, 0, 9, 0])})
    graph = model.detector(CPU).static_graph((96, 160), ExportOptions())
    _, scores, _, _ = graph(scene().permute(1, 2, 0)[None])
    torch.testing.assert_close(scores[0, :5], model.stock(CPU)(scene()).scores[:5], atol=1e-3, rtol=0)
    assert len(scores.unique()) > 90


def test_a_model_whose_first_output_is_an_object_keeps_that_class(fcos, tmp_path):
    weights, head = load_model(fcos).weights, "head.classification_head.cls_logits"
    torch.save(
        {key: value[1:] if key.startswith(head) else value for key, value in weights.items()}, tmp_path / "m.pth"
    )
    (tmp_path / "m.json").write_text(
        json.dumps(json.loads(fcos.with_suffix(".json").read_text()) | {"classes": ["person", "car"]})
    )
    load_model(tmp_path / "m.pth").save(tmp_path / "saved.pth")
    model, stock = load_model(tmp_path / "saved.pth"), small_fcos().eval()
    stock.load_state_dict(weights)
    assert model.spec.classes == ("background", "person", "car") and len(model.weights[f"{head}.bias"]) == 2

    detector = model.detector(CPU)
    exported = detector.static_graph((96, 160), ExportOptions())(scene().permute(1, 2, 0)[None])
    for found in (
        detector.observe([scene() / 255])[0][0],
        model.stock(CPU)(scene()),
        Detections(*(each[0] for each in exported[:3])),
    ):
        assert_finds(found, stock)
    target = Target(random_boxes(2, (160, 96), 0), torch.tensor([1, 2]), NO_BOXES)
    own, usual = (
        each.detector(CPU).losses([scene() / 255], [target], Sampling(), [NO_BOXES])[0]
        for each in (model, load_model(fcos))
    )
    torch.testing.assert_close(own, usual)


@pytest.mark.exhaustive
def test_every_command_works_on_it(cli, fcos, frames, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", pytest.importorskip("tensorrt_rtx"))
    labelled = ("--images", frames, "--labels", frames.with_suffix(".json"))
    cli("train", *labelled, "--model", fcos, "--epochs", 1, "--runs", "factory")
    shutil.copytree(frames, "cam", ignore=shutil.ignore_patterns("000[2-9].png"))
    answer = cli("adapt", "--model", "factory/latest/model.pth", "--images", "cam", "--recipe", "paper", "--epochs", 1)
    assert {"centreness", "graph_contrast"} <= answer["epoch_losses"][0].keys()
    small_fcos().load_state_dict(torch.load(answer["model"], weights_only=True))

    files = cli("export", "--trt", "--device", "cpu")["files"]
    assert [file["parity"]["status"] for file in files] == ["passed", "not-run"] and Path(
        files[1]["path"]
    ).stat().st_size
    checkpoint, exported = (cli("eval", *labelled, "--model", f"runs/latest/model.{kind}") for kind in ("pth", "onnx"))
    assert exported["mAP50"] == pytest.approx(checkpoint["mAP50"], abs=0.1)
    assert cli("predict", "--model", files[0]["path"], "--images", "cam", "--out", "seen")["detections"] > 0
    assert len(cli("bench", answer["model"], files[0]["path"], "--images", "cam", "--calls", 1)["results"]) == 2

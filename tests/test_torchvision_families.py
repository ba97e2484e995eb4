"""What is particular to RetinaNet, SSD, Mask R-CNN and Faster R-CNN without a pyramid."""

import json
from functools import cache

import onnxruntime
import pytest
import torch
from torch import nn
from torchvision.models import get_model, get_model_weights
from torchvision.models.detection import FasterRCNN, ssdlite
from torchvision.models.detection.anchor_utils import AnchorGenerator

from edge_sfda import ModelOptions
from edge_sfda.data.augment.geometry import resize
from edge_sfda.errors import InputError
from edge_sfda.models.interface import ExportOptions, Sampling
from edge_sfda.models.registry import load_model
from edge_sfda.models.torchvision.architecture import with_current_keys
from edge_sfda.models.torchvision.catalogue import architecture_of, resolve
from edge_sfda.models.torchvision.description import Description
from edge_sfda.models.torchvision.model import untrained_model
from edge_sfda.structures import Target
from edge_sfda_export.onnx.graph import trace
from families.torchvision_models import TORCHVISION_MODELS, library_network
from helpers import CLASSES, CPU, same_weights, scene

SSD, SSDLITE = "ssd300_vgg16", "ssdlite320_mobilenet_v3_large"
BOXES, LABELS = torch.tensor([[10.0, 20, 60, 80], [90, 30, 150, 70], [70, 5, 76, 14]]), torch.tensor([1, 2, 2])
NONE = BOXES[:0]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return cache(lambda name: TORCHVISION_MODELS[name](tmp_path_factory.mktemp(name)))


def shapes_of(make):
    with torch.device("meta"):
        return dict(make().state_dict())


def save_zeros(shapes, path, **description):
    torch.save({key: torch.zeros(()).expand(value.shape) for key, value in shapes.items()}, path)
    path.with_suffix(".json").write_text(json.dumps(description))
    return path


def on_one_map(body, channels):
    body.out_channels = channels
    return FasterRCNN(body, 3, rpn_anchor_generator=AnchorGenerator(((32, 64, 128, 256, 512),), ((0.5, 1.0, 2.0),)))


def resnet_children(depth, dropped):
    return nn.Sequential(*list(get_model(f"resnet{depth}").children())[:-dropped])


@pytest.mark.parametrize("name", ["retinanet", "ssd", "ssdlite"])
def test_the_loss_of_one_image_is_torchvisions(name, paths):
    model, network, image = load_model(paths(name)), library_network(paths(name)), scene() / 255
    network.training = True  # and its norms stay frozen
    with torch.no_grad():
        expected = network([image], [{"boxes": BOXES, "labels": LABELS - model.spec.first_label}])
        losses = model.detector(CPU).loss([image], [Target(BOXES, LABELS, NONE)])
    expected = {"class": expected["classification"], "box": expected["bbox_regression"]}
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=0)


def test_an_exported_ssd_keeps_its_anchors_where_the_steps_do_not_divide_its_side(paths):
    model = load_model(paths("ssd")).with_spec(settings={"detections_per_img": 5})
    session = onnxruntime.InferenceSession(trace(model, (96, 160), ExportOptions()).proto.SerializeToString())
    boxes, *_ = session.run(None, {"image": scene().permute(1, 2, 0)[None].numpy()})
    torch.testing.assert_close(torch.from_numpy(boxes[0]), model.stock(CPU)(scene()).boxes, rtol=0, atol=0.05)


@pytest.mark.parametrize("name", ["retinanet", "ssdlite"])
def test_a_box_without_an_area_is_no_object(name, paths):
    detector, flat = load_model(paths(name)).detector(CPU), torch.tensor([[160.0, 10, 160, 50]])
    both = (Target(torch.cat([BOXES[:2], flat]), LABELS, NONE), Target(BOXES[:2], LABELS[:2], NONE))
    torch.testing.assert_close(*(detector.loss([scene() / 255], [target]) for target in both))


@pytest.mark.parametrize("name", ["retinanet", "ssdlite"])
def test_an_ignored_object_teaches_its_anchors_nothing(name, paths):
    detector = load_model(paths(name)).detector(CPU)
    scene_ = detector._scene([resize(scene() / 255, detector.input_size((96, 160)))])
    logits = scene_.logits.requires_grad_()
    row = detector.stages.scores(scene_)[0].amax(1).argmax()

    def push(kept, ignored):
        losses = detector._losses(scene_, [Target(BOXES[kept], LABELS[kept], ignored)])
        return torch.autograd.grad(losses["class"], logits)[0][0, row].abs().sum()

    for kept in (slice(0, 0), slice(2, 3)):  # the worst false alarm is mined in an empty image too
        assert push(kept, NONE) > 0 == push(kept, scene_.anchors[row][None])


@pytest.mark.parametrize("name", ["retinanet", "ssdlite"])
def test_a_cell_has_the_logits_of_its_likeliest_anchor_at_any_size(name, paths):
    detector, image = load_model(paths(name)).detector(CPU), resize(scene() / 255, (131, 203))
    [(found, seen)] = detector.observe([image])
    raw = detector._scene([image]).logits[0]
    odds = raw if name == "retinanet" else raw[:, 1:] - raw[:, :1]
    torch.testing.assert_close(seen.logits[:, 1:].amax(0), odds.amax(0), rtol=0, atol=1e-3)
    _, again = detector.losses([image], [Target(BOXES, LABELS, NONE)], Sampling(), [seen.regions])
    torch.testing.assert_close(again.features, seen.features)
    assert seen.features.shape[1] == detector.feature_width
    torch.testing.assert_close(found.boxes.amax(0)[2:], torch.tensor([203.0, 131]))


def test_a_retinanet_without_a_background_keeps_its_own_ids(paths, tmp_path):
    model = load_model(paths("retinanet"))
    for classes in (model.spec.classes, ("background", "N/A", "a", "a")):
        model.with_classes(classes).save(tmp_path / "model.pth")
        again = load_model(tmp_path / "model.pth").spec
        assert again == model.with_spec(classes=classes).spec and again.first_label == 1
    described = json.loads((tmp_path / "model.json").read_text())
    assert described["classes"] == ["N/A", "a", "a"]
    (tmp_path / "model.json").write_text(json.dumps(described | {"classes": None}))
    assert load_model(tmp_path / "model.pth").spec.classes[1:] == ("0", "1", "2")


def test_masks_pass_through_and_follow_their_classes(paths, tmp_path, caplog):
    state, model = torch.load(paths("maskrcnn"), weights_only=True), load_model(paths("maskrcnn"))
    arranged = model.arranged(CPU)
    assert not any("mask" in key for key in arranged.tensors())
    arranged.changed(arranged.detector(CPU).weights()).save(tmp_path / "same.pth")
    assert same_weights(library_network(tmp_path / "same.pth").state_dict(), state)

    model.with_classes(("background", "car", "bus", "person")).save(tmp_path / "more.pth")
    rows = library_network(tmp_path / "more.pth").roi_heads.mask_predictor.mask_fcn_logits.weight
    assert torch.equal(rows[[0, 3, 1]], state["roi_heads.mask_predictor.mask_fcn_logits.weight"])
    assert "masks of bus" in caplog.text


def stock(arch):
    return lambda: get_model(arch, weights_backbone=None, num_classes=3)


CONSTRUCTORS = [f"{kind}_resnet50_fpn{version}" for kind in ("retinanet", "maskrcnn") for version in ("", "_v2")]
BARE = {arch: stock(arch) for arch in (*CONSTRUCTORS, SSD, SSDLITE)} | {
    "fasterrcnn_mobilenet_v2": lambda: on_one_map(get_model("mobilenet_v2").features, 1280),
    "fasterrcnn_mobilenet_v3_large": lambda: on_one_map(get_model("mobilenet_v3_large").features, 960),
    "fasterrcnn_resnet18": lambda: on_one_map(resnet_children(18, 2), 512),
    "fasterrcnn_resnet50": lambda: on_one_map(resnet_children(50, 3), 1024),
}


@pytest.mark.parametrize("arch", BARE)
def test_a_bare_state_dict_is_recognised_and_built_as_its_owner_did(arch):
    with torch.device("meta"):
        network = BARE[arch]()
    weights = with_current_keys(network.state_dict())
    architecture = architecture_of(weights, None, "m")
    spec = resolve(architecture, Description(), ModelOptions(), weights, "m")
    assert (spec.arch, len(spec.classes), spec.settings) == (arch, 3, {})
    assert (spec.min_size, spec.max_size) == (*network.transform.min_size, network.transform.max_size)
    assert {each.eps for each in network.modules() if isinstance(each, nn.BatchNorm2d)} <= {spec.norm_eps}
    weights = {key: value for key, value in weights.items() if "mask" not in key}
    architecture.check(spec, weights)
    own = architecture._load(spec, weights, torch.device("meta"))
    anchors = [vars(getattr(each, "rpn", each).anchor_generator) for each in (own, network)]
    assert all(anchors[0].get(key) == anchors[1].get(key) for key in ("sizes", "aspect_ratios", "scales", "steps"))
    if "retinanet" in arch:
        assert own.head.regression_head._loss_type == network.head.regression_head._loss_type


def test_an_ssdlite_with_its_whole_tail_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(ssdlite, "mobilenet_v3_large", lambda **_: get_model("mobilenet_v3_large"))
    model = load_model(save_zeros(shapes_of(stock(SSDLITE)), tmp_path / "m.pth"))
    model.save(tmp_path / "again.pth")
    assert model.spec.described()["reduced_tail"] is False and load_model(tmp_path / "again.pth").spec == model.spec


def test_published_retinanet_weights_have_older_keys(tmp_path, monkeypatch):
    arch = "retinanet_resnet50_fpn"
    shapes = shapes_of(lambda: get_model(arch, weights_backbone=None))
    for layer in range(4):
        shapes = {key.replace(f"head.conv.{layer}.0.", f"head.conv.{2 * layer}."): each for key, each in shapes.items()}
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    save_zeros(shapes, tmp_path / "hub/checkpoints" / get_model_weights(arch).COCO_V1.url.split("/")[-1])
    spec = load_model(f"torchvision:{arch}").spec
    assert (spec.classes[1], spec.first_label, spec.norm_eps, spec.build) == ("person", 0, 0.0, None)


def test_min_size_alone_sets_the_square_of_an_ssd(paths):
    assert load_model(paths("ssdlite"), ModelOptions(min_size=224)).detector(CPU).input_size((90, 500)) == (224, 224)


def test_a_new_ssdlite_learns_its_norms_even_from_one_image():
    model = untrained_model(SSDLITE, tuple(CLASSES), ModelOptions(min_size=96))
    detector = model.detector(CPU, live_norms=True).trainable_copy(()).train()
    for count in (1, 2):
        assert detector.loss([scene() / 255] * count, [Target(BOXES, LABELS, NONE)] * count)["class"].isfinite()
    assert detector.weights()["backbone.extra.3.2.1.num_batches_tracked"] == 1
    get_model(SSDLITE, weights_backbone=None, num_classes=3).load_state_dict(detector.weights())


def test_a_backbone_without_a_pyramid_starts_from_a_classifier(tmp_path):
    classifier = get_model("resnet18")
    torch.save(classifier.state_dict(), tmp_path / "c.pth")
    model = untrained_model("fasterrcnn_resnet18", tuple(CLASSES), backbone=tmp_path / "c.pth")
    assert torch.equal(model.weights["backbone.7.1.conv2.weight"], classifier.layer4[1].conv2.weight)
    assert len(model.detector(CPU).parameters_of(["stem"])) == 5


@pytest.mark.parametrize(
    ("arch", "description", "cause"),
    [
        ("keypointrcnn_resnet50_fpn", {}, "Keypoint R-CNN.*roi_heads.keypoint_"),
        (SSD, {"min_size": 200}, "at least 268"),
        (SSDLITE, {"min_size": 200, "max_size": 300}, "is a square"),
        (SSDLITE, {"aspect_ratios": [2]}, "aspect_ratios cannot be set"),
        (SSDLITE, {"min_ratio": 0.1}, "not supported"),
        (SSDLITE, {"reduced_tail": False}, "has shape"),
        (SSDLITE, {"box_score_thresh": 0.3}, "no box_score_thresh"),
    ],
)
def test_what_would_not_run_as_described_is_refused(arch, description, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        load_model(save_zeros(shapes_of(stock(arch)), tmp_path / "m.pth", **description))


@pytest.mark.parametrize(
    ("arch", "backbone", "cause"),
    [
        ("maskrcnn_resnet50_fpn", None, "--arch fasterrcnn_resnet50_fpn"),
        ("keypointrcnn_resnet50_fpn", None, "Keypoint R-CNN"),
        (SSDLITE, "imagenet", f"--model torchvision:{SSDLITE}"),
    ],
)
def test_what_cannot_be_trained_says_what_can(arch, backbone, cause):
    with pytest.raises(InputError, match=cause):
        untrained_model(arch, tuple(CLASSES), backbone=backbone)

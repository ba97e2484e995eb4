"""Other backbones, pyramids and anchors, against the networks that their files came from."""

import json

import pytest
import torch
from torchvision.models import get_model, get_model_weights, squeezenet1_1
from torchvision.models.detection import FCOS, FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN

from custom_models import CUSTOM, faster_rcnn, mobilenet, resnet, save_custom
from edge_sfda.errors import InputError, MissingDependencyError
from edge_sfda.models.registry import load_model
from edge_sfda.models.torchvision.architecture import with_current_keys
from edge_sfda.models.torchvision.backbones import BACKBONES
from edge_sfda.models.torchvision.catalogue import ARCHITECTURES
from edge_sfda.models.torchvision.model import untrained_model
from edge_sfda_export import export
from helpers import CLASSES, CPU, MOBILE, assert_finds, same_weights, scene


@pytest.mark.parametrize("name", CUSTOM)
def test_a_custom_model_finds_what_its_network_does_and_is_saved_whole(name, tmp_path):
    path, network = save_custom(tmp_path, name)
    model = load_model(path)
    detector = model.detector(CPU)
    for found in (detector.observe([scene() / 255])[0][0], model.stock(CPU)(scene())):
        assert_finds(found, network)
    model.changed(detector.weights()).save(tmp_path / "again.pth")
    again = load_model(tmp_path / "again.pth")
    assert again.spec == model.spec and same_weights(again.weights, network.state_dict())


def test_a_custom_pyramid_exports(frames, tmp_path):
    path, _ = save_custom(tmp_path, "mobilenet with fine maps")
    [file] = export(path, frames / "0000.png", tmp_path / "out", proposals=1000).files
    assert file.parity.status == "passed"


@pytest.mark.parametrize("backbone", BACKBONES)
def test_each_backbone_is_told_from_the_others(backbone):
    with torch.device("meta"):
        kind, _, version = backbone.partition("_")
        pyramid = mobilenet(version, returned_layers=[1, 2, 3, 5]) if version else resnet(kind.removeprefix("resnet"))
        weights = with_current_keys(FCOS(pyramid, 3).state_dict())
    assert [name for name, each in ARCHITECTURES.items() if each.fits(weights)] == [f"fcos_{backbone}_fpn"]
    assert BACKBONES[backbone].pyramid_in(weights)["returned_layers"] == ((1, 2, 3, 5) if version else (1, 2, 3, 4))


@pytest.mark.parametrize(
    ("make", "description", "cause"),
    [
        (lambda: faster_rcnn(resnet(18), [[9, 20]] * 5, [1.0]), {}, "5 feature maps with 2 anchors.*anchor_sizes"),
        (lambda: FasterRCNN(resnet(18), 3), {"anchor_sizes": [[32, 64, 128]]}, "one list for each map"),
        (lambda: FasterRCNN(resnet(18), 3), {"anchor_sizes": [0, 1, 2, 3, 4]}, "anchor_sizes"),
        (lambda: FasterRCNN(resnet(18), 3), {"featmap_names": ["1"]}, "featmap_names"),
        (lambda: FasterRCNN(resnet(18), 3), {"returned_layers": [4, 1]}, "returned_layers must rise"),
        (
            lambda: faster_rcnn(resnet(18, returned_layers=[1, 4]), [[9]] * 3, [1.0]),
            {"anchor_sizes": [9] * 3, "aspect_ratios": [1]},
            "skip a stride",
        ),
        (lambda: FasterRCNN(resnet(18), 3), {"extra_blocks": "none"}, "without a pyramid"),
        (lambda: FasterRCNN(resnet(18), 3), {"arch": "maskrcnn_resnet18_fpn"}, "no mask branch"),
        (lambda: FCOS(BackboneWithFPN(squeezenet1_1().features, {"12": "0"}, [512], 32), 3), {}, "backbone.*not supp"),
    ],
)
def test_what_cannot_be_told_or_run_is_refused(make, description, cause, tmp_path):
    with torch.device("meta"):
        shapes = make().state_dict()
    torch.save({key: torch.zeros(()).expand(value.shape) for key, value in shapes.items()}, tmp_path / "own.pth")
    (tmp_path / "own.json").write_text(json.dumps(description))
    with pytest.raises(InputError, match=f"own.*{cause}"):
        load_model(tmp_path / "own.pth")


def test_anchors_that_are_assumed_are_said(tmp_path, caplog):
    load_model(save_custom(tmp_path, "resnet18")[0])
    assert "anchor_sizes ((32,), (64,)" in caplog.text


def test_a_stock_model_takes_other_anchors(model, tmp_path):
    sizes = ((10, 20, 30, 40, 50),) * 3
    (tmp_path / "own.pth").symlink_to(model)
    description = json.loads(model.with_suffix(".json").read_text())
    (tmp_path / "own.json").write_text(json.dumps(description | {"anchor_sizes": sizes}))
    network = get_model(MOBILE, weights_backbone=None, num_classes=3, min_size=96, max_size=160).eval()
    network.load_state_dict(torch.load(model, weights_only=True))
    network.rpn.anchor_generator = AnchorGenerator(sizes, (0.5, 1.0, 2.0))
    assert_finds(load_model(tmp_path / "own.pth").detector(CPU).observe([scene() / 255])[0][0], network)


def test_a_backbone_starts_from_torchvision_a_classifiers_file_or_a_detectors(fcos, tmp_path, monkeypatch):
    def body(source):
        weights = untrained_model("fcos_mobilenet_v3_small_fpn", tuple(CLASSES), backbone=source).weights
        return {key.removeprefix("backbone.body."): value for key, value in weights.items() if ".body." in key}

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    with pytest.raises(MissingDependencyError, match="checkpoints"):
        body("imagenet")
    classifier = get_model("mobilenet_v3_small")
    cached = tmp_path / "hub/checkpoints" / get_model_weights("mobilenet_v3_small").IMAGENET1K_V1.url.split("/")[-1]
    torch.save(classifier.state_dict(), cached)
    assert all(same_weights(body(source), classifier.features.state_dict()) for source in ("imagenet", cached))
    assert torch.equal(body(fcos)["12.0.weight"], load_model(fcos).weights["backbone.body.12.0.weight"])
    with pytest.raises(InputError, match=r"custom\.pth.*resnet18"):
        untrained_model("fcos_resnet18_fpn", tuple(CLASSES), backbone=fcos)

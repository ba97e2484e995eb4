"""A description's names and keys are honoured or refused, and never change a result in silence."""

import json

import pytest
import torch
from torchvision.models import get_model, get_model_weights, list_models
from torchvision.models.detection import FCOS

from custom_models import small_fcos
from edge_sfda import ModelOptions
from edge_sfda.errors import InputError
from edge_sfda.models.class_names import complete_classes
from edge_sfda.models.interface import ExportOptions
from edge_sfda.models.registry import load_model
from edge_sfda.models.torchvision.catalogue import ARCHITECTURES, resolve
from edge_sfda.models.torchvision.description import Description, read_description
from edge_sfda.structures import Detections
from helpers import CLASSES, CPU, MOBILE, SIZES, assert_finds, scene, stock_network

NORMALISATION = {"image_mean": [0.5, 0.4, 0.45], "image_std": [0.25, 0.2, 0.25]}
FOR_FASTER_RCNN = {
    "box_score_thresh": 0.0,
    "box_nms_thresh": 0.3,
    "box_detections_per_img": 20,
    "rpn_pre_nms_top_n_test": 40,
    "rpn_post_nms_top_n_test": 25,
    "rpn_nms_thresh": 0.5,
}
FOR_FCOS = {"score_thresh": 0.0, "nms_thresh": 0.3, "detections_per_img": 120, "topk_candidates": 60}


@pytest.fixture
def described(tmp_path):
    """The model of a file, with more keys in its description."""

    def load(path, keys, **options):
        (tmp_path / "own.pth").unlink(missing_ok=True)
        (tmp_path / "own.pth").symlink_to(path)
        (tmp_path / "own.json").write_text(json.dumps(json.loads(path.with_suffix(".json").read_text()) | keys))
        return load_model(tmp_path / "own.pth", ModelOptions(**options))

    return load


@pytest.fixture
def read(tmp_path):
    def read_keys(keys):
        (tmp_path / "own.json").write_text(json.dumps(keys))
        return read_description(tmp_path / "own.pth")

    return read_keys


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("person,car,bus", "one name too many, which makes 'person' the background"),
        ("person,car,background", "background must come first"),
        ("person,__background__,car", "background must come first"),
        ("background,person,BG", "background must come first"),
        ("person,background", "background must come first"),
        ("background,person", "too few"),
        ("person", "too few"),
        ("background,person,car,bus", "too many"),
        ("car,Car", "'Car' is there twice"),
    ],
)
def test_names_that_would_shift_labels_are_refused(names, cause):
    with pytest.raises(InputError, match=f"own.pth.*{cause}"):
        complete_classes(names.split(","), 3, "own.pth")


def test_sound_names_are_taken_in_silence_and_doubtful_ones_aloud(caplog):
    coco = get_model_weights(MOBILE).COCO_V1.meta["categories"]
    assert complete_classes(coco, 91, "m") == tuple(coco)
    assert complete_classes(coco[1:], 91, "m", before=coco) == ("background", *coco[1:])
    assert not caplog.text
    assert complete_classes(["void", "car", "person"], 3, "m", before=CLASSES) == ("void", "car", "person")
    assert "'void', the first name" in caplog.text and "makes car class 1. It was class 2" in caplog.text


def test_a_runs_names_always_open_but_a_users_are_checked(model, described, caplog):
    names = ["scenery", "car", "car"]
    assert described(model, {"classes": names, "norm_eps": 1e-5}).spec.classes == tuple(names)
    assert "makes 'scenery' the background" in caplog.text
    with pytest.raises(InputError, match="one name too many"):
        described(model, {"classes": names})
    with pytest.raises(InputError, match="one name too many"):
        described(model, {"norm_eps": 1e-5}, classes=["person", "car", "bus"])


def test_an_extra_name_does_not_take_the_background_from_an_fcos(fcos, described, caplog):
    with pytest.raises(InputError, match="one name too many"):
        described(fcos, {}, classes=["person", "car", "bus"])
    assert described(fcos, {"classes": None}, classes=["person", "car", "bus"]).spec.first_output == 1
    assert "output 0 is person" in caplog.text


def fcos_network(**settings):
    usual = small_fcos()
    return FCOS(usual.backbone, 3, **SIZES, **settings)


@pytest.mark.parametrize(
    ("fixture", "make", "settings"),
    [("model", lambda **own: stock_network(MOBILE, **own), FOR_FASTER_RCNN), ("fcos", fcos_network, FOR_FCOS)],
)
def test_settings_give_torchvisions_detections_and_are_saved(fixture, make, settings, described, request, tmp_path):
    settings = NORMALISATION | settings
    described(request.getfixturevalue(fixture), settings | {"num_classes": 3}).save(tmp_path / "saved.pth")
    assert settings.items() <= json.loads((tmp_path / "saved.json").read_text()).items()
    loaded, network = load_model(tmp_path / "saved.pth"), make(**settings).eval()
    network.load_state_dict(loaded.weights)
    detector = loaded.detector(CPU)
    with torch.no_grad():
        *rows, count = detector.static_graph((96, 160), ExportOptions())(scene().permute(1, 2, 0)[None])
    for found in (
        loaded.stock(CPU)(scene()),
        detector.detect_from_fewer(scene() / 255, [detector.stock_regions])[0],
        Detections(*(each[0, :count] for each in rows)),
    ):
        assert_finds(found, network)


@pytest.mark.parametrize(("fixture", "prefix"), [("model", "box_"), ("fcos", "")])
def test_adaptation_sees_faint_detections_whatever_is_served(fixture, prefix, described, request):
    path = request.getfixturevalue(fixture)
    strict = described(path, {f"{prefix}score_thresh": 0.9, f"{prefix}detections_per_img": 2})
    scores = [
        detector.confidence(detector.observe([scene() / 255])[0][0].scores)
        for detector in (strict.detector(CPU), load_model(path).detector(CPU))
    ]
    assert torch.equal(*scores) and len(scores[0]) > 2 >= len(strict.stock(CPU)(scene()))


@pytest.mark.parametrize("arch", [name for name in list_models() if name in ARCHITECTURES])
def test_the_usual_settings_are_the_constructors(arch):
    with torch.device("meta"):
        network = stock_network(arch) if "ssd" not in arch else get_model(arch, weights_backbone=None)
    own = {key: getattr(network.transform, key) for key in NORMALISATION}
    if not hasattr(network, "rpn"):
        own |= {key: getattr(network, key) for key in FOR_FCOS}
    else:
        own |= {f"box_{key}": getattr(network.roi_heads, key) for key in list(FOR_FCOS)[:3]}
        own |= {f"rpn_{key}_test": getattr(network.eval().rpn, key)() for key in ("pre_nms_top_n", "post_nms_top_n")}
        own["rpn_nms_thresh"] = network.rpn.nms_thresh
    spec = resolve(ARCHITECTURES[arch], Description(**own), ModelOptions(), network.state_dict(), "m")
    assert set(spec.described()) == {"arch", "classes", "min_size", "max_size", "norm_eps", "pixel_range"}


@pytest.mark.parametrize(
    ("keys", "cause"), [({"num_classes": 91}, "num_classes is 91"), ({"nms_thresh": 0.3}, "no nms_thresh.*box_nms")]
)
def test_keys_that_do_not_fit_the_model_are_refused(keys, cause, model, described):
    with pytest.raises(InputError, match=f"own.pth.*{cause}"):
        described(model, keys)


def test_a_graph_that_would_be_huge_is_refused(model, described):
    with pytest.raises(InputError, match="box_detections_per_img to 5000"):
        described(model, {"box_detections_per_img": 5000}).detector(CPU).static_graph((96, 160), ExportOptions())


MISLEADING = [
    ({"image_mean": [123.7, 116.3, 103.5]}, "divide .* by 255"),
    ({"image_std": [0.2, 0, 0.2]}, "image_std"),
    ({"box_nms_thresh": 1}, "box_nms_thresh"),
    ({"fixed_size": [320, 320]}, "fixed_size .*not supported"),
    ({"size_divisible": 64}, "not supported"),
    ({"bbox_reg_weights": [1, 1, 1, 1]}, "not supported"),
    ({"channel_order": "BGR"}, "not supported"),
    ({"mean": [0.5] * 3}, "as image_mean"),
    ({"imageStd": [0.5] * 3}, "as image_std"),
    ({"box_score_tresh": 0.5}, "as box_score_thresh"),
    ({"confidence_threshold": "0.5"}, "as box_score_thresh"),
    ({"iou_thres": 0.4}, "as box_nms_thresh"),
    ({"max_det": 300}, "as box_detections_per_img"),
    ({"imgsz": 640}, "as min_size"),
    ({"input_size": "640x480"}, "as min_size"),
    ({"clases": ["a"]}, "as classes"),
    ({"id2label": {"1": "a"}}, "as classes"),
    ({"model_kwargs": {"box_score_thresh": 0.5}}, "model_kwargs.box_score_thresh.*top level"),
    ({"preprocessing": {"normalize": {"mean": 0.5}}}, "as image_mean"),
    ({"training": {"image_mean": [0.5] * 3}}, "as image_mean"),
]


@pytest.mark.parametrize(("keys", "cause"), MISLEADING, ids=[next(iter(keys)) for keys, _ in MISLEADING])
def test_a_key_that_would_be_ignored_is_refused(keys, cause, read):
    with pytest.raises(InputError, match=f"own.json.*{cause}"):
        read(keys)


def test_notes_are_accepted(read, caplog):
    notes = {
        "author": "me",
        "date": "2020-01-01",
        "backbone": "resnet50",
        "labels": "train.json",
        "image_set": "day",
        "mean_ap": 0.6,
        "batch_size": 8,
        "eps": 1e-8,
        "rpn_pre_nms_top_n_train": 2000,
        "box_fg_iou_thresh": 0.5,
        "rpn_bg_iou_thresh": 0.3,
        "rpn_batch_size_per_image": 256,
        "box_batch_size_per_image": 512,
        "center_sampling_radius": 1.5,
        "trainable_backbone_layers": 3,
        "metrics": {"iou_threshold": 0.5, "classes": {"car": 0.7}},
        "notes": {"image_mean": 0.1},
        "size_divisible": 32,
        "fixed_size": None,
        "class_names": CLASSES,
    }
    assert read(notes | {"classes": CLASSES}).model_extra == notes
    assert "ignoring unknown keys: author" in caplog.text

"""What is particular to the DETR family. test_contract.py has what all families share."""

import errno
import json
import shutil
import socket
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch
from onnx import TensorProto, numpy_helper
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torchvision.ops import box_convert
from torchvision.transforms.functional import pil_to_tensor

from edge_sfda.errors import InputError, MissingDependencyError
from edge_sfda.models.interface import ExportOptions, Sampling
from edge_sfda.models.registry import load_model
from edge_sfda.models.spec import ModelOptions
from edge_sfda.structures import Target, rescale_boxes
from edge_sfda_export.onnx.graph import trace
from families.agreement import as_detections, assert_agree, picture
from families.transformers_models import KINDS, library_predictions, save_model
from helpers import CPU, same_weights, scene

transformers = pytest.importorskip("transformers")
hub = pytest.importorskip("huggingface_hub")

BOXES, LABELS = torch.tensor([[10.0, 20, 60, 70], [70, 30, 120, 80]]), torch.tensor([1, 2])
TARGET = Target(BOXES, LABELS, BOXES[:0])
PROCESSOR = "preprocessor_config.json"


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    for owner, name in ((socket.socket, "connect"), (socket, "getaddrinfo")):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("it used the network"))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda kind: save_model(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture
def detr(saved, tmp_path):
    """A copy to damage."""
    return shutil.copytree(saved("detr"), tmp_path / "copy")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def image_for(detector):
    return detector.stored_image(scene()).float() / 255


@pytest.mark.parametrize("kind", KINDS)
def test_the_loss_is_the_librarys_own(kind, saved, tmp_path):
    path = save_model(kind, tmp_path, auxiliary_loss=True) if kind == "detr" else saved(kind)
    detector, network = load_model(path).detector(CPU), transformers.AutoModelForObjectDetection.from_pretrained(path)
    network.config.group_detr = 1  # RF-DETR's loss would split the one group that runs in eval mode
    image = image_for(detector)
    shares = box_convert(rescale_boxes(BOXES, image.shape[1:], (1, 1)), "xyxy", "cxcywh")
    with torch.no_grad():
        pixels = detector.preprocessing.normalised(image[None])
        expected = network(pixels, labels=[{"class_labels": LABELS - 1, "boxes": shares}]).loss
    assert float(sum(detector.loss([image], [TARGET]).values())) == pytest.approx(float(expected), rel=1e-4)


@pytest.mark.parametrize("kind", ["detr", "d_fine"])
def test_an_ignored_box_excuses_no_matched_query(kind, saved):
    detector = load_model(saved(kind)).detector(CPU)
    image = image_for(detector)
    [(_, queries)] = detector.observe([image])
    plain, excused = (detector.loss([image], [replace(TARGET, ignored=each)]) for each in (BOXES[:0], queries.regions))
    assert 1e-3 < excused["class"] < plain["class"]
    assert excused["box"] == plain["box"]


@pytest.mark.parametrize("kind", KINDS)
def test_it_learns_at_any_size_with_its_heads_frozen_and_blocks_run_twice(kind, saved):
    detector = load_model(saved(kind)).detector(CPU)
    assert not any("BatchNorm" in type(each).__name__ for each in detector.modules())
    assert detector.parameters_of(["stem"])
    for size, recompute in (((40, 45), False), ((151, 203), True)):
        student, image = detector.trainable_copy(["heads"], recompute), pil_to_tensor(picture(size)) / 255
        [(_, taught)] = detector.observe([image], 5)
        losses, seen = student.losses([image], [TARGET], Sampling(), [taught.regions])
        torch.testing.assert_close(seen.logits, taught.logits, atol=1e-3, rtol=0)
        sum(losses.values()).backward()
        first = next(each for each in student.parameters() if each.dim() == 4)
        assert first.grad.any() and not student.classifier.layer.weight.requires_grad


def test_training_mode_reaches_only_the_norms(saved):
    detector = load_model(saved("rt_detr")).detector(CPU, live_norms=True).train()
    assert {type(each).__name__ for each in detector.network.modules() if each.training} == {"BatchNorm2d"}


def test_no_object_is_the_classifiers_first_column(saved):
    detector = load_model(saved("detr")).detector(CPU)
    [(found, queries)] = detector.observe([image_for(detector)])
    torch.testing.assert_close(queries.logits.softmax(1).gather(1, found.labels[:, None])[:, 0], found.scores)


def test_a_diverged_network_gives_a_loss_that_says_so(saved):
    student = load_model(saved("detr")).detector(CPU).trainable_copy(())
    assert sum(student.loss([torch.full((3, 96, 160), torch.nan)], [TARGET]).values()).isnan()


@pytest.mark.parametrize(
    ("kind", "sizes", "frame", "expected"),
    [
        ("detr", (320, None), (320, 576), (320, 576)),
        ("detr", (None, 120), (320, 576), (67, 120)),
        ("detr", (64, 200), (576, 320), (115, 64)),
        ("rt_detr", (150, None), (320, 576), (160, 160)),
        ("d_fine", (96, 192), (320, 576), (96, 192)),
        ("rf_detr", (None, 150), (320, 576), (160, 160)),
    ],
)
def test_a_new_size_is_saved_for_the_library(kind, sizes, frame, expected, saved, tmp_path):
    model = load_model(saved(kind), ModelOptions(min_size=sizes[0], max_size=sizes[1]))
    model.save(tmp_path / "model")
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "model")
    assert model.detector(CPU).input_size(frame) == expected
    assert processor(picture(frame), return_tensors="pt")["pixel_values"].shape[2:] == expected
    again = load_model(tmp_path / "model")
    assert again.spec == model.spec and same_weights(again.tensors(), model.tensors())


@pytest.mark.parametrize(("kind", "sizes"), [("rt_detr", (32, None)), ("rf_detr", (128, 192))])
def test_a_size_that_the_network_cannot_take_is_refused(kind, sizes, saved):
    with pytest.raises(InputError, match=r"cannot run at the size .* Give --min-size alone"):
        load_model(saved(kind), ModelOptions(min_size=sizes[0], max_size=sizes[1]))


@pytest.mark.parametrize("kind", ["detr", "rt_detr"])
def test_a_processor_that_pads_has_its_boxes_measured_in_the_padded_image(kind, tmp_path):
    sizes = {"size": {"max_height": 160, "max_width": 160}, "pad_size": {"height": 160, "width": 160}}
    path = save_model(kind, tmp_path, processing=sizes | {"do_pad": True})
    model = load_model(path)
    [found] = model.detector(CPU).predict([scene() / 255])
    assert_agree(found, model.stock(CPU)(scene()))
    boxes, scores, _ = library_predictions(path, picture())
    torch.testing.assert_close(found.scores, scores, atol=1e-4, rtol=0)
    torch.testing.assert_close(found.boxes[0, 1], (boxes[0, 1] * 160 / 96).clamp(max=96), atol=0.1, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_new_classes_load_in_the_library(kind, saved, tmp_path):
    model = load_model(saved(kind))
    model.with_classes(("background", "cat", "dog", "fox")).save(tmp_path / "model")
    assert load_model(tmp_path / "model").spec.classes[1:] == ("cat", "dog", "fox")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "model")
    assert (config.id2label[2], config.label2id["fox"]) == ("fox", 2)
    assert model.module.network.config.num_labels == 2


def test_a_graph_holds_nothing_that_half_precision_cannot(saved):

    # At this width the outermost anchors are masked, with float32's largest number.
    graph = trace(load_model(saved("rt_detr"), ModelOptions(min_size=32, max_size=448)), (32, 448), ExportOptions())
    constants = [numpy_helper.to_array(each) for each in graph.proto.graph.initializer]
    assert max(abs(each).max() for each in constants if each.dtype.kind == "f" and each.size) <= 1e4
    assert all(each.type.tensor_type.elem_type != TensorProto.DOUBLE for each in graph.proto.graph.value_info)


def test_an_older_file_that_only_names_its_backbone_loads_offline_and_quietly(tmp_path, capfd):
    backbone = {"model_type": "timm_backbone", "backbone": "test_resnet", "out_indices": [1, 2, 3, 4]}
    path = save_model("detr", tmp_path, backbone_config=backbone)
    expected = as_detections(library_predictions(path, picture()), 1)
    older = {"backbone": "test_resnet", "use_timm_backbone": True, "use_pretrained_backbone": True}
    edit(path / "config.json", backbone_config=None, backbone_kwargs={"out_indices": [1, 2, 3, 4]}, **older)
    verbosity, _ = transformers.logging.get_verbosity(), capfd.readouterr()
    model = load_model(path)
    model.save(tmp_path / "model")
    assert capfd.readouterr() == ("", "")
    assert transformers.logging.get_verbosity() == verbosity and transformers.logging.set_tqdm_hook(None) is None
    assert_agree(model.detector(CPU).predict([scene() / 255])[0], expected)
    assert_agree(as_detections(library_predictions(tmp_path / "model", picture()), 1), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"auto_map": {"AutoModel": "own.Model"}}, "needs code of its own"),
        ({"architectures": ["DetrForSegmentation"]}, "is a segmentation model"),
        ({"architectures": ["DetrModel"]}, "without a detection head"),
        ({"model_type": "vit", "architectures": ["ViTForImageClassification"]}, "is a classifier"),
        ({"model_type": "owlv2", "architectures": ["Owlv2ForObjectDetection"]}, "is a zero-shot detector"),
        ({"model_type": "yolos", "architectures": ["YolosForObjectDetection"]}, "detector of another kind"),
        ({"model_type": ""}, "has no model_type"),
        ({"quantization_config": {"bits": 8}}, "is quantised"),
        ({"backbone_config": None, "backbone": "some/resnet", "use_timm_backbone": False}, "have to be downloaded"),
        ({"backbone_config": None, "backbone": "hf-hub:some/resnet"}, "have to be downloaded"),
        ({"decoder_layers": 3}, r"do not fit its config.json: \d+ missing, such as model.decoder"),
        ({"decoder_layers": 1}, r"\d+ unexpected"),
        ({"num_queries": 7}, "1 of another shape"),
        ({"d_model": "wide"}, "Cannot load .*config.json"),
    ],
)
def test_another_model_is_named_for_what_it_is(changes, message, detr):
    edit(detr / "config.json", **changes)
    with pytest.raises(InputError, match=message):
        load_model(detr)


def poisoned(folder):
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {"class_labels_classifier.bias": torch.full((3,), torch.nan)}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "only pytorch_model.bin"),
        (lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs"), "Git LFS pointer"),
        (lambda folder: (folder / "model.safetensors").write_text("cut off"), "Cannot load .*model.safetensors"),
        (lambda folder: (folder / PROCESSOR).unlink(), f"has no {PROCESSOR}"),
        (lambda folder: (folder / PROCESSOR).write_text("{"), f"Cannot load .*{PROCESSOR}"),
        (lambda folder: edit(folder / PROCESSOR, do_resize=False), "sets no input size"),
        (lambda folder: (folder / "config.json").write_text("{"), "not valid JSON"),
        (lambda folder: (folder / "adapter_config.json").touch(), "PEFT adapter"),
        (poisoned, "holds NaN"),
    ],
)
def test_a_damaged_folder_is_refused(damage, message, detr):
    damage(detr)
    with pytest.raises(InputError, match=message):
        load_model(detr)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_one_of_its_files_points_to_the_folder(name, detr):
    with pytest.raises(InputError, match=f"Give its folder: {detr}"):
        load_model(detr / name)


def test_a_full_disk_is_reported_as_one(saved, tmp_path, monkeypatch):
    model, full = load_model(saved("detr")), SafetensorError("I/O error: No space left on device (os error 28)")
    monkeypatch.setattr(type(model.module.network), "save_pretrained", mock.Mock(side_effect=full))
    with pytest.raises(OSError, match="No space") as raised:
        model.save(tmp_path / "model")
    assert raised.value.errno == errno.ENOSPC and not (tmp_path / "model").exists()


def test_a_name_downloads_that_model_alone_and_no_weights_if_it_is_refused(detr, monkeypatch):
    monkeypatch.setattr(hub, "snapshot_download", download := mock.Mock(return_value=detr))
    assert load_model("hf:some/detr").spec.classes == ("background", "person", "car")
    assert {call.args for call in download.call_args_list} == {("some/detr",)}
    assert all(each.endswith((".json", ".safetensors")) for each in download.call_args.kwargs["allow_patterns"])
    edit(detr / "config.json", model_type="bert")
    with pytest.raises(InputError):
        load_model("hf:some/bert")
    assert download.call_args.kwargs["allow_patterns"] == ["config.json"]


def test_a_failed_download_says_whose_fault_it_is(monkeypatch, tmp_path):
    with pytest.raises(InputError, match="not of the form"):
        load_model("hf:detr")
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(MissingDependencyError, match="Cannot download some/detr"):
        load_model("hf:some/detr")
    missing = hub.errors.RepositoryNotFoundError("404", response=mock.MagicMock(headers={}))
    monkeypatch.setattr(hub, "snapshot_download", mock.Mock(side_effect=missing))
    with pytest.raises(InputError, match="has no some/detr"):
        load_model("hf:some/detr")

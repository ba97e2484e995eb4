import argparse
import gzip
import json
import os
import pickle
import shutil
import socket
import zipfile

import pytest
import torch
from safetensors.torch import save_file
from torchvision.models import get_model_weights

from edge_sfda import ModelOptions
from edge_sfda.errors import DivergedError, InputError, MissingDependencyError
from edge_sfda.models.registry import load_model
from helpers import ARCHS, CLASSES, MOBILE, RESNET, same_weights, stock_network

AS_MOBILE = ModelOptions(arch=MOBILE)
BIAS = "roi_heads.box_predictor.cls_score.bias"


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def refuse(*_args, **_kwargs):
        raise OSError("no network in this test")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


@pytest.fixture(scope="module")
def state(model):
    return torch.load(model, weights_only=True)


@pytest.fixture
def saved(tmp_path):
    def save(content, **settings):
        torch.save(content, tmp_path / "saved.pth", **settings)
        return tmp_path / "saved.pth"

    return save


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def with_old_names(state):
    renamed = {key.replace("head.conv.0.0.", "head.conv."): value for key, value in state.items()}
    return {
        key.replace(".0.weight", ".weight").replace(".0.bias", ".bias") if "fpn" in key else key: value
        for key, value in renamed.items()
    }


def write_archive(path, *members):
    with zipfile.ZipFile(path, "w") as archive:
        for member in members:
            archive.writestr(member, pickle.dumps({}))


WRAPPINGS = {
    "reference script": lambda s: {"model": s, "model_ema": prefixed("module.", s), "args": argparse.Namespace(lr=1)},
    "tutorial": lambda s: {"epoch": 3, "model_state_dict": s},
    "own key": lambda s: {"net": s},
    "lightning": lambda s: {"state_dict": prefixed("model.", s) | {"metric.total": torch.ones(1)}},
    "stacked prefixes": lambda s: prefixed("module._orig_mod.model.", s),
    "compiled backbone": lambda s: {key.replace("backbone.", "backbone._orig_mod."): value for key, value in s.items()},
    "old names": with_old_names,
}


@pytest.mark.parametrize("wrap", WRAPPINGS.values(), ids=WRAPPINGS)
def test_wrappers_and_prefixes_are_removed(wrap, state, saved):
    assert same_weights(load_model(saved(wrap(state)), AS_MOBILE).weights, state)


def test_the_result_loads_back_into_a_wrapper_as_the_docs_say(state, saved, tmp_path):
    wrapper = torch.nn.ModuleDict({"model": stock_network(MOBILE)})
    load_model(saved({"state_dict": prefixed("model.", state)}), AS_MOBILE).save(tmp_path / "out.pth")
    wrapper.model.load_state_dict(torch.load(tmp_path / "out.pth", weights_only=True))
    assert same_weights(wrapper.state_dict(), prefixed("model.", state))


def test_safetensors_and_the_old_torch_format_load(state, saved, tmp_path):
    save_file(state, tmp_path / "m.safetensors")
    for path in (tmp_path / "m.safetensors", saved(state, _use_new_zipfile_serialization=False)):
        assert same_weights(load_model(path, AS_MOBILE).weights, state)


def test_half_precision_with_frozen_norms_is_saved_as_float32_with_the_same_keys(state, saved, tmp_path):
    frozen = {key: value.half() for key, value in state.items() if "num_batches" not in key}
    model = load_model(saved(frozen), AS_MOBILE)
    model.changed(model.detector(torch.device("cpu")).weights()).save(tmp_path / "out.pth")
    written = torch.load(tmp_path / "out.pth", weights_only=True)
    assert same_weights(written, frozen)
    assert {value.dtype for value in written.values()} == {torch.float32}
    stock_network(MOBILE).load_state_dict(written)


@pytest.mark.parametrize("arch", ARCHS[2:])
def test_a_bare_resnet_is_recognised_and_the_assumptions_are_said(arch, random_models, tmp_path, caplog):
    spec = load_model(shutil.copy(random_models(arch), tmp_path / "bare.pth")).spec
    assert (spec.arch, spec.classes, spec.min_size, spec.max_size) == (arch, ("background", "1", "2"), 800, 1333)
    assert f"assuming arch {arch}, min_size 800" in caplog.text


def test_a_bare_mobilenet_asks_for_its_architecture(state, saved):
    with pytest.raises(InputError, match="--arch"):
        load_model(saved(state))


def test_options_win_over_the_description(model):
    spec = load_model(model, ModelOptions(classes=["a", "b"], min_size=128)).spec
    assert (spec.classes, spec.min_size, spec.max_size) == (("background", "a", "b"), 128, 160)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_description_saved_on_windows_reads_the_same(encoding, state, saved, model):
    path = saved(state)
    path.with_suffix(".json").write_text(model.with_suffix(".json").read_text(), encoding)
    assert load_model(path).spec == load_model(model).spec


@pytest.mark.parametrize(
    ("description", "cause"),
    [
        ("{", "not valid JSON"),
        (json.dumps({"arch": MOBILE, "min_size": "big"}), "min_size"),
        (json.dumps({"arch": MOBILE, "classes": CLASSES[:2]}), "has 2 classes"),
        (json.dumps({"arch": RESNET}), f"is not a {RESNET}"),
    ],
)
def test_a_wrong_description_is_named(description, cause, state, saved):
    path = saved(state)
    path.with_suffix(".json").write_text(description)
    with pytest.raises(InputError, match=f"saved.*{cause}"):
        load_model(path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda s: {key: value for key, value in s.items() if key != BIAS}, f"{BIAS} is missing"),
        (lambda s: s | {"roi_heads.mask_head.weight": torch.ones(1)}, "mask_head.weight does not belong"),
        (lambda s: s | {BIAS: torch.ones(9)}, "has shape"),
        (lambda s: s | {BIAS: torch.full((3,), torch.nan)}, "NaN"),
        (lambda s: {"teacher": s, "student": s}, "several models"),
        (lambda s: {"conv.weight": torch.ones(1)}, "some other model"),
    ],
)
def test_loading_is_strict(damage, cause, state, saved):
    with pytest.raises(InputError, match=f"saved.pth.*{cause}"):
        load_model(saved(damage(state)), AS_MOBILE)


@pytest.mark.parametrize("length", [4, 100_000])
def test_a_cut_off_file_is_named(length, model, tmp_path):
    (tmp_path / "cut.pth").write_bytes(model.read_bytes()[:length])
    with pytest.raises(InputError, match=r"cut\.pth.*cut off"):
        load_model(tmp_path / "cut.pth")


def test_pickled_code_never_runs(saved, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(InputError, match="state_dict"):
        load_model(saved(MakesAFolder()))
    assert not (tmp_path / "ran").exists()


def test_non_finite_weights_are_never_saved(model, tmp_path):
    loaded = load_model(model)
    with pytest.raises(DivergedError, match=BIAS):
        loaded.changed({BIAS: torch.full((3,), torch.inf)}).save(tmp_path / "model.pth")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("arch", "eps"), [(MOBILE, 1e-5), (RESNET, 0.0)])
def test_published_weights_come_from_the_cache_with_their_class_names(arch, eps, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    with pytest.raises(MissingDependencyError, match="checkpoints"):
        load_model(f"torchvision:{arch}")
    state = dict(stock_network(arch, 91).state_dict())
    cached = tmp_path / "hub/checkpoints" / get_model_weights(arch).COCO_V1.url.split("/")[-1]
    torch.save(with_old_names(state), cached, _use_new_zipfile_serialization=arch != RESNET)
    model = load_model(f"torchvision:{arch}")
    assert same_weights(model.weights, state)
    assert (model.spec.classes[1:4], model.spec.norm_eps) == (("person", "bicycle", "car"), eps)


@pytest.mark.parametrize(
    ("write", "kind"),
    [
        (lambda path: path.write_bytes(b"\x80\x02cultralytics.nn.tasks\nDetectionModel\n."), "Ultralytics.*again"),
        (lambda path: path.write_bytes(b"\x80\x02cmodels.yolo\nModel\n."), "original YOLOv5.*yolov5su"),
        (lambda path: torch.save({"model.23.cv2.0.2.bias": torch.ones(1)}, path), "state dict of a YOLO"),
        (lambda path: torch.save({"model.decoder.layers.0.fc1.bias": torch.ones(1)}, path), "transformers.*folder"),
        (lambda path: torch.save({"transformer.decoder.layers.0.bias": torch.ones(1)}, path), "DETR.*Convert"),
        (lambda path: path.mkdir(), "a folder, and holds no model"),
        (lambda path: (path.mkdir(), (path / "model.pth").touch()), "config.json.*give a file: .*model.pth"),
        (lambda path: torch.save({"model": {"proposal_generator.x": torch.ones(1)}}, path), "detectron2"),
        (lambda path: path.write_bytes(pickle.dumps({"__author__": "Detectron2 Model Zoo"})), "detectron2"),
        (lambda path: write_archive(path, "m/data.pkl", "m/constants.pkl"), "TorchScript.*release that wrote it"),
        (lambda path: write_archive(path, "m/archive_format"), "torch.export"),
        (lambda path: write_archive(path, "best.pth"), "ZIP archive"),
        (lambda path: path.write_bytes(gzip.compress(b"weights")), "gzip archive"),
        (lambda path: path.write_bytes(pickle.dumps({"weight": torch.ones(1)})), "plain pickle"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (lambda path: path.write_text("<!DOCTYPE html>"), "web page"),
        (lambda path: path.touch(), "empty file"),
    ],
)
def test_a_foreign_file_is_named_for_what_it_is(write, kind, tmp_path):
    write(tmp_path / "best.pt")
    with pytest.raises(InputError, match=f"best.pt is .*{kind}"):
        load_model(tmp_path / "best.pt")

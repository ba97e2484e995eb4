"""What is particular to YOLO files. tests/test_contract.py has all that the families share."""

import json
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torchvision.transforms.functional import pil_to_tensor

from edge_sfda.errors import InputError
from edge_sfda.models.registry import load_model
from edge_sfda.models.spec import ModelOptions
from edge_sfda.models.ultralytics.library import ultralytics, undisturbed
from edge_sfda.structures import Target
from edge_sfda_export.runners.opening import open_runner
from families.agreement import as_detections, assert_agree, picture
from families.ultralytics_models import (
    ULTRALYTICS_MODELS,
    bare_network,
    library_predictions,
    lively_network,
    opened_in_library,
    save_yolo,
)
from helpers import CPU, same_weights, scene


@pytest.fixture(scope="module")
def yolos(tmp_path_factory):
    return cache(lambda name: ULTRALYTICS_MODELS[name](tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def yolo(yolos):
    return yolos("yolov8")


def saved(path, **content):
    torch.save(content, path)
    return path


def refusal(cli, model, frames, command="adapt", expect=2):
    more = ("--out", "out") if command == "predict" else ()
    return cli(command, "--model", model, "--images", frames, *more, expect=expect)["error"]


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_code_in_a_file_runs(cli, frames):
    network = bare_network("yolov8n.yaml")
    error = refusal(cli, saved("pickled.pt", model=network, note=MakesAFolder()), frames)
    assert "mkdir" in error and "could run code" in error
    network.yaml["activation"] = "__import__('os').mkdir('ran')"  # the library evaluates this when it builds a model
    model = load_model(saved("described.pt", model=network)).with_classes(("background", "van"))
    model.stock(CPU)(scene())
    assert not Path("ran").exists()
    torch.load("pickled.pt", weights_only=False)
    assert Path("ran").exists()


def test_the_library_stays_offline_and_leaves_the_process_as_it_was(yolos, tmp_path):
    home, scratch, folder = (tmp_path / name for name in ("home", "scratch", "work"))
    for each in (home, scratch, folder):
        each.mkdir()
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "TMPDIR": str(scratch), "YOLO_AUTOINSTALL": "1"}
    script = Path(__file__).parent / "families/watched_yolo.py"
    command = [sys.executable, script, yolos("yolo26"), "saved.pt"]
    done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[]\n", ""), done.stdout + done.stderr
    left = {path.name for path in tmp_path.rglob("*") if path.is_file()}
    assert left == {"saved.pt", "saved.json"}


def test_an_80_class_model_keeps_its_ids_in_an_export(cli, tmp_path):
    names = [f"thing {number}" for number in range(80)]
    path, shown = save_yolo(tmp_path, "yolo11n.yaml", names=names), picture((64, 128))
    shown.save("frame.png")
    [file] = cli("export", "--model", path, "--images", "frame.png", "--out", "out")["files"]
    *rows, [count] = onnxruntime.InferenceSession(file["path"]).run(None, {"image": np.array(shown)[None]})
    expected = as_detections(library_predictions(path, shown), 0)
    assert_agree(as_detections([each[0, :count] for each in rows], 0), expected)
    assert len(expected.labels.unique()) > 10
    assert json.loads(Path("out/model.onnx.json").read_text())["classes"] == names


def test_a_checkpoint_from_the_middle_of_training_gives_its_average(tmp_path):
    average, last = lively_network("yolov8n.yaml").half(), bare_network("yolov8n.yaml").half()
    average.args = ultralytics("cfg").get_cfg(overrides={"imgsz": 96})
    average.criterion = average.init_criterion()
    state = torch.optim.SGD(last.parameters(), 0.1).state_dict()
    path = saved(tmp_path / "last.pt", model=last, ema=average, optimizer=state, train_args=vars(average.args))
    model, shown = load_model(path), picture((64, 96))
    assert {each.dtype for each in model.tensors().values()} == {torch.float32, torch.int64}
    expected = as_detections(library_predictions(path, shown), 1)
    assert_agree(model.detector(CPU).predict([pil_to_tensor(shown) / 255])[0], expected)
    model.save(tmp_path / "model.pt")
    assert_agree(as_detections(library_predictions(tmp_path / "model.pt", shown), 1), expected)


@pytest.mark.parametrize(
    ("sizes", "imgsz", "input_size"),
    [({"min_size": 150}, 160, (96, 160)), ({"min_size": 64, "max_size": 192}, [64, 192], (64, 107))],
)
def test_sizes_and_names_are_saved_where_the_library_reads_them(sizes, imgsz, input_size, yolo, tmp_path):
    model = load_model(yolo, ModelOptions(classes=["walker", "van"], **sizes))
    assert model.detector(CPU).input_size((96, 160)) == input_size
    model.save(tmp_path / "model.pt")
    (tmp_path / "model.json").unlink()
    with opened_in_library(tmp_path / "model.pt") as theirs:
        assert (theirs.names, theirs.overrides["imgsz"]) == ({0: "walker", 1: "van"}, imgsz)
    assert_agree(model.stock(CPU)(scene()), as_detections(library_predictions(tmp_path / "model.pt", picture()), 1))
    assert load_model(tmp_path / "model.pt").spec == model.spec
    with pytest.raises(InputError, match="has 2 classes"):
        load_model(yolo, ModelOptions(classes=["background", "walker", "van"]))


def test_any_file_name_will_do(yolo, tmp_path):
    renamed = shutil.copy(yolo, tmp_path / "Bob's best.weights")
    assert same_weights(load_model(renamed).tensors(), load_model(yolo).tensors())


def test_an_old_torch_or_a_missing_library_exits_3(cli, yolo, frames, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch, "__version__", type(torch.__version__)("2.5.0a0+872d972e41.nv24.08"))
        assert "torch 2.6" in refusal(cli, yolo, frames, expect=3)
    monkeypatch.setitem(sys.modules, "ultralytics", None)
    assert ".[ultralytics]" in refusal(cli, yolo, frames, expect=3)


@pytest.mark.parametrize(
    ("description", "settings", "named"),
    [
        ("yolo11n-pose.yaml", {"kind": "PoseModel"}, "a pose model"),
        ("yolo26n-obb.yaml", {"kind": "OBBModel"}, "rotated boxes"),
        ("yolov8n-seg.yaml", {"kind": "SegmentationModel"}, "a segmentation model"),
        ("yolov8n-cls.yaml", {"kind": "ClassificationModel"}, "a classifier"),
        ("yolov8n.yaml", {"channels": 1}, "takes 1 channel,"),
    ],
)
def test_other_kinds_of_model_are_named(description, settings, named, cli, frames):
    error = refusal(cli, saved("other.pt", model=bare_network(description, **settings)), frames)
    assert named in error and ("`detect` task" in error or "RGB" in error)


def test_a_damaged_file_is_called_that(cli, yolo, frames):
    Path("cut.pt").write_bytes(yolo.read_bytes()[:100_000])
    assert "cut off" in refusal(cli, "cut.pt", frames)


@pytest.mark.parametrize("name", ["yolov8", "yolo26"])
def test_the_loss_of_an_image_is_the_librarys(name, yolos):
    image, boxes = scene()[:, :, :128] / 255, torch.tensor([[16.0, 24, 48, 72], [64, 48, 128, 72]])
    ours = load_model(yolos(name)).detector(CPU).loss([image], [Target(boxes, torch.tensor([1, 2]), boxes[:0])])
    batch = {
        "img": image[None],
        "batch_idx": torch.zeros(2),
        "cls": torch.tensor([[0.0], [1.0]]),
        "bboxes": torch.tensor([[0.25, 0.5, 0.25, 0.5], [0.75, 0.625, 0.5, 0.25]]),
    }
    with opened_in_library(yolos(name)) as theirs:
        theirs.model.args = ultralytics("cfg").get_cfg()
        expected, _ = theirs.model.loss(batch)
    torch.testing.assert_close(torch.stack(list(ours.values())), expected, rtol=1e-4, atol=0)


EXPORTS = {
    "raw": ("yolov8", {"imgsz": [96, 128]}),
    "any size": ("yolov8", {"dynamic": True}),
    "with NMS": ("yolov8", {"nms": True, "conf": 0.01}),
    "NMS-free, in twos": ("yolo26", {"nms": False, "batch": 2}),
}


@pytest.fixture(scope="module")
def exports(yolos, tmp_path_factory):
    @cache
    def exported(kind):
        name, settings = EXPORTS[kind]
        with opened_in_library(shutil.copy(yolos(name), tmp_path_factory.mktemp("onnx"))) as model:
            return Path(model.export(format="onnx", simplify=False, device="cpu", **settings))

    return exported


def with_metadata(path, **changes):
    proto = onnx.load(path)
    onnx.helper.set_model_props(proto, {each.key: each.value for each in proto.metadata_props} | changes)
    onnx.save(proto, "changed.onnx")
    return "changed.onnx"


@pytest.mark.parametrize("kind", EXPORTS)
def test_an_onnx_file_from_the_library_finds_the_same_without_it(kind, exports, yolos, monkeypatch):
    name, settings = EXPORTS[kind]
    like = {"imgsz": settings.get("imgsz", 128), "rect": "dynamic" in settings}
    like |= {"nms": False} if settings.get("nms") is False else {}
    pictures = [picture(size) for size in ((75, 128), (203, 131))]
    path, expected = exports(kind), [library_predictions(yolos(name), each, **like) for each in pictures]
    monkeypatch.setitem(sys.modules, "ultralytics", None)
    with open_runner(path, device="cpu") as runner:
        assert runner.classes[runner.first_label :] == ("person", "car")
        for shown, own, resized in zip(pictures, expected, (False, True), strict=True):
            assert_agree(runner.detect(pil_to_tensor(shown), path), as_detections(own, 1), roughly=resized)


def test_such_a_file_may_be_in_float16_or_take_another_size(exports, yolo, tmp_path):
    with undisturbed():
        from onnxruntime.transformers.float16 import convert_float_to_float16

        onnx.save(convert_float_to_float16(onnx.load(exports("raw"))), tmp_path / "half.onnx")
    with open_runner(tmp_path / "half.onnx", device="cpu") as runner:
        expected = library_predictions(yolo, picture((96, 128)))
        assert_agree(runner.infer(pil_to_tensor(picture((96, 128)))), as_detections(expected, 1), roughly=True)
    with open_runner(exports("any size"), ModelOptions(min_size=160), "cpu") as runner:
        assert_agree(runner.infer(scene()), as_detections(library_predictions(yolo, picture(), imgsz=160), 1))


def test_eval_predict_and_bench_take_such_a_file_and_adapt_says_what_to_give(exports, yolo, cli, frames):
    path, images = exports("any size"), ("--images", frames, "--min-size", "160")
    found = []
    for model in (yolo, path):
        cli("predict", "--model", model, *images, "--out", "out", "--classes", "walker,van")
        found.append(json.loads(Path("out/detections.json").read_text()))
    assert {(row["category_id"], row["category_name"]) for row in found[1]} == {(0, "walker"), (1, "van")}
    labels = json.loads(frames.with_suffix(".json").read_text())
    labels["annotations"] = [  # what the checkpoint finds is the truth
        {"id": number, "image_id": row["image_id"] - 1, "category_id": row["category_id"] + 1, "bbox": row["bbox"]}
        for number, row in enumerate(found[0], 1)
        if row["score"] > 0.3 and min(row["bbox"][2:]) > 1
    ]
    Path("labels.json").write_text(json.dumps(labels))
    assert cli("eval", "--model", path, *images, "--labels", "labels.json")["mAP50"] > 95
    assert cli("bench", yolo, path, *images, "--calls", "1")["results"][1]["speed_up"] > 0
    assert "an ONNX file, which cannot be trained. Give the checkpoint" in refusal(cli, path, frames)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"task": "pose"}, "a pose model"),
        ({"task": "obb"}, "rotated boxes"),
        ({"task": "segment"}, "a segmentation model"),
        ({"task": "classify"}, "a classifier"),
        ({"head": "RTDETRDecoder"}, "own RT-DETR"),
        ({"names": "__import__('os').mkdir('ran')"}, "damaged"),
        ({"names": "{0: 'person'"}, "damaged"),
        ({"names": "{0: 'person'}"}, "its 1 class names"),
    ],
)
def test_an_onnx_file_of_another_kind_is_named(changes, named, exports, cli, frames):
    assert named in refusal(cli, with_metadata(exports("raw"), **changes), frames, "predict")
    assert not Path("ran").exists()

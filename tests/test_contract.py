"""What every family must do, on tiny random models, with each library's own predictions as the truth.

The slower tests take a few models. Set EDGE_SFDA_TEST_EVERYTHING=1 to give them all.
"""

import json
import os
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from types import ModuleType

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torchvision.transforms.functional import pil_to_tensor

from edge_sfda import adapt
from edge_sfda.adaptation.mean_teacher import MeanTeacher
from edge_sfda.adaptation.recipes import DEFAULT, PAPER
from edge_sfda.data.augment.geometry import resize
from edge_sfda.engine.schedule import Schedule
from edge_sfda.memory.probe import Probe
from edge_sfda.methods.weight_average import Averaging
from edge_sfda.models.registry import load_model
from edge_sfda.structures import Target, rescale_boxes, size_of
from edge_sfda_cli.scenes import write_scenes
from families import torchvision_models, transformers_models, ultralytics_models
from families.agreement import as_detections, assert_agree, picture
from families.fake_cuda import DeviceMixUpError, fake_cuda
from helpers import CPU, build_with_rtx, same_weights

LIBRARIES = {
    ultralytics_models: ultralytics_models.ULTRALYTICS_MODELS,
    transformers_models: transformers_models.TRANSFORMERS_MODELS,
    torchvision_models: torchvision_models.TORCHVISION_MODELS,
}
EVERY = [name for models in LIBRARIES.values() for name in models]
ODD_SIZE = (131, 203)
SHORT = replace(
    PAPER,
    schedule=Schedule(epochs=1, batch_size=3, optimizer="adamw", rate=2e-5),
    sampling=DEFAULT.sampling,
    labelling=replace(PAPER.labelling, threshold=0.2, unsure_above=0.1, regions=None, nodes=16),
    averaging=Averaging(per_epoch=0.5),
    graph=DEFAULT.graph,
)


def over(*names):
    return pytest.mark.parametrize(
        "case", EVERY if os.environ.get("EDGE_SFDA_TEST_EVERYTHING") else names, indirect=True
    )


# Left out are those that differ from another only inside their library, and SSD, whose VGG takes a second an image.
every_design = over(*(name for name in EVERY if name not in ("yolov5u", "yolov10-fused", "yolo26", "rt_detr", "ssd")))
one_of_each_library = over("yolov8", "rt_detr_v2", "retinanet")


@dataclass
class Case:
    path: Path
    library: ModuleType

    @cached_property
    def model(self):
        return load_model(self.path)

    @cached_property
    def native(self):
        """A picture that needs no resizing."""
        return picture(self.model.detector(CPU).input_size((96, 160)))

    def expected(self, shown, path=None):
        return as_detections(self.library.library_predictions(path or self.path, shown), self.model.spec.first_label)

    def batch(self):
        """Two images, with unlike numbers of objects."""
        size = self.native.size[::-1]
        boxes = rescale_boxes(torch.tensor([[10.0, 20, 60, 70], [90, 30, 150, 80], [70, 8, 86, 50]]), (96, 160), size)
        labels = torch.tensor([1, 2, 1])
        targets = [Target(boxes, labels, boxes[:0], seed=1), Target(boxes[1:2], labels[1:2], boxes[:0], seed=2)]
        return [pil_to_tensor(picture(size, seed)) / 255 for seed in range(2)], targets


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    @cache
    def built(name):
        [library] = [library for library, models in LIBRARIES.items() if name in models]
        return Case(LIBRARIES[library][name](tmp_path_factory.mktemp(name)), library)

    return built


@pytest.fixture
def case(request, cases):
    return cases(request.param)


@pytest.fixture
def unmeasured(monkeypatch):
    """The memory probe takes longer than these tiny jobs."""
    monkeypatch.setattr(Probe, "_peak", lambda *_: 10_000_000)


def predicted(model, shown):
    detector, frame = model.detector(CPU), pil_to_tensor(shown)
    size = detector.input_size(size_of(frame))
    image = resize(frame if model.resizes_in_bytes else frame.float(), size, detector.antialias) / 255
    with torch.no_grad():
        [found] = detector.predict([image])
    return replace(found, boxes=rescale_boxes(found.boxes, size_of(image), size_of(frame)))


def boxes_all_over(size):
    """Of every shape, since a family may ignore only what overlaps one closely."""
    boxes = []
    for width, height in product([8, 16, 32, 64, 128, 256], repeat=2):
        across, down = (
            torch.arange(0.0, side + step, step) for side, step in zip(size[::-1], (width / 2, height / 2), strict=True)
        )
        centres, reach = torch.cartesian_prod(across, down), torch.tensor([width, height]) / 2
        boxes.append(torch.cat([centres - reach, centres + reach], 1))
    return torch.cat(boxes)


def total(losses):
    return torch.stack(list(losses.values())).sum()


def labelled(frames):
    return "--images", frames, "--labels", frames.with_suffix(".json")


@over(*(name for name in EVERY if name != "ssd"))
def test_it_finds_what_its_library_finds(case):
    stock = case.model.stock(CPU)
    for shown in (case.native, picture(ODD_SIZE)):
        expected, rounded = case.expected(shown), case.model.resizes_in_bytes and shown is not case.native
        assert_agree(stock(pil_to_tensor(shown)), expected)
        assert_agree(predicted(case.model, shown), expected, roughly=rounded)
    assert same_weights(case.model.tensors(), load_model(case.path).tensors())


@every_design
def test_its_loss_is_a_mean_over_images_that_reaches_the_first_layer(case):
    student, (images, targets) = case.model.detector(CPU).trainable_copy(()), case.batch()
    losses = student.loss(images, targets)
    total(losses).backward()
    gradients = [each.grad for each in student.parameters() if each.requires_grad]
    assert all(each.isfinite().all() for each in gradients if each is not None)
    assert sum(each is not None and bool(each.any()) for each in gradients) > len(gradients) / 2
    with torch.no_grad():
        first, second = (student.loss([image], [target]) for image, target in zip(images, targets, strict=True))
    halves = {name: float(first[name] + second[name]) / 2 for name in first}
    assert {name: float(each.detach()) for name, each in losses.items()} == pytest.approx(halves, rel=1e-3, abs=1e-5)
    assert total(first) != total(second)


@over("yolov8", "yolov10", "retinanet", "ssdlite")
def test_its_feature_maps_depend_on_all_that_the_default_recipe_trains(case):
    student, (images, targets) = case.model.detector(CPU).trainable_copy(DEFAULT.frozen), case.batch()
    if not (maps := student.feature_maps(images)):
        pytest.skip("it has no anchoring")
    trained = [each for each in student.parameters() if each.requires_grad]
    by_maps = torch.autograd.grad(sum(level.square().sum() for level in maps), trained, allow_unused=True)
    by_loss = torch.autograd.grad(total(student.loss(images, targets)), trained, allow_unused=True)
    assert [each is None for each in by_maps] == [each is None for each in by_loss]
    assert all(level.dim() == 4 and len(level) == len(images) for level in maps)


@every_design
def test_an_empty_image_is_background_except_where_it_is_ignored(case):
    student, ([image, _], [target, _]) = case.model.detector(CPU).trainable_copy(()), case.batch()
    empty = replace(target, boxes=target.boxes[:0], labels=target.labels[:0])
    background = total(student.loss([image], [empty]))
    background.backward()
    assert all(each.grad.isfinite().all() for each in student.parameters() if each.grad is not None)
    everything = boxes_all_over(size_of(image))
    with torch.no_grad():
        assert 0 <= total(student.loss([image], [replace(empty, ignored=everything)])) < background / 2 < torch.inf
        far_away = replace(empty, ignored=target.boxes + 5000)
        assert float(total(student.loss([image], [far_away]))) == pytest.approx(float(background.detach()), rel=1e-3)


def run_on_a_fake_gpu(case, model):
    images, targets = case.batch()
    with fake_cuda() as device:
        detector = model.arranged(device, DEFAULT.compact).detector(device)
        images = [image.to(device) for image in images]
        [(found, nodes), _] = detector.observe(images)
        student = detector.trainable_copy(DEFAULT.frozen)
        targets[1] = Target(targets[1].boxes[:0], targets[1].labels[:0], targets[1].boxes)
        losses, seen = student.losses(images, targets, DEFAULT.sampling, [nodes.regions[:8], nodes.regions[:0]])
        on_gpu = [*losses.values(), nodes.features, nodes.logits, seen.features, student.classifier(seen.features)]
        assert all(each.is_cuda and each.isfinite().all() for each in on_gpu)
        assert not any(each.is_cuda for each in (found.boxes, found.scores, found.labels, nodes.regions))
    return found


@every_design
def test_it_keeps_each_tensor_on_its_device(case):
    assert len(run_on_a_fake_gpu(case, case.model)) > 3
    with fake_cuda() as device:
        found = case.model.stock(device)(pil_to_tensor(case.native))
        assert not any(each.is_cuda for each in (found.boxes, found.scores, found.labels))
    assert_agree(found, case.expected(case.native))


MIX_UPS = {
    "mul": lambda loss, target: loss * torch.ones(1),
    "cat": lambda loss, target: torch.cat([loss[None], target.boxes.flatten()]),
    "__getitem__": lambda loss, target: target.boxes[loss[None].long() * 0],
    "index_put": lambda loss, target: loss.new_zeros(4).index_put((torch.arange(4),), target.boxes.new_ones(4)),
    "NumPy": lambda loss, target: loss.detach().numpy(),
}


@pytest.mark.parametrize("mix_up", MIX_UPS)
@pytest.mark.parametrize("case", ["yolov8-fused"], indirect=True)
def test_that_check_fails_a_detector_that_mixes_devices_up(mix_up, case, monkeypatch):
    kind = type(case.model.module)
    sound = kind.losses

    def mixed_up(self, images, targets, *rest):
        losses, nodes = sound(self, images, targets, *rest)
        MIX_UPS[mix_up](total(losses), targets[0])
        return losses, nodes

    monkeypatch.setattr(kind, "losses", mixed_up)
    case.model.detector(CPU).loss(*case.batch())
    with pytest.raises(DeviceMixUpError, match=mix_up):
        run_on_a_fake_gpu(case, case.model)


@every_design
def test_it_adapts_with_the_relation_graph_into_a_file_for_its_library(case, unmeasured, frames, tmp_path):
    run = adapt(case.path, frames, runs=tmp_path, recipe=SHORT, device="cpu")
    [losses] = run.record.epoch_losses
    assert losses["graph_distillation"] > 0
    before, after = case.expected(case.native), case.expected(case.native, run.model)
    assert not torch.allclose(before.scores[:4], after.scores[:4], atol=1e-6, rtol=0)
    assert_agree(predicted(load_model(run.model), case.native), after)


@over("yolo26-nms-free", "detr", "ssdlite")
def test_it_exports_four_tensors_with_the_librarys_own_class_ids(case, unmeasured, cli):
    shown = picture(ODD_SIZE)
    shown.save("frame.png")
    [file] = cli("export", "--model", case.path, "--images", "frame.png", "--out", "out")["files"]
    assert file["parity"]["status"] == "passed"
    session = onnxruntime.InferenceSession(file["path"])
    assert [each.name for each in session.get_outputs()] == ["boxes", "scores", "labels", "count"]
    assert not {"If", "Loop", "NonZero", "NonMaxSuppression"} & {
        each.op_type for each in onnx.load(file["path"]).graph.node
    }
    *rows, [count] = session.run(None, {"image": np.array(shown)[None]})
    exported = as_detections([each[0, :count] for each in rows], first_label=0)
    assert_agree(
        exported, as_detections(case.library.library_predictions(case.path, shown), 0), case.model.resizes_in_bytes
    )
    assert json.loads(Path("out/model.onnx.json").read_text())["classes"][-2:] == ["person", "car"]


@one_of_each_library
def test_the_default_recipe_keeps_to_a_budget_and_resumes(case, cli, starve, monkeypatch):
    write_scenes(Path("cam"), 36, seed=3, labelled=False)
    after_step = MeanTeacher.after_step
    command = ("adapt", "--model", case.path, "--images", "cam", "--epochs", "1", "--device", "cpu", "--resume")
    smallest = cli(*command, "--memory-budget", "10MB", expect=4)["smallest_budget_bytes"]
    command += ("--memory-budget", smallest + 600_000_000)  # a tight one is slow
    with monkeypatch.context() as patch:
        patch.setattr(MeanTeacher, "after_step", lambda *arguments: (after_step(*arguments), starve(1)))
        cli(*command, expect=75)
    answer = cli(*command)
    assert (answer["run"], answer["resumed_from_step"]) == ("runs/0001", 1)
    assert answer["verdict"] in ("adapted", "kept-source") and answer["peak_memory_bytes"] < command[-1]
    assert "data:image/" in Path(answer["report"]).read_text()
    assert len(case.expected(case.native, Path(answer["model"]))) > 3


@one_of_each_library
def test_it_trains_on_labels_with_a_new_class(case, unmeasured, cli, frames):
    labels = json.loads(frames.with_suffix(".json").read_text())
    labels["categories"].append({"id": 3, "name": "van"})
    labels["annotations"][0]["category_id"] = 3
    Path("labels.json").write_text(json.dumps(labels))
    answer = cli("train", "--model", case.path, "--images", frames, "--labels", "labels.json", "--epochs", "1")
    trained = load_model(answer["model"])
    assert trained.spec.classes[1:] == ("person", "car", "van")
    old, new = case.model.tensors(), trained.tensors()
    assert any(new[key].shape != old[key].shape for key in old)
    assert any(new[key].shape == old[key].shape and not new[key].equal(old[key]) for key in old)
    theirs, ours = case.expected(case.native, Path(answer["model"])), trained.stock(CPU)(pil_to_tensor(case.native))
    torch.testing.assert_close(ours.scores[:4], theirs.scores[:4], atol=1e-3, rtol=0)


@one_of_each_library
def test_it_goes_into_service_and_back_out(case, unmeasured, cli, frames):
    result = adapt(case.path, frames, recipe=SHORT, device="cpu").model
    [file] = cli("export", "--precision", "fp16")["files"]
    assert file["parity"]["status"] == "passed"
    assert len(build_with_rtx(Path(file["path"]).read_bytes())) > 0

    assert cli("eval", "--model", result, *labelled(frames))["AP50_per_class"].keys() == {"person", "car"}
    case.native.save("frame.png")
    cli("predict", "--model", result, "--images", "frame.png", "--out", "seen")
    rows = json.loads(Path("seen/detections.json").read_text())
    ids = case.expected(case.native, result).labels - case.model.spec.first_label
    assert [row["category_id"] for row in rows[:4]] == ids[:4].tolist()
    assert [row["provider"] for row in cli("bench", "--calls", "1", "--device", "cpu")["results"]] == [
        "torch-cpu",
        "CPUExecutionProvider",
    ]

    assert cli("promote", "--force")["changed"]
    assert cli("rollback")["current"] == "runs/shipped"
    served = Path("runs/current", result.name)
    assert_agree(case.expected(case.native, served), case.expected(case.native))
    assert not same_weights(load_model(served).tensors(), load_model(result).tensors())
    assert Path("runs/current", Path(file["path"]).name).exists()


@pytest.mark.gpu
@pytest.mark.parametrize("case", EVERY, indirect=True)
def test_it_learns_and_predicts_on_a_real_gpu(case, tmp_path):
    cuda, (images, targets) = torch.device("cuda"), case.batch()
    on_cpu = total(case.model.detector(CPU).loss(images, targets))
    on_gpu = total(case.model.detector(cuda).loss([image.to(cuda) for image in images], targets))
    assert float(on_gpu) == pytest.approx(float(on_cpu), rel=0.2)

    write_scenes(tmp_path / "frames", 6, seed=5)
    run = adapt(case.path, tmp_path / "frames", runs=tmp_path / "runs", recipe=SHORT, device="cuda")
    result = load_model(run.model)
    assert run.record.peak_cuda_bytes > 0 and not same_weights(result.tensors(), case.model.tensors())
    found = result.stock(cuda)(images[0].mul(255).byte())
    assert len(found) and found.boxes.device == CPU

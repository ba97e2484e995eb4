"""Run these on your own device with `pytest -m gpu`."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import edge_sfda_export
from edge_sfda import adapt, train
from edge_sfda.adaptation.mean_teacher import MeanTeacher, TrainingSet, self_train
from edge_sfda.adaptation.recipes import DEFAULT, PAPER
from edge_sfda.data.frames.collection import Frames
from edge_sfda.errors import DoesNotFitError
from edge_sfda.models.registry import load_model
from edge_sfda.models.torchvision.faster_rcnn import stages
from edge_sfda_export import export
from edge_sfda_export.runners.engine_runner import DTYPES, EngineRunner
from helpers import ARCHS, CPU, FCOS_RESNET, MOBILE, RESNET, run_context, scene

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")


@pytest.mark.parametrize("arch", [MOBILE, RESNET])
@pytest.mark.parametrize("few_anchors", [0, 10**6])
def test_mixed_precision_losses_are_close_to_the_cpus(arch, few_anchors, random_models, frames, monkeypatch):
    monkeypatch.setattr(stages, "FEW_ANCHORS", few_anchors)
    totals = []
    for device in (CPU, CUDA):
        torch.manual_seed(0)
        objective = MeanTeacher(load_model(random_models(arch)), [], PAPER, run_context(device))
        [example] = objective.labeller.label({0: scene().to(device)}, epoch=0)
        totals.append(sum(objective.losses([replace(example, image=example.image / 255)]).values()).item())
    assert totals[1] == pytest.approx(totals[0], rel=0.1)


@pytest.mark.parametrize("arch", ARCHS)
def test_both_recipes_train_on_cuda(arch, random_models, frames, tmp_path):
    source, folder = load_model(random_models(arch)), Frames(frames)
    run = adapt(random_models(arch), frames, runs=tmp_path, recipe="paper", epochs=2, device="cuda")
    assert run.record.peak_cuda_bytes > 0
    compact = source.arranged(CUDA, compact=True)
    key = "backbone.fpn.layer_blocks.0.0.weight"
    for result in (
        load_model(run.model),
        self_train(compact, [TrainingSet.whole(folder)], DEFAULT, run_context(CUDA))[0],
    ):
        assert result.weights[key].isfinite().all() and not torch.equal(result.weights[key].cpu(), source.weights[key])


@pytest.mark.parametrize("arch", [MOBILE, RESNET])
def test_the_smallest_budget_is_kept_on_cuda(arch, random_models, frames, tmp_path):
    settings = {"runs": tmp_path, "recipe": "paper", "epochs": 2, "device": "cuda"}
    with pytest.raises(DoesNotFitError) as refusal:
        adapt(random_models(arch), frames, memory_budget="10MB", **settings)
    smallest = refusal.value.smallest_budget_bytes
    del refusal  # its traceback holds the model
    record = adapt(random_models(arch), frames, memory_budget=smallest, **settings).record
    assert record.peak_memory_bytes + record.peak_cuda_bytes <= smallest


def test_training_from_scratch_on_cuda_lowers_the_loss(frames, tmp_path):
    losses = train(frames, frames.with_suffix(".json"), runs=tmp_path, epochs=20, device="cuda").record.epoch_losses
    assert losses[-1]["objectness"] < losses[0]["objectness"] / 2


@pytest.mark.parametrize("arch", [MOBILE, FCOS_RESNET])
def test_sigmas_losses_on_cuda_are_close_to_the_cpus(arch, random_models, frames, tmp_path):
    settings = {"model": random_models(arch), "method": "sigma", "target_images": frames, "epochs": 1, "runs": tmp_path}
    cpu, cuda = (
        train(frames, frames.with_suffix(".json"), device=device, **settings).record.epoch_losses[0]
        for device in ("cpu", "cuda")
    )
    assert cuda.keys() == cpu.keys() and sum(cuda.values()) == pytest.approx(sum(cpu.values()), rel=0.2)


@pytest.mark.parametrize("precision", [None, "fp32", "fp16", "int8"])
def test_a_real_engine_passes_parity_and_can_be_timed(precision, demo, tmp_path):
    pytest.importorskip("tensorrt")
    *_, engine = export(runs=demo / "runs", out=tmp_path, trt=True, precision=precision, device="cuda").files
    assert (engine.precision, engine.parity.status) == (precision or "fp16", "passed")
    [row] = edge_sfda_export.bench([engine.path], demo / "test-fog", device="cuda")
    assert row.provider.startswith("tensorrt") and row.median_ms > 0


def test_the_engine_runner_moves_data_through_the_addresses_and_stream_that_it_gives(tmp_path):
    """A stand-in for TensorRT, which like the real one sees only raw pointers."""
    shapes = {"image": (1, 96, 160, 3), "boxes": (1, 100, 4), "scores": (1, 100), "labels": (1, 100), "count": (1,)}
    tensors = {}

    def bind(name, address):
        layout = torch.empty(shapes[name], dtype=DTYPES[name]).numpy().__array_interface__
        memory = SimpleNamespace(__cuda_array_interface__=layout | {"data": (address, False), "version": 2})
        tensors[name] = torch.as_tensor(memory, device="cuda")

    def execute(stream):
        with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
            torch.cuda._sleep(10**7)  # so that reading too early would show
            tensors["scores"].copy_(tensors["image"].flatten()[:100])
            tensors["count"].fill_(6)
        return True

    context = SimpleNamespace(set_tensor_address=bind, execute_async_v3=execute)
    engine = SimpleNamespace(create_execution_context=lambda: context, get_tensor_shape=shapes.get)
    runtime = SimpleNamespace(deserialize_cuda_engine=lambda _: engine)
    (tmp_path / "model.engine").touch()
    trt = mock.Mock(__version__="0", ILogger=object, Runtime=lambda _: runtime)
    with EngineRunner(tmp_path / "model.engine", mock.Mock(classes=(), has_background=True), trt) as runner:
        found = [runner.infer(scene(seed)) for seed in (0, 1)]
    assert [each.scores.tolist() for each in found] == [scene(seed)[:, 0, :2].T.flatten().tolist() for seed in (0, 1)]

"""The runner for each kind of model file."""

import logging
from pathlib import Path

import torch

from edge_sfda import optional
from edge_sfda.device.cuda_provider import has_cuda_provider
from edge_sfda.device.select import select_device
from edge_sfda.errors import InputError, MissingDependencyError
from edge_sfda.evaluation.runner import Runner, TorchRunner
from edge_sfda.models.class_names import complete_classes, renamed_classes
from edge_sfda.models.registry import load_model
from edge_sfda.models.spec import NO_OPTIONS, ModelOptions
from edge_sfda_export.manifest import read_manifest, why_stale
from edge_sfda_export.runners.engine_runner import REBUILD, EngineRunner, this_platform
from edge_sfda_export.runners.onnx_runner import OnnxRunner, open_session
from edge_sfda_export.runners.yolo_runner import YoloRunner, is_from_ultralytics

log = logging.getLogger(__name__)


def open_runner(model: str | Path, options: ModelOptions = NO_OPTIONS, device: str = "auto") -> Runner:
    """Open an `.onnx` file, an `.engine` file, or anything that `adapt` takes as a model."""
    path, hardware = Path(model), select_device(device)
    kind = path.suffix.lower()
    if kind not in (".onnx", ".engine"):
        return TorchRunner(load_model(model, options), hardware)
    if not path.is_file():
        raise InputError(f"The model {path} does not exist. `edge-sfda export` writes it.")
    runner = _open_onnx(path, options, hardware, device == "auto") if kind == ".onnx" else _open_engine(path, hardware)
    if runner.first_label:
        runner.classes = renamed_classes(options.classes, runner.classes, str(path))
    elif options.classes:
        runner.classes = complete_classes(options.classes, len(runner.classes), str(path), before=runner.classes)
    runner.pixel_range = options.pixel_range or runner.pixel_range
    return runner


def _open_onnx(path: Path, options: ModelOptions, device: torch.device, any_device: bool) -> Runner:
    if any_device and device.type == "cuda" and not has_cuda_provider():
        log.warning("ONNX Runtime cannot use the GPU, so %s runs on the CPU. See `edge-sfda doctor`.", path)
        device = torch.device("cpu")
    session = open_session(path, device)
    return (
        YoloRunner(session, path, options)
        if is_from_ultralytics(session)
        else OnnxRunner(path, device, session=session)
    )


def _open_engine(path: Path, device: torch.device) -> Runner:
    if device.type != "cuda":
        raise MissingDependencyError(f"{path} is a TensorRT engine, which runs only on a CUDA device.")
    trt, manifest = optional.tensorrt(), read_manifest(path)
    if cause := why_stale(path, manifest, this_platform(trt)):
        raise InputError(f"{path} is stale: {cause}. {REBUILD}")
    return EngineRunner(path, manifest, trt)

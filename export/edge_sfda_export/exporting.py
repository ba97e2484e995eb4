"""The export job: draft and check every file, and only then put any in place."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch

from edge_sfda import optional
from edge_sfda.data.frames.collection import Frames, Sources
from edge_sfda.device.memory import PeakMemory
from edge_sfda.device.select import select_device
from edge_sfda.device.threads import sharing_cores_through
from edge_sfda.errors import CheckFailedError, InputError, MissingDependencyError
from edge_sfda.files import sha256
from edge_sfda.memory.allocator import host_allocator, release_unused
from edge_sfda.memory.budget import Budget, first_to_die, parse_budget
from edge_sfda.memory.probe import META
from edge_sfda.models.interface import ExportableDetector, ExportOptions
from edge_sfda.models.model import Model
from edge_sfda.models.registry import load_model
from edge_sfda.models.spec import NO_OPTIONS, ModelOptions
from edge_sfda.progress import Progress, silent, tracked
from edge_sfda.runs.workspace import Workspace, model_of
from edge_sfda_export.artifacts import Artifact, ArtifactBuilder
from edge_sfda_export.camera import Camera, frames_for
from edge_sfda_export.file_names import TIMING_CACHE_FILE, FileNames
from edge_sfda_export.memory_need import require_room
from edge_sfda_export.parity import TOLERANCES, Parity, Precision
from edge_sfda_export.proposals import fit_proposals
from edge_sfda_export.publishing import publish

log = logging.getLogger(__name__)

LAYOUTS = ("plain", "triton")
SLOW_AT_FP16 = (6, 1)  # a compute capability; all others since 5.3 are fast


@dataclass(frozen=True)
class ExportedFile:
    path: Path
    precision: Precision
    parity: Parity


@dataclass(frozen=True)
class Export:
    run: Path | None
    frame_width: int
    frame_height: int
    proposals: int
    files: list[ExportedFile]
    triton_repository: Path | None


def export(
    model: str | Path | None = None,
    images: Sources | None = None,
    out: str | Path | None = None,
    *,
    runs: str | Path = "runs",
    trt: bool = False,
    precision: str | None = None,
    proposals: int | str | None = None,
    layout: str = "plain",
    memory_budget: str | int | None = None,
    options: ModelOptions = NO_OPTIONS,
    device: str = "auto",
    progress: Progress = silent,
) -> Export:
    """Export the latest run of the workspace `runs`, or `model` for the frames under `images`, into `out`.

    Without a `precision`, the ONNX file is fp32, and an engine is fp16 if the GPU has that and it passes parity.
    """
    _require_known(precision, proposals, layout)
    main = cast(Precision, precision or "fp32")
    asked, hardware = parse_budget(memory_budget), select_device(device)
    with ExitStack() as stack:
        run = None
        if model is None:
            run = stack.enter_context(Workspace(Path(runs)).holding_latest())
            log.info("Exporting the run %s.", run)
            model, out = model_of(run), out or run
        frames = Frames(images) if images else frames_for(run) if run else None
        if frames is None or out is None:
            raise InputError("With --model, also give --images (frames from the camera) and --out (a folder).")
        names = FileNames(Path(out), main)
        optional.onnxruntime()  # without it nothing could be checked, so fail before the slow part
        stack.enter_context(first_to_die())
        progress = stack.enter_context(sharing_cores_through(progress))
        stack.enter_context(host_allocator(release="large"))
        for_gpu = trt or main == "fp16"
        used = hardware if for_gpu or proposals == "fit" else torch.device("cpu")
        budget = Budget(asked, used, stack.enter_context(PeakMemory()), resumable=False)

        def watched(stage: str, done: int, total: int) -> None:
            if not done:
                release_unused()
            budget.check()
            progress(stage, done, total)

        source = load_model(model, options)
        if not isinstance(source.detector(META), ExportableDetector):
            raise InputError(f"{model} is a {source.spec.arch}, whose family does not support export.")
        source = source.with_spec(pixel_range=frames.fix_range(source.spec.pixel_range))
        camera = Camera(frames, calibrating=precision == "int8" or proposals == "fit")
        try_fp16 = trt and precision is None and _has_fast_fp16(hardware)
        coarsest: Precision = "fp16" if try_fp16 else main
        pass_bytes = require_room(source, camera.size, coarsest, budget)
        count, stock_count = _proposal_counts(source, proposals, camera, hardware, watched)
        builder = ArtifactBuilder(
            source,
            sha256(Path(model)) if Path(model).exists() else None,
            camera,
            coarsest,
            ExportOptions(
                count or None, skip_empty=proposals == "fit" and not for_gpu
            ),  # a GPU would wait at each branch
            count < stock_count,
            pass_bytes,
            hardware,
            budget,
            watched,
        )
        names.folder.mkdir(parents=True, exist_ok=True)
        artifacts = [builder.onnx(names.main, main, last=not try_fp16)]
        if trt:
            timing_cache = (Path(runs) if run else names.folder) / TIMING_CACHE_FILE
            try:
                artifacts += _engine_artifacts(builder, artifacts[0], names, timing_cache, try_fp16)
            except MissingDependencyError as error:
                publish(artifacts, layout="plain")
                raise MissingDependencyError(f"Wrote {names.main}, but no engine. {error}") from error
        repository = publish(artifacts, layout)
    files = [
        ExportedFile(artifact.path, artifact.manifest.precision, artifact.manifest.parity) for artifact in artifacts
    ]
    return Export(run, camera.size[1], camera.size[0], count, files, repository)


def _require_known(precision: str | None, proposals: object, layout: str) -> None:
    if precision is not None and precision not in TOLERANCES:
        raise InputError(f"Unknown precision {precision!r}. Choose from {', '.join(TOLERANCES)}.")
    if layout not in LAYOUTS:
        raise InputError(f"Unknown layout {layout!r}. Choose from {', '.join(LAYOUTS)}.")
    if proposals not in (None, "fit") and not (isinstance(proposals, int) and proposals > 0):
        raise InputError(f"--proposals must be a count of at least 1, or fit, not {proposals}.")


def _proposal_counts(
    model: Model, asked: int | str | None, camera: Camera, device: torch.device, progress: Progress
) -> tuple[int, int]:
    """The graph's, and the stock model's."""
    detector = model.detector(device if asked == "fit" else torch.device("cpu"))
    assert isinstance(detector, ExportableDetector)
    stock = detector.stock_regions
    if isinstance(asked, int) and not stock:
        raise InputError(f"--proposals does not apply to a {model.spec.arch}.")
    if isinstance(asked, int) and asked > stock:
        raise InputError(f"--proposals {asked} is more than the {stock} that {model.spec.arch} uses.")
    if asked == "fit" and stock:
        paths = camera.calibration_paths
        return fit_proposals(detector, tracked(camera.frames(paths), len(paths), "Fitting proposals", progress)), stock
    return asked if isinstance(asked, int) else stock, stock


def _has_fast_fp16(device: torch.device) -> bool:
    return device.type == "cuda" and (5, 3) <= torch.cuda.get_device_capability() != SLOW_AT_FP16


def _engine_artifacts(
    builder: ArtifactBuilder, main: Artifact, names: FileNames, cache: Path, try_fp16: bool
) -> list[Artifact]:
    optional.tensorrt()
    if try_fp16:
        try:
            half = builder.onnx(names.onnx("fp16"), "fp16")
            return [half, builder.engine(names.engine, half, cache)]
        except CheckFailedError as error:
            log.warning("Falling back to fp32. In fp16, %s", error)
    return [builder.engine(names.engine, main, cache)]

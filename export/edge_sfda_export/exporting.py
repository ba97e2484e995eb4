"""The export job: write each file, check it against PyTorch, and only then put it in place."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch

from edge_sfda.data.frames import FrameFolder, spread
from edge_sfda.detectors.model import Model, load_model
from edge_sfda.detectors.spec import NO_OPTIONS, ModelOptions
from edge_sfda.device.select import select_device
from edge_sfda.errors import CheckFailedError, InputError, MissingDependencyError
from edge_sfda.evaluation.runner import Runner, TorchRunner
from edge_sfda.files import replacing, sha256
from edge_sfda.progress import Progress, silent
from edge_sfda.runs.workspace import MODEL_FILE, SAMPLE_FOLDER, Workspace
from edge_sfda.structures import Size, size_of
from edge_sfda_export import optional
from edge_sfda_export.engine_build import build_engine
from edge_sfda_export.engine_runner import EngineRunner
from edge_sfda_export.manifest import Manifest, write_manifest
from edge_sfda_export.onnx_graph import build_onnx
from edge_sfda_export.onnx_runner import OnnxRunner
from edge_sfda_export.parity import Parity, check_parity, collect_references

log = logging.getLogger(__name__)

ONNX_FILE, ENGINE_FILE = "model.onnx", "model.engine"
FRAMES_SEARCHED = 64
CPU = torch.device("cpu")


@dataclass(frozen=True)
class ExportedFile:
    path: Path
    parity: Parity


@dataclass(frozen=True)
class Export:
    run: Path | None
    frame_width: int
    frame_height: int
    files: list[ExportedFile]


def export(
    model: str | Path | None = None,
    images: str | Path | None = None,
    out: str | Path | None = None,
    *,
    runs: str | Path = "runs",
    trt: bool = False,
    options: ModelOptions = NO_OPTIONS,
    device: str = "auto",
    progress: Progress = silent,
) -> Export:
    """Export the latest run of the workspace `runs`, or `model` for the frames under `images`, into `out`."""
    hardware = select_device(device)
    with ExitStack() as stack:
        run = None
        if model is None:
            run = stack.enter_context(Workspace(Path(runs)).holding_latest())
            log.info("Exporting the run %s.", run)
            model, images, out = run / MODEL_FILE, images or run / SAMPLE_FOLDER, out or run
        if images is None or out is None:
            raise InputError("With --model, also give --images (frames from the camera) and --out (a folder).")
        onnx_file = Path(out) if Path(out).suffix == ".onnx" else Path(out) / ONNX_FILE
        optional.onnxruntime()  # without it nothing could be checked, so fail before the slow part
        exporter = _Exporter(load_model(model, options), FrameFolder(Path(images)), progress)
        files = [exporter.write_onnx(onnx_file)]
        if trt:
            files.append(exporter.write_engine(onnx_file, hardware))
    return Export(run, exporter.size[1], exporter.size[0], files)


class _Exporter:
    def __init__(self, model: Model, frames: FrameFolder, progress: Progress) -> None:
        self.model, self.progress = model, progress
        paths = spread(frames.paths, FRAMES_SEARCHED)
        self.size = _camera_size(frames, paths)
        progress("Running PyTorch", 0, 1)
        with TorchRunner(model, CPU) as reference:
            self.references = collect_references(reference, frames, paths, self.size)

    def write_onnx(self, path: Path) -> ExportedFile:
        self.progress("Writing ONNX", 0, 1)
        path.parent.mkdir(parents=True, exist_ok=True)
        return self._publish(path, build_onnx(self.model, self.size), lambda draft: OnnxRunner(draft, CPU))

    def write_engine(self, onnx_file: Path, device: torch.device) -> ExportedFile:
        self.progress("Building the engine", 0, 1)
        try:
            trt = optional.tensorrt()
            engine = build_engine(onnx_file, trt)
        except MissingDependencyError as error:
            raise MissingDependencyError(f"Wrote {onnx_file}, but no engine. {error}") from error
        path = onnx_file.with_suffix(Path(ENGINE_FILE).suffix)
        if device.type != "cuda":
            return self._publish(path, engine, None)
        return self._publish(path, engine, lambda draft: EngineRunner(draft, self.model.spec.classes, trt))

    def _publish(self, path: Path, content: bytes, open_draft: Callable[[Path], Runner] | None) -> ExportedFile:
        self.progress(f"Checking {path.name}", 0, 1)
        with replacing(path) as draft:
            draft.write_bytes(content)
            parity = Parity("not-run", "it was built but not executed, which needs a CUDA device")
            if open_draft:
                with open_draft(draft) as runner:
                    parity = check_parity(runner, self.references)
            if parity.status == "failed":
                raise CheckFailedError(f"{path} was not written, because it fails its check: {parity.detail}.")
        height, width = self.size
        classes = self.model.spec.classes
        write_manifest(
            path,
            Manifest(sha256=sha256(path), classes=classes, frame_width=width, frame_height=height, parity=parity),
        )
        return ExportedFile(path, parity)


def _camera_size(frames: FrameFolder, paths: list[Path]) -> Size:
    sizes = Counter(size_of(frame) for _, frame in frames.stream(paths))
    if not sizes:
        raise InputError(f"None of the frames sampled from {frames.folder} is readable.")
    [((height, width), _)] = sizes.most_common(1)
    if len(sizes) > 1:
        log.warning(
            "The frames in %s differ in size. Exporting for the commonest, %d×%d.",
            frames.folder,
            width,
            height,
        )
    return height, width

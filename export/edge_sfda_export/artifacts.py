"""Making each exported file in memory, and checking it against PyTorch."""

from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from pathlib import Path

import torch

from edge_sfda import optional
from edge_sfda.device.cuda_provider import has_cuda_provider
from edge_sfda.errors import CheckFailedError
from edge_sfda.evaluation.runner import Runner, TorchRunner
from edge_sfda.memory.allocator import release_unused
from edge_sfda.memory.budget import Budget
from edge_sfda.memory.probe import META
from edge_sfda.models.interface import ExportOptions
from edge_sfda.models.model import Model
from edge_sfda.progress import Progress
from edge_sfda.runs.record import versions
from edge_sfda_export.camera import Camera
from edge_sfda_export.manifest import Manifest
from edge_sfda_export.memory_need import CUDA_PROVIDER_BYTES, gpu_arena_bytes
from edge_sfda_export.onnx.branching import with_branches
from edge_sfda_export.onnx.calibration import measure_peaks
from edge_sfda_export.onnx.graph import Graph, trace
from edge_sfda_export.onnx.half_precision import LARGEST_SAFE, to_fp16
from edge_sfda_export.onnx.sensitivity import quantise
from edge_sfda_export.parity import (
    TOLERANCES,
    Parity,
    Precision,
    Tolerance,
    check_parity,
    collect_references,
)
from edge_sfda_export.runners.engine_runner import EngineRunner, this_platform
from edge_sfda_export.runners.onnx_runner import OnnxRunner
from edge_sfda_export.tensorrt.build import build_engine
from edge_sfda_export.tensors import layouts

CPU = torch.device("cpu")
RANGE_FRAMES = 4


@dataclass(frozen=True)
class Artifact:
    path: Path  # that it is meant for
    content: bytes
    manifest: Manifest


@dataclass
class ArtifactBuilder:
    """Its artifacts have not failed their check. One that does raises CheckFailedError."""

    model: Model
    model_sha256: str | None
    camera: Camera
    precision: Precision  # the coarsest that will be asked for
    export_options: ExportOptions
    trimmed: bool  # to fewer proposals than the stock model has
    pass_bytes: int
    device: torch.device
    budget: Budget
    progress: Progress

    def __post_init__(self) -> None:
        self.progress("Running PyTorch", 0, 1)
        size = self.camera.size
        self._rounded = self.model.resizes_in_bytes and self.model.detector(META).input_size(size) != size
        with TorchRunner(self.model, CPU) as runner:
            frames = self.camera.frames(self.camera.check_paths)
            self._references = collect_references(runner, frames, self._tolerance(self.precision))

    def onnx(self, path: Path, precision: Precision, last: bool = True) -> Artifact:
        """The `last` one frees the graph, and empties the model, before its check."""
        graph = self._graph
        proto, sensitive = graph.proto, tuple[str, ...]()
        if precision == "fp16":
            self._require_room_in_fp16(path)
            proto = to_fp16(graph)
        elif precision == "int8":
            smoothed = self._trace(smooth_pooling=True) if graph.can_pool_smoothly else None
            proto, graph, sensitive = quantise(graph, smoothed, self.camera, self.progress)
        content = with_branches(proto, graph.flags).SerializeToString()
        inputs, outputs = layouts(proto.graph.input), layouts(proto.graph.output)
        smooth_pooling = graph is not self._graph
        arena = gpu_arena_bytes(self.pass_bytes, len(content))
        del proto, graph
        if last:
            del self._graph
            self.model.release()
        release_unused()
        manifest = Manifest(
            sha256=sha256(content).hexdigest(),
            model_sha256=self.model_sha256,
            classes=self.model.spec.classes[self.model.spec.first_label :],
            has_background=not self.model.spec.first_label,
            frame_width=self.camera.size[1],
            frame_height=self.camera.size[0],
            pixel_range=self.model.spec.pixel_range,
            inputs=inputs,
            outputs=outputs,
            precision=precision,
            proposals=self.export_options.proposals,
            smooth_pooling=smooth_pooling,
            sensitive_layers=sensitive,
            parity=self._check_onnx(path, content, precision, arena),
            versions=versions(),
        )
        return Artifact(path, content, manifest)

    def engine(self, path: Path, source: Artifact, timing_cache: Path) -> Artifact:
        trt, on_gpu = optional.tensorrt(), self.device.type == "cuda"
        self.progress("Building the engine", 0, 1)
        content = build_engine(source.content, trt, self.budget, timing_cache if on_gpu else None, self.progress)
        parity = Parity("not-run", "it was built but not executed, which needs a CUDA device")
        if on_gpu:
            runner = EngineRunner(content, source.manifest, trt)
            with self.budget.counting(runner.gpu_bytes()):
                parity = self._check(path, runner, source.manifest.precision)
        manifest = replace(
            source.manifest,
            sha256=sha256(content).hexdigest(),
            parity=parity,
            onnx_file=source.path.name,
            onnx_sha256=source.manifest.sha256,
            platform=this_platform(trt),
        )
        return Artifact(path, content, manifest)

    @cached_property
    def _graph(self) -> Graph:
        return self._trace(smooth_pooling=False)

    def _trace(self, smooth_pooling: bool) -> Graph:
        self.progress("Writing ONNX", 0, 1)
        return trace(self.model, self.camera.size, replace(self.export_options, smooth_pooling=smooth_pooling))

    def _tolerance(self, precision: Precision) -> Tolerance:
        tolerance = TOLERANCES[precision].with_rounded_frames() if self._rounded else TOLERANCES[precision]
        return tolerance.with_fewer_proposals() if self.trimmed else tolerance

    def _check_onnx(self, path: Path, content: bytes, precision: Precision, arena: int) -> Parity:
        """A CPU computes float16 layers in float32, which hides some rounding, so a GPU that has room takes those."""
        on_gpu = arena + CUDA_PROVIDER_BYTES
        if precision == "fp16" and self.device.type == "cuda" and self.budget.left() > on_gpu and has_cuda_provider():
            with self.budget.counting(on_gpu):
                runner = OnnxRunner(content, self.device, lean=True, gpu_limit=arena)
                return self._check(path, runner, precision)
        return self._check(path, OnnxRunner(content, CPU, lean=True), precision)

    def _check(self, path: Path, runner: Runner, precision: Precision) -> Parity:
        self.progress(f"Checking {path.name}", 0, 1)
        with runner:
            parity = check_parity(runner, self._references, self._tolerance(precision))
        if parity.status == "failed":
            hint = " Allow more --proposals." if self.trimmed else ""
            raise CheckFailedError(f"{path} fails its check: {parity.detail}.{hint}")
        return parity

    def _require_room_in_fp16(self, path: Path) -> None:
        frames = (reference.frame for reference in self._references[:RANGE_FRAMES])
        if not self._references:  # every frame is blank
            frames = (torch.zeros(3, *size, dtype=torch.uint8) for size in [self.camera.size])
        peak = max(measure_peaks(self._graph.proto, self._graph.hidden_layers, frames).values())
        if peak > LARGEST_SAFE:
            raise CheckFailedError(
                f"{path} fails its check: activations reach {peak:.0f}, too near the end of float16."
            )

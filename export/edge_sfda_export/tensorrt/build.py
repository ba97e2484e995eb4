"""Building a TensorRT engine. One call sequence serves TensorRT 10.3, 10.16 and 11."""

from pathlib import Path
from types import ModuleType
from typing import Any

from edge_sfda.errors import DoesNotFitError, EdgeSfdaError, MissingDependencyError
from edge_sfda.files import replacing
from edge_sfda.memory.budget import Budget, gigabytes
from edge_sfda.progress import Progress, silent
from edge_sfda_export.tensorrt.log import trt_logger

# The builder's resident memory takes the rest.
WORKSPACE_SHARE = 0.5
SMALLEST_WORKSPACE = 64_000_000
BUILDER_KERNEL_BYTES, GPU_WEIGHT_COPIES = 200_000_000, 2  # allowances, which no device has measured


def build_engine(
    onnx_model: bytes, trt: ModuleType, budget: Budget, timing_cache: Path | None = None, progress: Progress = silent
) -> bytes:
    """`trt` is the TensorRT module. The ONNX model sets every type, so no precision flag is needed."""
    logger = trt_logger(trt)
    try:
        builder = trt.Builder(logger)
    except (TypeError, RuntimeError) as error:  # the bindings' way to say that CUDA did not start
        raise MissingDependencyError(f"TensorRT cannot start; it needs an NVIDIA GPU and driver ({error}).") from error
    strongly_typed = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = builder.create_network(0 if strongly_typed is None else 1 << int(strongly_typed))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(onnx_model):
        causes = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise EdgeSfdaError(f"TensorRT {trt.__version__} cannot read the ONNX graph: {causes}")

    config = builder.create_builder_config()
    beside_workspace = builder_gpu_bytes(len(onnx_model), budget)
    workspace = _workspace_bytes(budget, beside_workspace)
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace)
    config.clear_flag(trt.BuilderFlag.TF32)  # it would round the box arithmetic
    config.progress_monitor = monitor = _monitor(trt, budget, progress)
    if timing_cache:
        cache = config.create_timing_cache(timing_cache.read_bytes() if timing_cache.exists() else b"")
        if cache is None or not config.set_timing_cache(cache, False):  # damaged, or from another GPU or version
            cache = config.create_timing_cache(b"")
            config.set_timing_cache(cache, False)
    with budget.counting(beside_workspace and beside_workspace + workspace):  # without a GPU it is all resident
        engine = builder.build_serialized_network(network, config)
    if monitor.stopped_by:
        raise monitor.stopped_by
    if engine is None:
        raise EdgeSfdaError(f"TensorRT {trt.__version__} could not build the engine. Its log above says why.")
    if timing_cache:
        with replacing(timing_cache) as draft:
            draft.write_bytes(config.get_timing_cache().serialize())
    return bytes(engine)


def builder_gpu_bytes(model_bytes: int, budget: Budget) -> int:
    """What the builder holds on the GPU beside its workspace."""
    return BUILDER_KERNEL_BYTES + GPU_WEIGHT_COPIES * model_bytes if budget.device.type == "cuda" else 0


def _workspace_bytes(budget: Budget, beside_it: int) -> int:
    """TensorRT would take all the memory, and on a Jetson the camera pipeline lives there too."""
    workspace = int((budget.left() - beside_it) * WORKSPACE_SHARE)
    if workspace < SMALLEST_WORKSPACE:
        needed = budget.limit - budget.left() + beside_it + int(SMALLEST_WORKSPACE / WORKSPACE_SHARE)
        raise DoesNotFitError(
            f"Building the engine takes more than {gigabytes(needed)}, and {gigabytes(budget.limit)} is allowed. "
            "Free some memory, or raise --memory-budget."
        )
    return workspace


def _monitor(trt: ModuleType, budget: Budget, progress: Progress) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[name-defined]
        """TensorRT swallows exceptions, a signal's too, so each is kept to be raised once the build is cancelled."""

        def __init__(self) -> None:
            super().__init__()
            self.outer_phase, self.steps, self.done = "", 1, 0
            self.stopped_by: BaseException | None = None

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            if not parent_phase:
                self.outer_phase, self.steps, self.done = phase_name, num_steps, 0

        def step_complete(self, phase_name: str, step: int) -> bool:
            try:
                budget.check()
                self.done = step + 1 if phase_name == self.outer_phase else self.done
                progress("Building the engine", self.done + 1, self.steps + 1)
            except BaseException as error:
                self.stopped_by = error
            return self.stopped_by is None

        def phase_finish(self, phase_name: str) -> None:
            """Nothing to tidy."""

    return Monitor()

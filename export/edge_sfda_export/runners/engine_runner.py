"""A TensorRT engine behind the runner interface."""

from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from edge_sfda.errors import DoesNotFitError, EdgeSfdaError, InputError
from edge_sfda.evaluation.runner import Runner
from edge_sfda.structures import Detections
from edge_sfda_export.manifest import Manifest, Platform
from edge_sfda_export.tensorrt.log import trt_logger
from edge_sfda_export.tensors import INPUT, OUTPUTS, from_outputs, to_input

DTYPES = dict(
    zip((INPUT, *OUTPUTS), (torch.uint8, torch.float32, torch.float32, torch.int32, torch.int32), strict=True)
)


REBUILD = "Rebuild it on this device with `edge-sfda export --trt`."


def this_platform(trt: ModuleType) -> Platform:
    return Platform(trt.__version__, torch.cuda.get_device_name() if torch.cuda.is_available() else None)


class EngineRunner(Runner):
    def __init__(self, engine: Path | bytes, manifest: Manifest, trt: ModuleType) -> None:
        self.provider, self.pixel_range = f"tensorrt-{trt.__version__}", manifest.pixel_range
        self.name_classes(manifest.classes, manifest.has_background)
        # The context needs all three to stay alive.
        self._logger = trt_logger(trt)
        self._runtime = trt.Runtime(self._logger)
        content = engine.read_bytes() if isinstance(engine, Path) else engine
        self._engine, self._weight_bytes = self._runtime.deserialize_cuda_engine(content), len(content)
        if self._engine is None:
            name = engine if isinstance(engine, Path) else "The engine"
            raise InputError(f"{name} is damaged, or was built for another GPU or TensorRT version. {REBUILD}")
        self._context = self._engine.create_execution_context()
        if self._context is None:
            raise DoesNotFitError("TensorRT has no memory to run the engine in. Free some on the GPU.")
        self._stream = torch.cuda.Stream()
        self._on_gpu: dict[str, Tensor] = {}
        self._pinned: dict[str, Tensor] = {}
        for name, dtype in DTYPES.items():
            shape = tuple(self._engine.get_tensor_shape(name))
            self._on_gpu[name] = torch.empty(shape, dtype=dtype, device="cuda")
            self._pinned[name] = torch.empty(shape, dtype=dtype, pin_memory=True)
            self._context.set_tensor_address(name, self._on_gpu[name].data_ptr())
        _, height, width, _ = self._pinned[INPUT].shape
        self.frame_size = height, width

    def infer(self, frame: Tensor) -> Detections:
        self._pinned[INPUT].copy_(to_input(frame))
        with torch.cuda.stream(self._stream):
            self._on_gpu[INPUT].copy_(self._pinned[INPUT], non_blocking=True)
            if not self._context.execute_async_v3(self._stream.cuda_stream):
                raise EdgeSfdaError("TensorRT could not run the engine. Its log above says why.")
            for name in OUTPUTS:
                self._pinned[name].copy_(self._on_gpu[name], non_blocking=True)
        self._stream.synchronize()
        return from_outputs([self._pinned[name] for name in OUTPUTS], self.first_label)

    def gpu_bytes(self) -> int:
        buffers = sum(each.nbytes for each in self._on_gpu.values())
        return self._weight_bytes + self._engine.device_memory_size_v2 + buffers

    def close(self) -> None:
        del self._context, self._engine, self._runtime, self._on_gpu, self._pinned

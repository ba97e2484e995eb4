"""A TensorRT engine behind the runner interface."""

from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from edge_sfda.errors import EdgeSfdaError, InputError
from edge_sfda.evaluation.runner import Runner
from edge_sfda.structures import Detections
from edge_sfda_export.tensors import INPUT, OUTPUTS, from_outputs, to_input

DTYPES = dict(
    zip((INPUT, *OUTPUTS), (torch.uint8, torch.float32, torch.float32, torch.int32, torch.int32), strict=True)
)


class EngineRunner(Runner):
    def __init__(self, path: Path, classes: tuple[str, ...], trt: ModuleType) -> None:
        self.classes, self.provider = classes, f"tensorrt-{trt.__version__}"
        # The context needs all three to stay alive.
        self._logger = trt.Logger(trt.Logger.WARNING)
        self._runtime = trt.Runtime(self._logger)
        self._engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
        if self._engine is None:
            raise InputError(
                f"{path} is damaged, or was built for another GPU or TensorRT version. "
                "Rebuild it on this device with `edge-sfda export --trt`."
            )
        self._context = self._engine.create_execution_context()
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
        return from_outputs([self._pinned[name] for name in OUTPUTS])

    def close(self) -> None:
        del self._context, self._engine, self._runtime, self._on_gpu, self._pinned

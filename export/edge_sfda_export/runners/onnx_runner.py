"""ONNX Runtime behind the runner interface."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from edge_sfda import optional
from edge_sfda.device.cuda_provider import CUDA, has_cuda_provider
from edge_sfda.errors import InputError, MissingDependencyError
from edge_sfda.evaluation.runner import Runner
from edge_sfda.structures import Detections
from edge_sfda_export.onnx.graph import BACKGROUND_KEY, CLASSES_KEY, PIXEL_RANGE_KEY
from edge_sfda_export.tensors import INPUT, OUTPUTS, from_outputs, to_input

CPU = "CPUExecutionProvider"


def session_options(lean: bool) -> Any:
    """A `lean` session frees each tensor at once. That is slower, and suits a check under a memory budget."""
    options = optional.onnxruntime().SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()  # the free cores, and timings compare like with like
    options.enable_cpu_mem_arena = options.enable_mem_pattern = not lean
    return options


def open_session(model: Path | bytes, device: torch.device, lean: bool = False, gpu_limit: int | None = None) -> Any:
    runtime, on_gpu = optional.onnxruntime(), device.type == "cuda"
    limits = {"gpu_mem_limit": gpu_limit, "arena_extend_strategy": "kSameAsRequested"} if gpu_limit else {}
    providers = [(CUDA, {"use_tf32": 0, **limits}), CPU] if on_gpu and has_cuda_provider() else [CPU]
    try:
        content = str(model) if isinstance(model, Path) else model
        session = runtime.InferenceSession(content, session_options(lean), providers)
    except MemoryError:
        raise
    except Exception as error:  # its errors share no narrower base class
        raise InputError(f"Cannot load {_name(model)} as ONNX: {error}") from error
    if on_gpu and CUDA not in session.get_providers():
        raise MissingDependencyError(
            "ONNX Runtime cannot use the GPU. Install the onnxruntime-gpu built for this CUDA version, "
            "in place of onnxruntime, or pass --device cpu."
        )
    return session


def metadata_of(session: Any) -> dict[str, str]:
    return session.get_modelmeta().custom_metadata_map


class SessionRunner(Runner):
    def __init__(self, session: Any) -> None:
        self._session, self.provider = session, CUDA if CUDA in session.get_providers() else CPU

    def gpu_bytes(self) -> int | None:
        return None if self.provider == CUDA else 0

    def close(self) -> None:
        del self._session


class OnnxRunner(SessionRunner):
    """For the four tensors of our own export. `session` is the model's, if it is open already."""

    def __init__(
        self,
        model: Path | bytes,
        device: torch.device,
        lean: bool = False,
        gpu_limit: int | None = None,
        session: Any = None,
    ) -> None:
        super().__init__(session or open_session(model, device, lean, gpu_limit))
        metadata = metadata_of(self._session)
        if CLASSES_KEY not in metadata:
            raise InputError(
                f"{_name(model)} was not written by `edge-sfda export` or by Ultralytics, so its tensors are unknown. "
                "Give the checkpoint that it was exported from."
            )
        self.name_classes(json.loads(metadata[CLASSES_KEY]), json.loads(metadata.get(BACKGROUND_KEY, "true")))
        self.pixel_range = json.loads(metadata.get(PIXEL_RANGE_KEY, "null"))
        _, height, width, _ = self._session.get_inputs()[0].shape
        self.frame_size = height, width

    def infer(self, frame: Tensor) -> Detections:
        outputs = self._session.run(list(OUTPUTS), {INPUT: to_input(frame).numpy()})
        return from_outputs([torch.from_numpy(output) for output in outputs], self.first_label)


def _name(model: Path | bytes) -> str:
    return str(model) if isinstance(model, Path) else "the graph"

"""One interface for running a model, whichever kind of file it came from."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from edge_sfda.data.pixel_range import PixelRange
from edge_sfda.detectors.model import Model
from edge_sfda.errors import InputError
from edge_sfda.structures import Detections, Size, size_of

AnyRunner = TypeVar("AnyRunner", bound="Runner")


class Runner(ABC):
    """A frame on the CPU goes in, and detections on the CPU come out, so every call is synchronised."""

    classes: tuple[str, ...]
    provider: str  # what really does the computing
    frame_size: Size | None = None  # the only size that an exported file takes
    pixel_range: PixelRange | None = None

    @abstractmethod
    def infer(self, frame: Tensor) -> Detections:
        """Run on a frame that is known to fit."""

    @abstractmethod
    def close(self) -> None:
        """Free the model's memory."""

    def gpu_bytes(self) -> int | None:
        """What this model holds on the GPU, by its own library's count. None if that keeps none."""
        return 0

    def detect(self, frame: Tensor, path: Path) -> Detections:
        if self.frame_size and self.frame_size != size_of(frame):
            height, width = size_of(frame)
            raise InputError(
                f"{path} is {width}×{height}, but this model was exported for "
                f"{self.frame_size[1]}×{self.frame_size[0]} frames. Export it for that size, or use the .pth file."
            )
        return self.infer(frame)

    def __enter__(self: AnyRunner) -> AnyRunner:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class TorchRunner(Runner):
    """The stock torchvision model, eager and in float32."""

    PROVIDER = "torch"

    def __init__(self, model: Model, device: torch.device) -> None:
        self.classes, self.provider = model.spec.classes, f"{self.PROVIDER}-{device.type}"
        self.pixel_range = model.spec.pixel_range
        self._held_before = None
        if device.type == "cuda":
            torch.cuda.empty_cache()
            self._held_before = torch.cuda.memory_reserved()
        self._detect = model.stock(device)

    def gpu_bytes(self) -> int:
        return 0 if self._held_before is None else torch.cuda.memory_reserved() - self._held_before

    def infer(self, frame: Tensor) -> Detections:
        return self._detect(frame)

    def close(self) -> None:
        del self._detect

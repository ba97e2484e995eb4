"""One interface for running a model, whichever kind of file it came from."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from edge_sfda.data.frames.pixel_range import PixelRange
from edge_sfda.errors import InputError
from edge_sfda.models.class_names import BACKGROUND
from edge_sfda.models.model import Model
from edge_sfda.structures import Detections, Size, size_of

AnyRunner = TypeVar("AnyRunner", bound="Runner")


class Runner(ABC):
    """A frame on the CPU goes in, and detections on the CPU come out, so every call is synchronised."""

    classes: tuple[str, ...]  # by label
    first_label = 0  # the one that users know as class 0
    provider: str  # what really does the computing
    frame_size: Size | None = None  # the only size that an exported file takes
    pixel_range: PixelRange | None = None

    @abstractmethod
    def infer(self, frame: Tensor) -> Detections:
        """Run on a frame that is known to fit."""

    @abstractmethod
    def close(self) -> None:
        """Free the model's memory."""

    def name_classes(self, own: Sequence[str], has_background: bool) -> None:
        """From the list that an exported file's class ids index."""
        self.first_label = int(not has_background)
        self.classes = (*[BACKGROUND] * self.first_label, *own)

    def gpu_bytes(self) -> int | None:
        """What this model holds on the GPU, by its own library's count. None if that keeps none."""
        return 0

    def detect(self, frame: Tensor, path: Path) -> Detections:
        if self.frame_size and self.frame_size != size_of(frame):
            height, width = size_of(frame)
            raise InputError(
                f"{path} is {width}×{height}, but this model was exported for "
                f"{self.frame_size[1]}×{self.frame_size[0]} frames. Export it for that size, or use its source."
            )
        return self.infer(frame)

    def __enter__(self: AnyRunner) -> AnyRunner:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class TorchRunner(Runner):
    """The model in its own library, eager and in float32."""

    PROVIDER = "torch"

    def __init__(self, model: Model, device: torch.device) -> None:
        self.classes, self.provider = model.spec.classes, f"{self.PROVIDER}-{device.type}"
        self.pixel_range, self.first_label = model.spec.pixel_range, model.spec.first_label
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

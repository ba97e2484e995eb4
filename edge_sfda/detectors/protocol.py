"""What methods, the loop and export may ask of a detector family."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor, nn

from edge_sfda.detectors.checkpoint import Weights
from edge_sfda.detectors.spec import ModelSpec
from edge_sfda.structures import Detections, Instances, Size, Target

Part = Literal["stem", "heads"]


@dataclass(frozen=True)
class Sampling:
    """How much of each image a training step looks at."""

    regions: int = 512  # sampled for the classification and box losses
    candidates: int | None = None  # that they are sampled from; None keeps the constructor's count


class Detector(nn.Module, ABC):
    """A model arranged for training. It takes float images that are already at its input size."""

    spec: ModelSpec
    feature_width: int

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @abstractmethod
    def input_size(self, frame_size: Size) -> Size:
        """The size to which the stock model resizes such a frame."""

    @abstractmethod
    def observe(self, images: Sequence[Tensor], regions: int | None = None) -> list[tuple[Detections, Instances]]:
        """Detect from each image's best `regions` regions, or from those that the stock model would use."""

    @abstractmethod
    def losses(
        self,
        images: Sequence[Tensor],
        targets: Sequence[Target],
        sampling: Sampling,
        regions: Sequence[Tensor],
    ) -> tuple[dict[str, Tensor], Instances]:
        """Detection losses by name, and this network's view of all the given regions, in order."""

    @abstractmethod
    def classify(self, features: Tensor) -> Tensor:
        """(R, K) class logits of (R, D) instance features."""

    @abstractmethod
    def freeze(self, part: Part) -> None:
        """Stop training the stem (stride 4 and finer), or the heads (all that follows the feature maps)."""

    @abstractmethod
    def weights(self) -> Weights:
        """A float32 copy on the CPU, with the keys and shapes of the stock constructor."""

    @abstractmethod
    def static_graph(self, frame_size: Size) -> nn.Module:
        """A forward pass with fixed shapes, from `image` to `boxes`, `scores`, `labels` and `count`."""


class Architecture(Protocol):
    """One stock constructor."""

    @property
    def input_sizes(self) -> tuple[int, int]:
        """Its default min_size and max_size."""

    def fits(self, weights: Weights) -> bool:
        """Whether the weights look like this constructor's, as opposed to its relatives'."""

    def class_count(self, weights: Weights) -> int: ...

    def published(self) -> tuple[ModelSpec, Weights]:
        """torchvision's COCO weights. Downloads them unless they are cached."""

    def fresh_weights(self, spec: ModelSpec) -> Weights: ...

    def checked(self, spec: ModelSpec, weights: Weights) -> Weights:
        """The weights under today's key names. Raises ValueError unless they fit exactly."""

    def stock(self, spec: ModelSpec, weights: Weights, device: torch.device) -> Callable[[Tensor], Detections]:
        """Unmodified torchvision inference on one frame: the reference for everything of ours."""

    def detector(self, spec: ModelSpec, weights: Weights, live_norms: bool) -> Detector: ...

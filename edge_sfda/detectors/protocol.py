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


@dataclass(frozen=True)
class Footprint:
    """The most bytes that tensors other than weights and their gradients take at once, in float32."""

    looking: int  # per pixel, without gradients
    learning: tuple[int, int]  # per pixel, with the stem frozen and trained
    recomputing: tuple[int, int]  # the same, when the backbone runs again in the backward pass
    region: int  # for each one that is pooled


@dataclass(frozen=True)
class Economies:
    """What an exported graph may leave out."""

    proposals: int | None = None  # None keeps the constructor's count
    smooth_pooling: bool = False  # drop the finest detail within each region, where the family can
    skip_empty: bool = False  # put groups of proposals behind a one-flag `where`, which export turns into a branch


class StaticGraph(nn.Module):
    """A forward pass with fixed shapes, from `image` to `boxes`, `scores`, `labels` and `count`."""

    output_layers: list[nn.Module]  # their results enter box arithmetic, so they stay in float32
    can_pool_smoothly: bool


class Detector(nn.Module, ABC):
    """A model arranged for speed. It takes float images that are already at its input size."""

    spec: ModelSpec
    feature_width: int
    stock_regions: int  # that the stock model looks at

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
    def detect_from_fewer(self, image: Tensor, counts: Sequence[int]) -> list[Detections]:
        """What the stock model would find with each of these limits on its regions."""

    @abstractmethod
    def losses(
        self,
        images: Sequence[Tensor],
        targets: Sequence[Target],
        sampling: Sampling,
        regions: Sequence[Tensor],
    ) -> tuple[dict[str, Tensor], Instances]:
        """Detection losses by name, and this network's view of all the given regions, in order."""

    @property
    @abstractmethod
    def classifier(self) -> nn.Module:
        """From (R, D) instance features to (R, K) class logits."""

    @abstractmethod
    def parameters_of(self, parts: Sequence[Part]) -> list[nn.Parameter]:
        """The stem is stride 4 and finer. The heads are all that follows the feature maps."""

    @abstractmethod
    def trainable_copy(self, frozen: Sequence[Part], recompute: bool = False) -> "Detector":
        """It shares the frozen parts. `recompute` saves memory by running the backbone again in the backward pass."""

    @abstractmethod
    def weights(self) -> Weights:
        """Its own tensors, not copies, under the keys and in the shapes of the stock constructor."""

    @abstractmethod
    def static_graph(self, frame_size: Size, economies: Economies) -> StaticGraph:
        """The model as it is exported for frames of that size."""


class Architecture(Protocol):
    """One stock constructor."""

    @property
    def input_sizes(self) -> tuple[int, int]:
        """Its default min_size and max_size."""

    @property
    def footprint(self) -> Footprint: ...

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

    def detector(
        self, spec: ModelSpec, weights: Weights, device: torch.device, live_norms: bool, compact: bool
    ) -> Detector:
        """It shares those of `weights` that are already in its layout, and none needs a gradient."""

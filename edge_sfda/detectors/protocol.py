"""What methods, the loop and export may ask of a detector family."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from edge_sfda.detectors.checkpoint import Weights
from edge_sfda.detectors.spec import ModelSpec
from edge_sfda.structures import Detections, Instances, Sites, Size, Target

Part = Literal["stem", "heads"]
FAINTEST = 0.05  # the confidence of the last detection that `observe` reports
USUAL_DETECTIONS = 100  # torchvision's limit for one image


@dataclass(frozen=True)
class Sampling:
    """How much of each image a training step looks at."""

    regions: int = 512  # sampled for the classification and box losses
    candidates: int | None = None  # that they are sampled from; None keeps the constructor's count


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
    feature_width: int  # of instances
    site_width: int
    map_width: int
    map_strides: list[int]
    stock_regions: int  # that the stock model looks at

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @abstractmethod
    def input_size(self, frame_size: Size) -> Size:
        """The size to which the stock model resizes such a frame."""

    @abstractmethod
    def observe(self, images: Sequence[Tensor], regions: int | None = None) -> list[tuple[Detections, Instances]]:
        """Detect from each image's best `regions` regions, or from those that the stock model would use.

        It reports down to `FAINTEST`, and up to `USUAL_DETECTIONS` at least, whatever the model is served with.
        """

    def confidence(self, scores: Tensor) -> Tensor:
        """Its scores on the scale that recipes and the gate are set for."""
        return scores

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

    @abstractmethod
    def labelled_sites(
        self, images: Sequence[Tensor], targets: Sequence[Target], sampling: Sampling
    ) -> tuple[dict[str, Tensor], Sites]:
        """Detection losses by name, and the sites with their true classes."""

    @abstractmethod
    def unlabelled_sites(self, images: Sequence[Tensor], sampling: Sampling) -> Sites:
        """The sites with the classes that this network gives them."""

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

"""What the loop, the gate and export may ask of a detector. `Detector` is required, and each subclass adds a job.

Tensors follow edge_sfda/structures.py. docs/families.md shows a whole family.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeVar

import torch
from torch import Tensor, nn

from edge_sfda.data.augment.geometry import stored_image
from edge_sfda.models.spec import ModelSpec, ScoreScale
from edge_sfda.ops.recomputing import recompute_in_backward
from edge_sfda.structures import Detections, Instances, Sites, Size, Target, size_of

if TYPE_CHECKING:
    from edge_sfda.models.static_graph import StaticGraph

Part = Literal["stem", "heads"]
Weights = dict[str, Tensor]
AnyModule = TypeVar("AnyModule", bound=nn.Module)

FAINTEST = 0.05  # the least confidence that pseudo-labels and the gate take notice of
USUAL_DETECTIONS = 100  # in one image, as COCO scores them


@dataclass(frozen=True)
class Sampling:
    """How much of each image a training step looks at, in the families that sample regions."""

    regions: int = 512  # sampled for the classification and box losses
    candidates: int | None = None  # that they are sampled from; None keeps the constructor's count


@dataclass(frozen=True)
class ExportOptions:
    """What an exported graph may leave out."""

    proposals: int | None = None  # None keeps the model's own count
    smooth_pooling: bool = False  # drop the finest detail within each region, where the family can
    skip_empty: bool = False  # put groups of proposals behind a one-flag `where`, which export turns into a branch


class Detector(nn.Module, ABC):
    """It takes float images of one size, already resized: `input_size` for a plain frame, and 0.8 to 1.6 times that.

    It is in eval mode even while it learns, so that norms and dropout stay frozen.
    """

    spec: ModelSpec
    antialias = False  # whether its library does that when it shrinks a frame
    usual_scale: ScoreScale | None = None  # None has it measured on the camera's frames
    least_zoom = 1.0  # adaptation's mosaics shrink at least this far, which pays where its grid is fine enough
    stock_regions = 0  # that the library's model looks at, if a limit on those applies

    @abstractmethod
    def input_size(self, frame_size: Size) -> Size:
        """The size to which its library resizes such a frame, before any padding."""

    @abstractmethod
    def predict(self, images: Sequence[Tensor]) -> list[Detections]:
        """Faint ones too, and up to `USUAL_DETECTIONS` at least, whatever the model is served with."""

    @abstractmethod
    def loss(self, images: Sequence[Tensor], targets: Sequence[Target]) -> dict[str, Tensor]:
        """By name. Each is a mean over the images, so that a step is the same however its batch is split."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def parameters_of(self, parts: Sequence[Part]) -> list[nn.Parameter]:
        """What a recipe may freeze. The stem is stride 4 and finer. The heads are all that follows the feature maps."""
        return []

    def fixed_parameters(self) -> list[nn.Parameter]:
        """Those that no recipe may train."""
        return []

    def blocks(self) -> list[nn.Module]:
        """Those that may run again in the backward pass, to save memory."""
        return []

    def feature_maps(self, images: Sequence[Tensor]) -> list[Tensor]:
        """What the heads read, as (N, C, h, w) for each level. With them, a family gets anchoring."""
        return []

    def prepare(self, live_norms: bool) -> None:
        """Rearrange this copy for speed. Its state dict must keep its keys, and no tensor may change in place."""

    def weights(self) -> Weights:
        """Its own tensors, not copies, under the names that its `Model` knows."""
        return self.state_dict()

    def stored_image(self, frame: Tensor) -> Tensor:
        return stored_image(frame, self.input_size(size_of(frame)), self.antialias)

    def confidence(self, scores: Tensor) -> Tensor:
        """On its `usual_scale`. Without one, methods/confidence.py still has to measure them."""
        return self.usual_scale(scores) if self.usual_scale else scores

    def observe(self, images: Sequence[Tensor], regions: int | None = None) -> list[tuple[Detections, Instances]]:
        """`predict`, with the instances of each image, best first. `regions` replaces the limit on regions."""
        with torch.no_grad():
            return [(found, Instances.none(self.device)) for found in self.predict(images)]

    def losses(
        self, images: Sequence[Tensor], targets: Sequence[Target], sampling: Sampling, regions: Sequence[Tensor]
    ) -> tuple[dict[str, Tensor], Instances]:
        """`loss`, with this network's view of all the given regions, in order."""
        return self.loss(images, targets), Instances.none(self.device)

    def trainable_copy(self, frozen: Sequence[Part], recompute: bool = False, own_memory: bool = True) -> "Detector":
        """It shares the frozen parts. Without its `own_memory` it gives gradients, but must not be stepped."""
        shared = {*self.parameters_of(frozen), *self.fixed_parameters()}
        if own_memory:
            student = copy.deepcopy(self, {id(parameter): parameter for parameter in shared})
        else:
            student = with_tensors(self, lambda _, tensor: tensor, keep=shared)
        for parameter in student.parameters():
            parameter.requires_grad_(parameter not in shared)
        for block in student.blocks() if recompute else ():
            recompute_in_backward(block)
        return student


class InstanceDetector(Detector):
    """With instance features and their classifier, it gets the relation graph."""

    feature_width: int

    @abstractmethod
    def observe(self, images: Sequence[Tensor], regions: int | None = None) -> list[tuple[Detections, Instances]]: ...

    @abstractmethod
    def losses(
        self, images: Sequence[Tensor], targets: Sequence[Target], sampling: Sampling, regions: Sequence[Tensor]
    ) -> tuple[dict[str, Tensor], Instances]: ...

    @property
    @abstractmethod
    def classifier(self) -> nn.Module:
        """From (R, D) instance features to (R, K) logits, for a softmax."""

    def predict(self, images: Sequence[Tensor]) -> list[Detections]:
        return [found for found, _ in self.observe(images)]

    def loss(self, images: Sequence[Tensor], targets: Sequence[Target]) -> dict[str, Tensor]:
        return self.losses(images, targets, Sampling(), [target.boxes[:0] for target in targets])[0]


class SiteDetector(Detector):
    """With dense features and scores, it gets SIGMA."""

    site_width: int
    map_width: int
    map_strides: list[int]

    @abstractmethod
    def labelled_sites(
        self, images: Sequence[Tensor], targets: Sequence[Target], sampling: Sampling
    ) -> tuple[dict[str, Tensor], Sites]:
        """Detection losses by name, and the sites with their true classes."""

    @abstractmethod
    def unlabelled_sites(self, images: Sequence[Tensor], sampling: Sampling) -> Sites:
        """The sites with the classes that this network gives them."""


class ExportableDetector(Detector):
    """With a forward pass of fixed shapes, it gets `export`. `DenseDetector` makes one from raw boxes and scores."""

    @abstractmethod
    def static_graph(self, frame_size: Size, options: ExportOptions) -> "StaticGraph":
        """For frames of that size."""

    def detect_from_fewer(self, image: Tensor, counts: Sequence[int]) -> list[Detections]:
        """What the model would find with each of these limits on its regions."""
        return [self.observe([image], count)[0][0] for count in counts]


def with_tensors(
    module: AnyModule, tensor_for: Callable[[str, Tensor], Tensor], keep: set[nn.Parameter] | None = None
) -> AnyModule:
    """A copy of a module's structure around other tensors, which are chosen by name and are not copied."""
    memo: dict[int, object] = {id(buffer): tensor_for(name, buffer) for name, buffer in module.named_buffers()}
    for name, parameter in module.named_parameters():
        kept = keep and parameter in keep
        memo[id(parameter)] = parameter if kept else nn.Parameter(tensor_for(name, parameter.detach()), False)
    return copy.deepcopy(module, memo)

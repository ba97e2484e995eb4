"""The learnt stages of an FCOS. What they return is float32.

N images    A locations per image, over all levels    O outputs per location
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection import FCOS

from edge_sfda.models.torchvision.feature_extractor import FeatureExtractor, anchors_of
from edge_sfda.ops.pyramid import Pyramid
from edge_sfda.structures import Size


@dataclass(frozen=True)
class Scene:
    sizes: list[Size]  # without padding
    maps: list[Tensor]
    towers: list[Tensor]  # what the classifier reads
    anchors: Tensor  # (A, 4), a square about each location
    per_level: list[int]
    logits: Tensor  # (N, A, O)
    distances: Tensor  # (N, A, 4) to the box's sides, in anchor sizes
    centreness: Tensor  # (N, A, 1) logits

    def scores(self) -> Tensor:
        """(N, A, O)"""
        return (self.logits.sigmoid() * self.centreness.sigmoid()).sqrt()

    def features_at(self, images: Tensor, places: Tensor) -> Tensor:
        """(R, D) the 3 × 3 cells of the tower from which each location is classified."""
        patches, inside = Pyramid.of(self.towers).patches(images, places, reach=1, sparse=False)
        return (patches * inside).flatten(1)


class Stages(FeatureExtractor):
    def __init__(self, stock: FCOS, stem: tuple[str, ...], live_norms: bool, precision: torch.dtype) -> None:
        super().__init__(stock, stem, live_norms, precision)
        self.head = stock.head
        self.stock: FCOS  # for its settings and its post-processing
        self.__dict__["stock"] = stock  # not a child: its tensors would appear twice in the state dict

    def scene(self, batch: Tensor, sizes: list[Size]) -> Scene:
        """`batch` is normalised and padded."""
        maps, regression = self.feature_maps(batch), self.head.regression_head
        towers, logits = self.classify(maps)
        with self.mixed_precision():
            outputs = [
                (regression.bbox_reg(each), regression.bbox_ctrness(each)) for each in map(regression.conv, maps)
            ]
        distances, centreness = (_by_location(list(levels)) for levels in zip(*outputs, strict=True))
        anchors = anchors_of(self.stock.anchor_generator, batch, maps, batch.device)
        per_level = [int(level[0, 0].numel()) for level in maps]
        return Scene(sizes, maps, towers, anchors, per_level, logits, F.relu(distances), centreness)

    def classify(self, maps: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        """Each level's tower, and (N, A, O) logits."""
        head = self.head.classification_head
        with self.mixed_precision():
            towers = [head.conv(level) for level in maps]
            return towers, _by_location([head.cls_logits(tower) for tower in towers])


class PatchClassifier(nn.Module):
    """The last convolution, on single patches. A zero stands for the background, so a softmax is near its sigmoids."""

    def __init__(self, convolution: nn.Conv2d, first_output: int) -> None:
        super().__init__()
        self.convolution, self.first_output = convolution, first_output

    def forward(self, patches: Tensor) -> Tensor:
        logits = F.linear(patches, self.convolution.weight.flatten(1), self.convolution.bias)
        return F.pad(logits[:, 1 - self.first_output :], (1, 0))


def _by_location(levels: list[Tensor]) -> Tensor:
    return torch.cat([level.flatten(2) for level in levels], 2).transpose(1, 2).float()

"""The learnt stages of a one-stage detector. What they return is float32.

N images    L cells per image, over all levels    A anchors per image, one or more in each cell    O outputs per anchor
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edge_sfda.models.torchvision.feature_extractor import FeatureExtractor, anchors_of
from edge_sfda.ops.pyramid import Pyramid
from edge_sfda.structures import Size


@dataclass(frozen=True)
class Scene:
    sizes: list[Size]  # without padding
    maps: list[Tensor]
    towers: list[Tensor]  # what the last class layer reads
    anchors: Tensor  # (A, 4)
    per_cell: list[int]  # anchors, for each level
    outputs: dict[str, Tensor]  # (N, A, ...) each, under the stock head's names

    @property
    def logits(self) -> Tensor:
        """(N, A, O)"""
        return self.outputs["cls_logits"]

    @property
    def offsets(self) -> Tensor:
        """(N, A, 4) from the anchors to their boxes, as the stock box coder reads them."""
        return self.outputs["bbox_regression"]

    @property
    def per_level(self) -> list[int]:
        return [int(level[0, 0].numel()) * count for level, count in zip(self.maps, self.per_cell, strict=True)]

    def by_cell(self, values: Tensor, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
        """From (A, ...) to (L, ...)."""
        levels = zip(values.split(self.per_level), self.per_cell, strict=True)
        return torch.cat([reduce(level.unflatten(0, (-1, count)), 1) for level, count in levels])


class Stages(FeatureExtractor, ABC):
    def __init__(self, stock: Any, stem: tuple[str, ...], live_norms: bool, precision: torch.dtype) -> None:
        super().__init__(stock, stem, live_norms, precision)
        self.head = stock.head
        self.stock: Any  # for its settings, its loss and its post-processing
        self.__dict__["stock"] = stock  # not a child: its tensors would appear twice in the state dict

    def scene(self, batch: Tensor, sizes: list[Size]) -> Scene:
        """`batch` is normalised and padded."""
        maps = self.feature_maps(batch)
        towers, logits = self.classify(maps)
        outputs = {"cls_logits": logits} | self.regress(maps)
        per_cell = self.stock.anchor_generator.num_anchors_per_location()
        return Scene(sizes, maps, towers, self.anchors(batch, maps), per_cell, outputs)

    def anchors(self, batch: Tensor, maps: list[Tensor]) -> Tensor:
        return anchors_of(self.stock.anchor_generator, batch, maps, batch.device)

    @abstractmethod
    def classify(self, maps: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        """Each level's tower, and (N, A, O) logits."""

    @abstractmethod
    def regress(self, maps: list[Tensor]) -> dict[str, Tensor]:
        """The other outputs."""

    @abstractmethod
    def scores(self, scene: Scene) -> Tensor:
        """(N, A, O), with zeros for an output that is never a detection."""

    @abstractmethod
    def candidates(self, scene: Scene, limit: int) -> tuple[Tensor, Tensor, Tensor]:
        """The scores, anchors and outputs that enter NMS, in one image and with fixed shapes."""

    @abstractmethod
    def features_at(self, scene: Scene, images: Tensor, cells: Tensor) -> Tensor:
        """(R, D)"""

    @abstractmethod
    def classifier(self, first_output: int) -> "CellClassifier": ...

    def decode(self, offsets: Tensor, anchors: Tensor) -> Tensor:
        return self.stock.box_coder.decode_single(offsets, anchors)


class CellClassifier(nn.Module):
    """From a cell's features to each class's logit at its likeliest anchor. A zero stands for the background."""

    width: int


class TowerStages(Stages):
    """RetinaNet's, on which FCOS builds: the same two towers read every level, and each class has a sigmoid."""

    def classify(self, maps: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        head = self.head.classification_head
        with self.mixed_precision():
            towers = [head.conv(level) for level in maps]
            return towers, by_anchor([head.cls_logits(tower) for tower in towers], head.num_classes)

    def regress(self, maps: list[Tensor]) -> dict[str, Tensor]:
        head = self.head.regression_head
        with self.mixed_precision():
            return {"bbox_regression": by_anchor([head.bbox_reg(head.conv(level)) for level in maps], 4)}

    def scores(self, scene: Scene) -> Tensor:
        return scene.logits.sigmoid()

    def candidates(self, scene: Scene, limit: int) -> tuple[Tensor, Tensor, Tensor]:
        """The limit is on each level."""
        outputs, everything = int(scene.logits.shape[2]), self.scores(scene).flatten()
        level_scores, level_rows, first = [], [], 0
        for count in (places * outputs for places in scene.per_level):
            scores, rows = everything[first : first + count].topk(min(count, limit))
            level_scores.append(scores)
            level_rows.append(rows + first)
            first += count
        scores, rows = torch.cat(level_scores), torch.cat(level_rows)
        places = rows // outputs
        return scores, places, rows - places * outputs

    def features_at(self, scene: Scene, images: Tensor, cells: Tensor) -> Tensor:
        """The 3 × 3 cells of the tower from which each is classified."""
        patches, inside = Pyramid.of(scene.towers).patches(images, cells, reach=1, sparse=False)
        return (patches * inside).flatten(1)

    def classifier(self, first_output: int) -> CellClassifier:
        head = self.head.classification_head
        return _PatchClassifier(head.cls_logits, head.num_classes, first_output)


class _PatchClassifier(CellClassifier):
    """The last convolution, on single patches. Beside a zero, a softmax is near its sigmoids."""

    def __init__(self, convolution: nn.Conv2d, outputs: int, first_output: int) -> None:
        super().__init__()
        self.convolution, self.outputs, self.first_output = convolution, outputs, first_output
        self.width = convolution.weight[0].numel()

    def forward(self, patches: Tensor) -> Tensor:
        logits = F.linear(patches, self.convolution.weight.flatten(1), self.convolution.bias)
        return F.pad(logits.unflatten(1, (-1, self.outputs)).amax(1)[:, 1 - self.first_output :], (1, 0))


def by_anchor(levels: list[Tensor], width: int) -> Tensor:
    """(N, A, width) from a last layer's maps."""
    count = int(levels[0].shape[0])
    return torch.cat([level.permute(0, 2, 3, 1).reshape(count, -1, width) for level in levels], 1).float()

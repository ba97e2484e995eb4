"""The learnt stages of an SSD: each level has layers of its own, and the classes share a softmax."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_convert

from edge_sfda.models.torchvision.one_stage.stages import CellClassifier, Scene, Stages, by_anchor

# Of all classes together. NMS compares each pick with all of them, and COCO's 90 classes would bring 36000.
MOST_CANDIDATES = 3000
TINY = 1e-4  # in float16 too


class SsdStages(Stages):
    def anchors(self, batch: Tensor, maps: list[Tensor]) -> Tensor:
        """From plain numbers. Traced sizes would be divided by the steps as integers, which moves the anchors."""
        side, grids = int(batch.shape[2]), [[int(level.shape[2])] * 2 for level in maps]
        shares = self.stock.anchor_generator._grid_default_boxes(grids, [side, side])
        return (box_convert(shares, "cxcywh", "xyxy") * side).to(batch.device)

    def classify(self, maps: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        head, towers, logits = self.head.classification_head, [], []
        with self.mixed_precision():
            for layers, level in zip(head.module_list, maps, strict=True):
                towers.append(layers[0](level) if isinstance(layers, nn.Sequential) else level)
                logits.append(_last(layers)(towers[-1]))
        return towers, by_anchor(logits, head.num_columns)

    def regress(self, maps: list[Tensor]) -> dict[str, Tensor]:
        levels = zip(self.head.regression_head.module_list, maps, strict=True)
        with self.mixed_precision():
            return {"bbox_regression": by_anchor([layers(level) for layers, level in levels], 4)}

    def scores(self, scene: Scene) -> Tensor:
        return F.pad(scene.logits.softmax(2)[:, :, 1:], (1, 0))

    def candidates(self, scene: Scene, limit: int) -> tuple[Tensor, Tensor, Tensor]:
        """The limit is on each class."""
        count = min(limit, int(scene.anchors.shape[0]))
        scores, places = (each.flatten() for each in scene.logits[0].softmax(1)[:, 1:].T.topk(count))
        scores, rows = scores.topk(min(MOST_CANDIDATES, int(scores.shape[0])))
        return scores, places[rows], rows // count + 1

    def features_at(self, scene: Scene, images: Tensor, cells: Tensor) -> Tensor:
        """Each level has its own columns. The last ones hold what the bias and the cells around add to the logits.

        Whole 3 × 3 patches would be 25000 features.
        """
        classifier, columns, odds = self.classifier(0), [], []
        starts = accumulate((tower[0, 0].numel() for tower in scene.towers), initial=0)
        for tower, logits, first in zip(scene.towers, scene.logits.split(scene.per_level, 1), starts, strict=False):
            table = tower.flatten(2).transpose(1, 2)
            own = (cells >= first) & (cells < first + table.shape[1])
            rows = images, (cells - first) * own
            columns.append(table[rows].float() * own[:, None])
            odds.append(_best_odds(logits.unflatten(1, (table.shape[1], -1))[rows]) * own[:, None])
        centres = torch.cat(columns, 1)
        return torch.cat([centres, torch.stack(odds).sum(0) - classifier.from_centres(centres)], 1)

    def classifier(self, first_output: int) -> "_LevelClassifier":
        head = self.head.classification_head
        return _LevelClassifier([_last(layers) for layers in head.module_list], head.num_columns)

    def _with_extra_maps(self, maps: list[Tensor], activation: Tensor) -> list[Tensor]:
        for block in self.backbone.extra:
            activation = block(activation)
            maps.append(activation)
        return maps


class VggStages(SsdStages):
    def blocks(self) -> list[nn.Module]:
        return [self.backbone.features, *self.backbone.extra]

    def feature_maps(self, activation: Tensor) -> list[Tensor]:
        with self.mixed_precision():
            activation = self.backbone.features(activation)
            # This leaves the direction as it is, and keeps its sum of squares within float16.
            small = activation / activation.detach().amax(1, keepdim=True).clamp(min=TINY)
            first = self.backbone.scale_weight.view(1, -1, 1, 1) * F.normalize(small, eps=TINY)
            return self._with_extra_maps([first], activation)


class LiteStages(SsdStages):
    def blocks(self) -> list[nn.Module]:
        return [block for part in (*self.backbone.features, self.backbone.extra) for block in part]

    def feature_maps(self, activation: Tensor) -> list[Tensor]:
        for part in (self.backbone.extra, self.head):  # a live norm cannot measure the one cell of one image
            part.train(self.training and int(activation.shape[0]) > 1)
        with self.mixed_precision():
            first = self.backbone.features[0](activation)
            second = self.backbone.features[1](first)
            return self._with_extra_maps([first, second], second)


class _LevelClassifier(CellClassifier):
    def __init__(self, layers: list[nn.Conv2d], outputs: int) -> None:
        super().__init__()
        self.layers: Any = nn.ModuleList(layers)
        self.outputs, self.widths = outputs, [layer.in_channels for layer in layers]
        self.width = sum(self.widths) + outputs - 1

    def from_centres(self, centres: Tensor) -> Tensor:
        odds = []
        for layer, columns in zip(self.layers, centres.split(self.widths, 1), strict=True):
            middle = layer.kernel_size[0] // 2
            odds.append(
                _best_odds(F.linear(columns, layer.weight[:, :, middle, middle]).unflatten(1, (-1, self.outputs)))
            )
        return torch.stack(odds).sum(0)

    def forward(self, features: Tensor) -> Tensor:
        centres, rest = features.split([sum(self.widths), self.outputs - 1], 1)
        return F.pad(self.from_centres(centres) + rest, (1, 0))


def _best_odds(logits: Tensor) -> Tensor:
    """From (R, anchors, O) to each class's best logit against the background."""
    return (logits[:, :, 1:] - logits[:, :, :1]).amax(1)


def _last(layers: nn.Module) -> Any:
    return layers[-1] if isinstance(layers, nn.Sequential) else layers

"""FCOS behind the detector interface."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from edge_sfda.models.interface import FAINTEST, Sampling, SiteDetector
from edge_sfda.models.spec import ScoreScale
from edge_sfda.models.torchvision.build import Build
from edge_sfda.models.torchvision.description import TorchvisionSpec
from edge_sfda.models.torchvision.fcos.losses import assign, detection_losses
from edge_sfda.models.torchvision.matching import BACKGROUND
from edge_sfda.models.torchvision.one_stage.detector import OneStageDetector
from edge_sfda.models.torchvision.one_stage.stages import Scene, TowerStages, by_anchor
from edge_sfda.ops.pyramid import Pyramid
from edge_sfda.structures import Sites, Target


class FcosStages(TowerStages):
    """A cell's one anchor is a square about it, and its offsets are distances to the box's sides, in anchor sizes."""

    def regress(self, maps: list[Tensor]) -> dict[str, Tensor]:
        head = self.head.regression_head
        with self.mixed_precision():
            outputs = [(head.bbox_reg(each), head.bbox_ctrness(each)) for each in map(head.conv, maps)]
        distances, centreness = map(list, zip(*outputs, strict=True))
        return {"bbox_regression": F.relu(by_anchor(distances, 4)), "bbox_ctrness": by_anchor(centreness, 1)}

    def scores(self, scene: Scene) -> Tensor:
        return (scene.logits.sigmoid() * scene.outputs["bbox_ctrness"].sigmoid()).sqrt()

    def decode(self, offsets: Tensor, anchors: Tensor) -> Tensor:
        return self.stock.box_coder.decode(offsets, anchors)


class FcosDetector(OneStageDetector, SiteDetector):
    """Its sites are all cells."""

    faintest_score = 0.2  # torchvision's threshold, whose confidence is FAINTEST
    # Centreness squeezes scores toward one half.
    usual_scale = ScoreScale(math.log(1 / FAINTEST - 1) / math.log(1 / faintest_score - 1))

    def __init__(self, spec: TorchvisionSpec, build: Build, stages: FcosStages, stock_keys: list[str]) -> None:
        super().__init__(spec, stages, stock_keys)
        self.site_width = self.map_width = build.fpn_channels
        self.map_strides = build.strides

    def labelled_sites(
        self, images: Sequence[Tensor], targets: Sequence[Target], sampling: Sampling
    ) -> tuple[dict[str, Tensor], Sites]:
        scene, labels = self._scene(images), []
        for target in targets:
            matches = assign(scene, target.to(self.device), radius=math.inf).cpu()
            own = torch.where(matches == BACKGROUND, 0, -1)
            own[matches >= 0] = target.labels[matches[matches >= 0]]
            labels.append(own)
        sites = Sites.known(scene.maps, *_cells(scene.maps), _by_level(torch.stack(labels), scene.maps))
        return self._losses(scene, targets), sites

    def unlabelled_sites(self, images: Sequence[Tensor], sampling: Sampling) -> Sites:
        maps = self.stages.feature_maps(self.stages.batch(images)[0])
        with torch.no_grad():
            _, logits = self.stages.classify(maps)
        scores, labels = logits[:, :, 1 - self.spec.first_output :].sigmoid().max(2)
        return Sites(maps, *_cells(maps), _by_level(labels.cpu() + 1, maps), _by_level(scores.cpu(), maps))

    def _loss(self, scene: Scene, image: int, target: Target) -> dict[str, Tensor]:
        return detection_losses(self.stages.stock, scene, image, target)


def _cells(maps: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Every cell's features and level."""
    return Pyramid.of(maps).cells, torch.repeat_interleave(torch.tensor([level[:, 0].numel() for level in maps]))


def _by_level(values: Tensor, maps: list[Tensor]) -> Tensor:
    """From (N, A) to the order of the cells."""
    return torch.cat([part.flatten() for part in values.split([level[0, 0].numel() for level in maps], 1)])

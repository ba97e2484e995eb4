"""RetinaNet on each backbone. The two on ResNet50 are torchvision's own constructors."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.retinanet import RetinaNetHead

from edge_sfda.models.interface import Detector, Weights
from edge_sfda.models.torchvision.build import Build, Settings
from edge_sfda.models.torchvision.description import TorchvisionSpec
from edge_sfda.models.torchvision.one_stage.architecture import CENTRENESS, TowerArchitecture, usual_pyramids
from edge_sfda.models.torchvision.one_stage.stages import TowerStages
from edge_sfda.models.torchvision.retinanet.detector import RetinaNetDetector
from edge_sfda.ops.precision import compute_type

SIZES = tuple(tuple(int(size * 2 ** (step / 3)) for step in range(3)) for size in (32, 64, 128, 256, 512))
RATIOS = (0.5, 1.0, 2.0)


@dataclass(frozen=True)
class RetinaNetArchitecture(TowerArchitecture):
    v2: bool = False  # towers with norms, and another box loss

    def fits(self, weights: Weights) -> bool:
        has_norms = "head.classification_head.conv.0.1.weight" in weights
        return super().fits(weights) and CENTRENESS not in weights and self.v2 == has_norms

    def detector(
        self, spec: TorchvisionSpec, weights: Weights, device: torch.device, live_norms: bool, compact: bool
    ) -> Detector:
        stock = self._load(spec, weights, device)
        stages = TowerStages(stock, self.backbone.own_stem, live_norms, compute_type(device, False))
        return RetinaNetDetector(spec, stages, list(weights)).to(device)

    def _usual_settings(self) -> Settings:
        return {"score_thresh": 0.05, "nms_thresh": 0.5, "detections_per_img": 300, "topk_candidates": 1000}

    def _network(self, build: Build, **arguments: Any) -> nn.Module:
        anchors = arguments.pop("anchors")
        if self.v2:
            per_cell, norm = anchors.num_anchors_per_location()[0], partial(nn.GroupNorm, 32)
            arguments["head"] = RetinaNetHead(build.fpn_channels, per_cell, arguments["num_classes"], norm)
            arguments["head"].regression_head._loss_type = "giou"
        return RetinaNet(self.backbone.network(build), anchor_generator=anchors, **arguments)

    def _anchors_per_cell(self, weights: Weights) -> int:
        return max(1, len(weights.get("head.regression_head.bbox_reg.weight", ())) // 4)


_FIRST = {
    backbone.name: RetinaNetArchitecture(f"retinanet_{backbone.name}_fpn", backbone, build)
    for backbone, build in usual_pyramids(SIZES, RATIOS)
}
_STOCK = _FIRST.pop("resnet50")

RETINANETS = (
    replace(_STOCK, published_norm_eps=0.0),
    replace(_STOCK, name=f"{_STOCK.name}_v2", usual=replace(_STOCK.usual, extra_blocks="p6p7-from-body"), v2=True),
    *_FIRST.values(),
)

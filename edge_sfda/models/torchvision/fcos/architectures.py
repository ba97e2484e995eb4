"""FCOS on each backbone. The one on ResNet50 is torchvision's own constructor."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torchvision.models.detection import FCOS

from edge_sfda.models.interface import USUAL_DETECTIONS, Detector, Weights
from edge_sfda.models.torchvision.build import Build, Settings
from edge_sfda.models.torchvision.description import TorchvisionSpec
from edge_sfda.models.torchvision.fcos.detector import FcosDetector, FcosStages
from edge_sfda.models.torchvision.one_stage.architecture import CENTRENESS, TowerArchitecture, usual_pyramids
from edge_sfda.ops.precision import compute_type

SIZES, RATIOS = ((8,), (16,), (32,), (64,), (128,)), (1.0,)


@dataclass(frozen=True)
class FcosArchitecture(TowerArchitecture):
    def fits(self, weights: Weights) -> bool:
        return super().fits(weights) and CENTRENESS in weights

    def detector(
        self, spec: TorchvisionSpec, weights: Weights, device: torch.device, live_norms: bool, compact: bool
    ) -> Detector:
        stock = self._load(spec, weights, device)
        stages = FcosStages(stock, self.backbone.own_stem, live_norms, compute_type(device, False))
        return FcosDetector(spec, spec.build or self.usual, stages, list(weights)).to(device)

    def _usual_settings(self) -> Settings:
        return {
            "score_thresh": FcosDetector.faintest_score,
            "nms_thresh": 0.6,
            "detections_per_img": USUAL_DETECTIONS,
            "topk_candidates": 1000,
        }

    def _network(self, build: Build, **arguments: Any) -> nn.Module:
        return FCOS(self.backbone.network(build), anchor_generator=arguments.pop("anchors"), **arguments)

    def _anchors_per_cell(self, weights: Weights) -> int:
        return 1


FCOSES = tuple(
    FcosArchitecture(f"fcos_{backbone.name}_fpn", backbone, build) for backbone, build in usual_pyramids(SIZES, RATIOS)
)

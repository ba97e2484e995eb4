"""FCOS on each backbone. The one on ResNet50 is torchvision's own constructor."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torchvision.models.detection import FCOS

from edge_sfda.models.class_names import is_background
from edge_sfda.models.interface import USUAL_DETECTIONS, Detector, Weights
from edge_sfda.models.torchvision.architecture import Architecture
from edge_sfda.models.torchvision.backbones import MOBILENETS, RESNETS
from edge_sfda.models.torchvision.build import Build, PerLevel
from edge_sfda.models.torchvision.description import Description, TorchvisionSpec
from edge_sfda.models.torchvision.fcos.detector import FAINTEST_SCORE, FcosDetector
from edge_sfda.models.torchvision.fcos.stages import Stages
from edge_sfda.models.torchvision.settings import Settings
from edge_sfda.ops.precision import compute_type

SIZES, RATIOS = ((8,), (16,), (32,), (64,), (128,)), (1.0,)


@dataclass(frozen=True)
class FcosArchitecture(Architecture):
    landmark = "head.classification_head.cls_logits.weight"
    needs_background = False

    def fits(self, weights: Weights) -> bool:
        # RetinaNet has the landmark too.
        return super().fits(weights) and "head.regression_head.bbox_ctrness.weight" in weights

    def detector(
        self, spec: TorchvisionSpec, weights: Weights, device: torch.device, live_norms: bool, compact: bool
    ) -> Detector:
        stages = Stages(self._load(spec, weights, device), self.backbone.stem, live_norms, compute_type(device, False))
        return FcosDetector(spec, spec.build or self.usual, stages, list(weights)).to(device)

    def _usual_settings(self) -> Settings:
        return {
            "score_thresh": FAINTEST_SCORE,
            "nms_thresh": 0.6,
            "detections_per_img": USUAL_DETECTIONS,
            "topk_candidates": 1000,
        }

    def _network(self, build: Build, **arguments: Any) -> nn.Module:
        return FCOS(self.backbone.with_pyramid(build), anchor_generator=arguments.pop("anchors"), **arguments)

    def _completed(self, build: Build, known: Description, weights: Weights) -> Build:
        """Nothing makes FCOS keep an output for the background, and many users number their objects from 0."""
        names = known.classes or []
        if known.has_background is None and len(names) == len(weights[self.landmark]) and not is_background(names[0]):
            return replace(build, has_background=False)
        return build

    def _usual_anchors(self, levels: int) -> tuple[PerLevel, tuple[float, ...]]:
        return SIZES, RATIOS

    def _anchors_per_cell(self, weights: Weights) -> int:
        return 1


_ON_RESNET = Build((2, 3, 4), "p6p7", 256, SIZES, (RATIOS,) * 5)
# At 256 channels the heads would do twenty times the work of the MobileNet under them.
_ON_MOBILENET = replace(_ON_RESNET, returned_layers=(2, 3, 5), fpn_channels=64)

FCOSES = tuple(
    FcosArchitecture(f"fcos_{backbone.name}_fpn", backbone, build)
    for backbones, build in ((RESNETS, _ON_RESNET), (MOBILENETS, _ON_MOBILENET))
    for backbone in backbones
)

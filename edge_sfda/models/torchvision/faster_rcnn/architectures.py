"""Faster R-CNN and Mask R-CNN on each backbone. Six of them are torchvision's own constructors."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import MultiScaleRoIAlign

from edge_sfda.models.interface import FAINTEST, USUAL_DETECTIONS, Detector, Weights
from edge_sfda.models.torchvision.backbones import BACKBONES, MOBILENETS, RESNETS, Backbone
from edge_sfda.models.torchvision.build import Build, PerLevel, Settings
from edge_sfda.models.torchvision.description import DEFAULT_NORM_EPS, Description, TorchvisionSpec
from edge_sfda.models.torchvision.faster_rcnn.detector import FasterRcnnDetector
from edge_sfda.models.torchvision.faster_rcnn.masks import MASK_KEYS
from edge_sfda.models.torchvision.faster_rcnn.stages import Stages
from edge_sfda.models.torchvision.modular import ModularArchitecture
from edge_sfda.ops.precision import compute_type
from edge_sfda.ops.roi_align import BINS_PER_SIDE

SIZES, RATIOS = (32, 64, 128, 256, 512), (0.5, 1.0, 2.0)
# By the number of maps. The last are those of torchvision's tutorial.
USUAL_SIZES: dict[int, PerLevel] = {5: tuple((size,) for size in SIZES), 3: (SIZES,) * 3, 1: (SIZES,)}
POOLED_MAPS = ("0", "1", "2", "3")


@dataclass(frozen=True)
class FasterRcnnArchitecture(ModularArchitecture):
    landmark = "roi_heads.box_predictor.cls_score.weight"

    v2: bool = False  # deeper heads, with norms
    proposals: int = 1000

    def fits(self, weights: Weights) -> bool:
        return super().fits(weights) and self.v2 == ("roi_heads.box_head.0.0.weight" in weights)

    def outputs(self, weights: Weights) -> int:
        return len(weights.get(self.landmark, ()))

    def detector(
        self, spec: TorchvisionSpec, weights: Weights, device: torch.device, live_norms: bool, compact: bool
    ) -> Detector:
        precision, build = compute_type(device, compact), spec.build or self.usual

        def round_box_head(network: FasterRCNN) -> None:
            for layer in network.roi_heads.box_head.children():
                if compact and isinstance(layer, nn.Linear):
                    layer.to(precision)

        stages = Stages(
            self._load(spec, weights, device, round_box_head), build, self.backbone.own_stem, live_norms, precision
        )
        return FasterRcnnDetector(spec, build, stages, list(weights)).to(device)

    def _usual_settings(self) -> Settings:
        return {
            "box_score_thresh": FAINTEST,
            "box_nms_thresh": 0.5,
            "box_detections_per_img": USUAL_DETECTIONS,
            "rpn_pre_nms_top_n_test": self.proposals,
            "rpn_post_nms_top_n_test": self.proposals,
            "rpn_nms_thresh": 0.7,
        }

    def _network(self, build: Build, **arguments: Any) -> nn.Module:
        anchors, width = arguments.pop("anchors"), build.fpn_channels
        backbone = self.backbone.network(build, nn.BatchNorm2d if self.v2 else None)
        if self.v2:
            bins = (width, BINS_PER_SIDE, BINS_PER_SIDE)
            arguments["rpn_head"] = RPNHead(width, anchors.num_anchors_per_location()[0], conv_depth=2)
            arguments["box_head"] = FastRCNNConvFCHead(bins, [256] * 4, [1024], norm_layer=nn.BatchNorm2d)
        return FasterRCNN(
            backbone,
            rpn_anchor_generator=anchors,
            rpn_score_thresh=build.rpn_score_thresh,
            box_roi_pool=MultiScaleRoIAlign(list(build.featmap_names), BINS_PER_SIDE, sampling_ratio=2),
            **arguments,
        )

    def _completed(self, build: Build, known: Description, weights: Weights) -> Build:
        # torchvision passes over the names that no map has.
        maps = [str(level) for level in range(len(build.returned_layers))]
        pooled = [name for name in maps if name in (known.featmap_names or POOLED_MAPS)]
        if not pooled or pooled != maps[: len(pooled)] or {"pool", "p6", "p7"} & set(known.featmap_names or ()):
            raise ValueError(f"featmap_names must be the first one or more of {maps}")
        if any(coarse > 2 * fine for fine, coarse in pairwise(build.strides[: len(pooled)])):
            raise ValueError("its returned_layers skip a stride, so torchvision would pool some regions from no map")
        return replace(build, featmap_names=tuple(pooled))

    def _usual_anchors(self, levels: int) -> tuple[PerLevel, tuple[float, ...]]:
        return USUAL_SIZES.get(levels, ()), RATIOS

    def _anchors_per_cell(self, weights: Weights) -> int:
        return len(weights.get("rpn.head.cls_logits.weight", ()))


_ON_RESNET = Build((1, 2, 3, 4), "pool", 256, USUAL_SIZES[5], (RATIOS,) * 5, POOLED_MAPS)
_ON_MOBILENET = Build((4, 5), "pool", 256, USUAL_SIZES[3], (RATIOS,) * 3, POOLED_MAPS[:2])
_RESNET50, _LARGE = BACKBONES["resnet50"], BACKBONES["mobilenet_v3_large"]
_ON_LARGE = replace(_ON_MOBILENET, rpn_score_thresh=0.05)


def _without_pyramid(backbone: Backbone) -> FasterRcnnArchitecture:
    layer, (_, channels) = max(backbone.stages.items())
    build = Build((layer,), "none", channels, USUAL_SIZES[1], (RATIOS,), POOLED_MAPS[:1])
    eps = 1e-3 if "_v3_" in backbone.name else DEFAULT_NORM_EPS  # as its classifier has
    return FasterRcnnArchitecture(f"fasterrcnn_{backbone.name}", backbone.without_pyramid(), build, norm_eps=eps)


FASTER_RCNNS = (
    FasterRcnnArchitecture("fasterrcnn_resnet50_fpn", _RESNET50, _ON_RESNET, published_norm_eps=0.0),
    FasterRcnnArchitecture("fasterrcnn_resnet50_fpn_v2", _RESNET50, _ON_RESNET, v2=True),
    FasterRcnnArchitecture("fasterrcnn_mobilenet_v3_large_fpn", _LARGE, _ON_LARGE),
    FasterRcnnArchitecture(
        "fasterrcnn_mobilenet_v3_large_320_fpn", _LARGE, _ON_LARGE, input_sizes=(320, 640), proposals=150
    ),
    *(
        FasterRcnnArchitecture(f"fasterrcnn_{backbone.name}_fpn", backbone, build)
        for backbones, build in ((RESNETS, _ON_RESNET), (MOBILENETS, _ON_MOBILENET))
        for backbone in backbones
        if backbone not in (_RESNET50, _LARGE)
    ),
    *map(_without_pyramid, BACKBONES.values()),
)
# The mask branch follows the boxes and changes none of them.
MASK_RCNNS = tuple(
    replace(
        each,
        name=each.name.replace("faster", "mask"),
        usual=replace(each.usual, rpn_score_thresh=0.0),
        carried=MASK_KEYS,
    )
    for each in FASTER_RCNNS
    if "_320_" not in each.name
)

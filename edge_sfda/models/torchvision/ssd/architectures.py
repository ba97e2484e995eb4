"""torchvision's two SSD constructors, at any square size.

They are put together here, since one constructor makes a 500 MB classifier and the other runs the network.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn
from torchvision.models import mobilenet_v3_large, vgg
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
from torchvision.models.detection.ssd import SSD, SSDFeatureExtractorVGG, SSDHead
from torchvision.models.detection.ssdlite import SSDLiteFeatureExtractorMobileNet, SSDLiteHead

from edge_sfda.errors import InputError
from edge_sfda.models.interface import Detector, Weights
from edge_sfda.models.spec import SMALLEST_INPUT, ModelOptions
from edge_sfda.models.torchvision.architecture import Architecture
from edge_sfda.models.torchvision.build import Settings, StatedBuild
from edge_sfda.models.torchvision.description import Description, TorchvisionSpec
from edge_sfda.models.torchvision.ssd.detector import SsdDetector
from edge_sfda.models.torchvision.ssd.stages import LiteStages, SsdStages, VggStages
from edge_sfda.ops.precision import compute_type


@dataclass(frozen=True)
class SsdArchitecture(Architecture):
    stages: ClassVar[type[SsdStages]]
    stem: ClassVar[tuple[str, ...]]
    telltale: ClassVar[str]  # a tensor of its backbone
    first_anchors: ClassVar[int]  # per cell, on the first level
    smallest_input: ClassVar[int] = SMALLEST_INPUT

    @abstractmethod
    def _parts(self, outputs: int, settings: Settings) -> tuple[nn.Module, DefaultBoxGenerator, nn.Module]:
        """The backbone, anchors and head. It removes the settings that are not the stock class's."""

    def fits(self, weights: Weights) -> bool:
        return self.landmark in weights and self.telltale in weights

    def build_of(self, known: Description, weights: Weights) -> None:
        if not self.fits(weights):
            raise ValueError("it has the tensors of another architecture")
        stated = known.model_dump(include=set(StatedBuild.model_fields), exclude_none=True)
        if foreign := [key for key, value in stated.items() if (key, value) != ("has_background", True)]:
            raise ValueError(f"an SSD is taken only as its constructor builds it, so {foreign[0]} cannot be set")

    def outputs(self, weights: Weights) -> int:
        return len(weights.get(self.landmark, ())) // self.first_anchors

    def sizes_from(self, *sources: ModelOptions) -> tuple[int, int]:
        stated = ({each.min_size or 0, each.max_size or 0} - {0} for each in sources)
        side, *others = next(filter(None, stated), {self.input_sizes[0]})
        if others or side < self.smallest_input:
            raise InputError(
                f"The input of {self.name} is a square of at least {self.smallest_input} pixels. "
                "Give its side as --min-size, with the same --max-size or none."
            )
        return side, side

    def detector(
        self, spec: TorchvisionSpec, weights: Weights, device: torch.device, live_norms: bool, compact: bool
    ) -> Detector:
        stages = self.stages(self._load(spec, weights, device), self.stem, live_norms, compute_type(device, False))
        return SsdDetector(spec, stages, list(weights)).to(device)

    def _construct(self, spec: TorchvisionSpec) -> nn.Module:
        settings, outputs = self._usual_settings() | spec.settings, len(spec.classes)
        backbone, anchors, head = self._parts(outputs, settings)
        return SSD(backbone, anchors, (spec.min_size, spec.min_size), outputs, head=head, **settings)


class VggSsd(SsdArchitecture):
    landmark, telltale = "head.classification_head.module_list.0.weight", "backbone.scale_weight"
    stages, stem, first_anchors = VggStages, tuple(f"features.{layer}" for layer in range(16)), 4
    smallest_input = 268  # its last layers have no padding

    def _usual_settings(self) -> Settings:
        return {
            "image_mean": (0.48235, 0.45882, 0.40784),
            "image_std": (1 / 255,) * 3,
            "score_thresh": 0.01,
            "nms_thresh": 0.45,
            "detections_per_img": 200,
            "topk_candidates": 400,
        }

    def _parts(self, outputs: int, settings: Settings) -> tuple[nn.Module, DefaultBoxGenerator, nn.Module]:
        features = vgg.make_layers(vgg.cfgs["D"])
        for layer in features:
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out")
                nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
        anchors = DefaultBoxGenerator(
            [[2], [2, 3], [2, 3], [2, 3], [2], [2]],
            scales=[0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05],
            steps=[8, 16, 32, 64, 100, 300],
        )
        head = SSDHead([512, 1024, 512, 256, 256, 256], anchors.num_anchors_per_location(), outputs)
        return SSDFeatureExtractorVGG(features, highres=False), anchors, head


class LiteSsd(SsdArchitecture):
    landmark, telltale = "head.classification_head.module_list.0.1.weight", "backbone.features.1.3.0.weight"
    stages, stem, first_anchors = LiteStages, tuple(f"features.0.{block}" for block in range(4)), 6

    def _usual_settings(self) -> Settings:
        return {
            "image_mean": (0.5,) * 3,
            "image_std": (0.5,) * 3,
            "score_thresh": 0.001,
            "nms_thresh": 0.55,
            "detections_per_img": 300,
            "topk_candidates": 300,
            "reduced_tail": True,  # which the constructor has unless it is given a trained backbone
        }

    def _settings_in(self, weights: Weights) -> Settings:
        return {"reduced_tail": len(weights[self.telltale]) != 960}

    def _parts(self, outputs: int, settings: Settings) -> tuple[nn.Module, DefaultBoxGenerator, nn.Module]:
        body: Any = mobilenet_v3_large(norm_layer=nn.BatchNorm2d, reduced_tail=settings.pop("reduced_tail")).features
        anchors = DefaultBoxGenerator([[2, 3]] * 6, min_ratio=0.2, max_ratio=0.95)
        widths = [672, body[-1].out_channels, 512, 256, 256, 128]
        head = SSDLiteHead(widths, anchors.num_anchors_per_location(), outputs, nn.BatchNorm2d)
        return SSDLiteFeatureExtractorMobileNet(body, 13, nn.BatchNorm2d), anchors, head


SSDS = (
    VggSsd("ssd300_vgg16", input_sizes=(300, 300)),
    LiteSsd("ssdlite320_mobilenet_v3_large", input_sizes=(320, 320), norm_eps=1e-3),
)

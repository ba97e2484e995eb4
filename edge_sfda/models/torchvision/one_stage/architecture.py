"""What the architectures of FCOS and RetinaNet share."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from edge_sfda.models.class_names import is_background
from edge_sfda.models.interface import Weights
from edge_sfda.models.torchvision.backbones import MOBILENETS, RESNETS, Backbone
from edge_sfda.models.torchvision.build import Build, PerLevel
from edge_sfda.models.torchvision.description import Description
from edge_sfda.models.torchvision.modular import ModularArchitecture

CENTRENESS = "head.regression_head.bbox_ctrness.weight"  # which only FCOS has


@dataclass(frozen=True)
class TowerArchitecture(ModularArchitecture):
    landmark = "head.classification_head.cls_logits.weight"
    needs_background = False

    def outputs(self, weights: Weights) -> int:
        return len(weights.get(self.landmark, ())) // self._anchors_per_cell(weights)

    def _completed(self, build: Build, known: Description, weights: Weights) -> Build:
        """Nothing makes these keep an output for the background, and many users number their objects from 0."""
        names = known.classes or []
        if known.has_background is None and len(names) == self.outputs(weights) and not is_background(names[0]):
            return replace(build, has_background=False)
        return build

    def _usual_anchors(self, levels: int) -> tuple[PerLevel, tuple[float, ...]]:
        return self.usual.anchor_sizes, self.usual.aspect_ratios[0]


def usual_pyramids(sizes: PerLevel, ratios: tuple[float, ...]) -> Iterator[tuple[Backbone, Build]]:
    on_resnet = Build((2, 3, 4), "p6p7", 256, sizes, (ratios,) * 5)
    # At 256 channels the heads would do twenty times the work of the MobileNet under them.
    on_mobilenet = replace(on_resnet, returned_layers=(2, 3, 5), fpn_channels=64)
    yield from ((backbone, on_resnet) for backbone in RESNETS)
    yield from ((backbone, on_mobilenet) for backbone in MOBILENETS)

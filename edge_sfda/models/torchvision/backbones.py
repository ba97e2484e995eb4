"""The ImageNet networks that may sit under a detector, with a feature pyramid or without."""

import re
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import nn
from torchvision.models import get_model
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from edge_sfda.models.interface import Weights
from edge_sfda.models.torchvision.build import Build

# Where a ResNet's children are in a Sequential.
RESNET_PLACES = {"conv1": "0", "bn1": "1", "layer1": "4", "layer2": "5", "layer3": "6", "layer4": "7"}


@dataclass(frozen=True)
class Backbone:
    """Blocks have the names that the classifier gives them."""

    prefix: ClassVar[str] = "backbone.body."

    name: str
    stages: dict[int, tuple[str, int]]  # each layer that can be returned: its block and channels
    stem: tuple[str, ...]  # the blocks at stride 4 and finer
    telltale: str  # a tensor that it has
    telltale_of_another: str  # one that only a relative has
    renamed: dict[str, str] = field(default_factory=dict)  # the blocks that the detector knows by other names

    @property
    def own_stem(self) -> tuple[str, ...]:
        return tuple(self.renamed.get(block, block) for block in self.stem)

    def own_key(self, key: str) -> str:
        """The detector's name for a tensor of the classifier."""
        block, dot, rest = key.partition(".")
        return self.prefix + self.renamed.get(block, block) + dot + rest

    def fits(self, weights: Weights) -> bool:
        return self.own_key(self.telltale) in weights and self.own_key(self.telltale_of_another) not in weights

    def check(self, build: Build) -> None:
        if list(build.returned_layers) != sorted(self.stages.keys() & set(build.returned_layers)):
            raise ValueError(f"returned_layers must rise, and be among {list(self.stages)}")
        if (build.extra_blocks == "none") != isinstance(self, PlainBackbone):
            raise ValueError('extra_blocks is "none" for a model without a pyramid, and for no other')

    def network(self, build: Build, norm: type[nn.Module] | None = None) -> nn.Module:
        blocks, channels = zip(*(self.stages[layer] for layer in build.returned_layers), strict=True)
        extra = None
        if build.extra_blocks != "pool":
            extra = LastLevelP6P7(
                build.fpn_channels if build.extra_blocks == "p6p7" else channels[-1], build.fpn_channels
            )
        names = {block: str(level) for level, block in enumerate(blocks)}
        return BackboneWithFPN(self._body(), names, list(channels), build.fpn_channels, extra, norm)

    def pyramid_in(self, weights: Weights) -> dict[str, Any]:
        """The fields of a `Build` that the tensors' shapes give away."""
        laterals = {
            int(found[1]): value
            for key, value in weights.items()
            if (found := re.fullmatch(r"backbone\.fpn\.inner_blocks\.(\d+)\.0\.weight", key)) and value.dim() == 4
        }
        layers, unused = list[int](), sorted(self.stages, reverse=True)
        for _, lateral in sorted(laterals.items(), reverse=True):
            # Where two layers are equally wide, the later one is the usual choice.
            unused = [layer for layer in unused if not layers or layer < layers[0]]
            layers[:0] = [layer for layer in unused if self.stages[layer][1] == lateral.shape[1]][:1]
        if not laterals or len(layers) < len(laterals):
            return {}
        width, p6 = len(laterals[max(laterals)]), weights.get("backbone.fpn.extra_blocks.p6.weight")
        extra = "pool" if p6 is None else "p6p7" if p6.shape[1:2] == torch.Size([width]) else "p6p7-from-body"
        return {"returned_layers": tuple(layers), "fpn_channels": width, "extra_blocks": extra}

    def without_pyramid(self) -> "PlainBackbone":
        renamed = RESNET_PLACES if "layer1" in self.stem else {}
        return PlainBackbone(self.name, self.stages, self.stem, self.telltale, self.telltale_of_another, renamed)

    def _body(self) -> nn.Module:
        # As in torchvision's detectors. The MobileNet classifiers' own norms learn their statistics ten times slower.
        network = get_model(self.name, weights=None, norm_layer=nn.BatchNorm2d)
        return getattr(network, "features", network)


class PlainBackbone(Backbone):
    """The classifier's blocks in a Sequential, as far as the one layer that it returns."""

    prefix = "backbone."

    def check(self, build: Build) -> None:
        super().check(build)
        if len(build.returned_layers) > 1:
            raise ValueError("without a pyramid, returned_layers is the last layer alone")

    def network(self, build: Build, norm: type[nn.Module] | None = None) -> nn.Module:
        last, channels = self.stages[build.returned_layers[0]]
        names, blocks = zip(*self._body().named_children(), strict=True)
        network: Any = nn.Sequential(*blocks[: names.index(last) + 1])
        network.out_channels = channels
        return network

    def pyramid_in(self, weights: Weights) -> dict[str, Any]:
        for layer, (block, channels) in reversed(self.stages.items()):
            if any(key.startswith(self.own_key(f"{block}.")) for key in weights):
                return {"returned_layers": (layer,), "fpn_channels": channels}
        return {}


def _resnet(depth: int, blocks: int) -> Backbone:
    """`blocks` counts those of its third layer."""
    width, last = (256, "conv3") if depth >= 50 else (64, "conv2")
    stages = {layer: (f"layer{layer}", width * 2 ** (layer - 1)) for layer in (1, 2, 3, 4)}
    relative = f"layer3.{blocks - 1}.conv3" if depth == 34 else f"layer3.{blocks}.{last}"
    telltales = f"layer3.{blocks - 1}.{last}.weight", f"{relative}.weight"
    return Backbone(f"resnet{depth}", stages, ("conv1", "bn1", "layer1"), *telltales)


def _mobilenet(version: str, channels: dict[int, int], telltale: str) -> Backbone:
    """`channels` is by the block that begins each stage."""
    stages = {layer: (str(block), width) for layer, (block, width) in enumerate(channels.items())}
    stem = tuple(map(str, range(list(channels)[2])))
    return Backbone(f"mobilenet_{version}", stages, stem, telltale, "conv1.weight")


RESNETS = (
    _resnet(18, 2),
    _resnet(34, 6),
    _resnet(50, 6),
    _resnet(101, 23),
    _resnet(152, 36),
)
MOBILENETS = (
    _mobilenet("v2", {0: 32, 2: 24, 4: 32, 7: 64, 14: 160, 18: 1280}, "1.conv.1.weight"),
    _mobilenet("v3_small", {0: 16, 1: 16, 2: 24, 4: 40, 9: 96, 12: 576}, "1.block.1.fc1.weight"),
    _mobilenet("v3_large", {0: 16, 2: 24, 4: 40, 7: 80, 13: 160, 16: 960}, "1.block.1.0.weight"),
)
BACKBONES = {backbone.name: backbone for backbone in (*RESNETS, *MOBILENETS)}

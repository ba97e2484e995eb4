"""The detectors that users put together from a backbone, a pyramid and anchors of their choice."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn
from torchvision.models import list_models
from torchvision.models.detection.anchor_utils import AnchorGenerator

from edge_sfda.models.interface import Weights
from edge_sfda.models.spec import ModelOptions
from edge_sfda.models.torchvision.architecture import Architecture
from edge_sfda.models.torchvision.backbones import Backbone
from edge_sfda.models.torchvision.build import Build, PerLevel, StatedBuild
from edge_sfda.models.torchvision.description import Description, TorchvisionSpec
from edge_sfda.models.torchvision.published import body_weights


@dataclass(frozen=True)
class ModularArchitecture(Architecture):
    backbone: Backbone
    usual: Build

    @abstractmethod
    def _network(self, build: Build, **arguments: Any) -> nn.Module:
        """The stock class, given the settings and the arguments that all families take."""

    @abstractmethod
    def _completed(self, build: Build, known: Description, weights: Weights) -> Build:
        """With the fields that are this family's own."""

    @abstractmethod
    def _usual_anchors(self, levels: int) -> tuple[PerLevel, tuple[float, ...]]:
        """The sizes that torchvision gives such a pyramid, if it has any, and its aspect ratios."""

    @abstractmethod
    def _anchors_per_cell(self, weights: Weights) -> int: ...

    def fits(self, weights: Weights) -> bool:
        return self.landmark in weights and self.backbone.fits(weights)

    def build_of(self, known: Description, weights: Weights) -> Build | None:
        """What the description says, and the rest from the weights' shapes or from torchvision's defaults."""
        if not self.fits(weights):
            raise ValueError("it has the tensors of another architecture")
        stated = known.model_dump(include=set(StatedBuild.model_fields), exclude_none=True)
        build = replace(self.usual, **self.backbone.pyramid_in(weights) | stated)
        self.backbone.check(build)
        if self.needs_background and not build.has_background:
            raise ValueError("has_background is false, but this family always has one")
        build = self._with_anchors(build, stated, self._anchors_per_cell(weights))
        return self._worth_stating(self._completed(build, known, weights))

    def untrained(
        self, classes: tuple[str, ...], options: ModelOptions, backbone: str | Path | None
    ) -> tuple[TorchvisionSpec, Weights]:
        spec, fresh = super().untrained(classes, options, None)
        return spec, fresh | body_weights(backbone, self.backbone, fresh) if backbone else fresh

    def _usual_build(self) -> Build | None:
        return self._worth_stating(self.usual)

    def _worth_stating(self, build: Build) -> Build | None:
        return None if build == self.usual and self.name in list_models() else build

    def _with_anchors(self, build: Build, stated: dict[str, Any], per_cell: int) -> Build:
        levels = len(build.strides)
        sizes, ratios = self._usual_anchors(levels)
        sizes, ratios = stated.get("anchor_sizes", sizes), stated.get("aspect_ratios", ratios)
        # AnchorGenerator's shorthands: one size for each level, and the same ratios on all.
        by_level = tuple(each if isinstance(each, tuple) else (each,) for each in sizes)
        shapes = ratios if ratios and isinstance(ratios[0], tuple) else (ratios,) * levels
        counts = {len(one) * len(other) for one, other in zip(by_level, shapes, strict=False)}
        if len(by_level) != levels or len(shapes) != levels or counts != {per_cell}:
            raise ValueError(
                f"it has {levels} feature maps with {per_cell} anchors per cell. "
                "Give its anchor_sizes and aspect_ratios, one list for each map, in its .json file"
            )
        return replace(build, anchor_sizes=by_level, aspect_ratios=shapes)

    def _construct(self, spec: TorchvisionSpec) -> nn.Module:
        build = spec.build or self.usual
        return self._network(
            build,
            anchors=AnchorGenerator(build.anchor_sizes, build.aspect_ratios),
            num_classes=len(spec.classes) - spec.first_output,
            min_size=spec.min_size,
            max_size=spec.max_size,
            **self._usual_settings() | spec.settings,
        )

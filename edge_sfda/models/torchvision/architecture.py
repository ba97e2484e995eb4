"""What torchvision's detectors share: being put together from a description, and loading weights strictly."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torchvision.models import get_model_weights, list_models
from torchvision.models.detection.anchor_utils import AnchorGenerator

from edge_sfda.errors import InputError
from edge_sfda.models.checkpoints.state_dict import require_shapes
from edge_sfda.models.interface import Detector, Weights
from edge_sfda.models.torchvision.backbones import Backbone
from edge_sfda.models.torchvision.build import Build, PerLevel, StatedBuild
from edge_sfda.models.torchvision.description import DEFAULT_NORM_EPS, Description, TorchvisionSpec
from edge_sfda.models.torchvision.published import fetch
from edge_sfda.models.torchvision.settings import USUAL_NORMALISATION, Settings, StatedSettings
from edge_sfda.structures import Detections

RENAMED_KEYS = (  # since torchvision 0.13
    (r"^(rpn\.head\.conv)\.(weight|bias)$", r"\1.0.0.\2"),
    (r"^(backbone\.fpn\.(?:inner|layer)_blocks\.\d+)\.(weight|bias)$", r"\1.0.\2"),
)


@dataclass(frozen=True)
class Architecture(ABC):
    """One family on one backbone. Its methods raise ValueError for weights or descriptions that do not fit."""

    landmark: ClassVar[str]  # a tensor that only this family has, with a row for each output
    needs_background: ClassVar[bool]  # among its outputs

    name: str
    backbone: Backbone
    usual: Build
    input_sizes: tuple[int, int] = (800, 1333)
    published_norm_eps: float = DEFAULT_NORM_EPS

    @abstractmethod
    def detector(
        self, spec: TorchvisionSpec, weights: Weights, device: torch.device, live_norms: bool, compact: bool
    ) -> Detector:
        """It shares those of `weights` that are already in its layout, and none needs a gradient."""

    @abstractmethod
    def _usual_settings(self) -> Settings:
        """Those that are this family's own, as the constructor sets them."""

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
        """Whether the weights look like this architecture's, as opposed to its relatives'."""
        return self.landmark in weights and self.backbone.fits(weights)

    def build_of(self, known: Description, weights: Weights) -> Build:
        """What the description says, and the rest from the weights' shapes or from torchvision's defaults."""
        if not self.fits(weights):
            raise ValueError("it has the tensors of another architecture")
        stated = known.model_dump(include=set(StatedBuild.model_fields), exclude_none=True)
        build = replace(self.usual, **self.backbone.pyramid_in(weights) | stated)
        if list(build.returned_layers) != sorted(self.backbone.stages.keys() & set(build.returned_layers)):
            raise ValueError(f"returned_layers must rise, and be among {list(self.backbone.stages)}")
        if self.needs_background and not build.has_background:
            raise ValueError("has_background is false, but this family always has one")
        return self._completed(self._with_anchors(build, stated, self._anchors_per_cell(weights)), known, weights)

    def settings_of(self, known: Description, name: str) -> Settings:
        """Those that the description changes."""
        usual = USUAL_NORMALISATION | self._usual_settings()
        stated = known.model_dump(include=set(StatedSettings.model_fields), exclude_none=True)
        if foreign := [key for key in stated if key not in usual]:
            raise InputError(
                f"{name} is a {self.name}, which has no {' or '.join(foreign)}. "
                f"Its .json file may set {', '.join(usual)}."
            )
        return {key: value for key, value in stated.items() if value != usual[key]}

    def worth_stating(self, build: Build) -> Build | None:
        """A constructor's name says everything about a model that it made."""
        return None if build == self.usual and self.name in list_models() else build

    def published(self) -> tuple[TorchvisionSpec, Weights]:
        """torchvision's COCO weights."""
        if self.name not in list_models():
            raise InputError(f"torchvision publishes no weights for {self.name}.")
        coco = get_model_weights(self.name).COCO_V1
        classes = tuple(coco.meta["categories"])
        return TorchvisionSpec(self.name, classes, *self.input_sizes, self.published_norm_eps), fetch(
            coco, self.landmark
        )

    def fresh_weights(self, spec: TorchvisionSpec) -> Weights:
        return dict(self._construct(spec).state_dict())

    def check(self, spec: TorchvisionSpec, weights: Weights) -> None:
        with torch.device("meta"):
            require_shapes(weights, self._construct(spec).state_dict())

    def stock(self, spec: TorchvisionSpec, weights: Weights, device: torch.device) -> Callable[[Tensor], Detections]:
        """Unmodified torchvision inference on one frame: the reference for everything of ours."""
        network = self._load(spec, weights, device)

        @torch.inference_mode()
        def detect(frame: Tensor) -> Detections:
            [found] = network([frame.to(device, torch.float32, copy=True).div_(255)])
            return Detections(found["boxes"], found["scores"], found["labels"] + spec.first_output).cpu()

        return detect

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

    def _load(
        self,
        spec: TorchvisionSpec,
        weights: Weights,
        device: torch.device,
        retype: Callable[[Any], None] = lambda _: None,
    ) -> Any:
        with torch.device("meta"):  # skips a random initialisation that would be thrown away
            network = self._construct(spec)
        retype(network)
        tensors = {
            key: weights.get(key, torch.zeros(())).to(device, blank.dtype)
            for key, blank in network.state_dict().items()
        }
        network.load_state_dict(tensors, assign=True)
        for module in network.modules():
            if isinstance(module, nn.BatchNorm2d):
                # torch's own batch norm rejects zero, and this changes no float32 variance that matters.
                module.eps = max(spec.norm_eps, 1e-30)
        return network.eval()


def with_current_keys(weights: Weights) -> Weights:
    for old, new in RENAMED_KEYS:
        weights = {re.sub(old, new, key): value for key, value in weights.items()}
    return weights

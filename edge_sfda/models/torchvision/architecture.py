"""What torchvision's detectors share: being built to a description, and loading weights strictly."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torchvision.models import get_model_weights, list_models

from edge_sfda.errors import InputError
from edge_sfda.models.checkpoints.state_dict import require_shapes
from edge_sfda.models.interface import Detector, Weights
from edge_sfda.models.spec import ModelOptions
from edge_sfda.models.torchvision.build import USUAL_NORMALISATION, Build, Settings, StatedSettings
from edge_sfda.models.torchvision.description import DEFAULT_NORM_EPS, Description, TorchvisionSpec
from edge_sfda.models.torchvision.published import fetch
from edge_sfda.structures import Detections

RENAMED_KEYS = (  # since torchvision 0.13
    (r"^(rpn\.head\.conv)\.(weight|bias)$", r"\1.0.0.\2"),
    (r"^(backbone\.fpn\.(?:inner|layer)_blocks\.\d+)\.(weight|bias)$", r"\1.0.\2"),
)
RENAMED_IN_RETINANET = tuple(
    (rf"^(head\.\w+\.conv)\.{2 * layer}\.(weight|bias)$", rf"\1.{layer}.0.\2") for layer in range(4)
)


@dataclass(frozen=True)
class Architecture(ABC):
    """One family on one backbone. Its methods raise ValueError for weights or descriptions that do not fit."""

    landmark: ClassVar[str]  # its class layer, by which its state dict is found in a checkpoint
    needs_background: ClassVar[bool] = True  # among its outputs

    name: str
    _: KW_ONLY
    input_sizes: tuple[int, int] = (800, 1333)
    norm_eps: float = DEFAULT_NORM_EPS
    published_norm_eps: float | None = None  # if that differs
    carried: tuple[str, ...] = ()  # the beginnings of keys that only pass through, from the input to the result

    @abstractmethod
    def detector(
        self, spec: TorchvisionSpec, weights: Weights, device: torch.device, live_norms: bool, compact: bool
    ) -> Detector:
        """It shares those of `weights` that are already in its layout, and none needs a gradient."""

    @abstractmethod
    def _usual_settings(self) -> Settings:
        """Those that are this family's own, as the constructor sets them."""

    @abstractmethod
    def fits(self, weights: Weights) -> bool:
        """Whether the weights look like this architecture's, as opposed to its relatives'."""

    @abstractmethod
    def build_of(self, known: Description, weights: Weights) -> Build | None:
        """How it was put together. A constructor's name says everything about a model that it made."""

    @abstractmethod
    def outputs(self, weights: Weights) -> int:
        """How many classes the network scores."""

    @abstractmethod
    def _construct(self, spec: TorchvisionSpec) -> nn.Module:
        """The stock class, with random weights."""

    def sizes_from(self, *sources: ModelOptions) -> tuple[int, int]:
        """`min_size` and `max_size`. An earlier source wins."""
        short, long = self.input_sizes
        for source in reversed(sources):
            short, long = source.min_size or short, source.max_size or long
        return short, long

    def settings_of(self, known: Description, weights: Weights, name: str) -> Settings:
        """Those that differ from the constructor's."""
        usual = USUAL_NORMALISATION | self._usual_settings()
        stated = self._settings_in(weights) | known.model_dump(
            include=set(StatedSettings.model_fields), exclude_none=True
        )
        if foreign := [key for key in stated if key not in usual]:
            raise InputError(
                f"{name} is a {self.name}, which has no {' or '.join(foreign)}. "
                f"Its .json file may set {', '.join(usual)}."
            )
        return {key: value for key, value in stated.items() if value != usual[key]}

    def untrained(
        self, classes: tuple[str, ...], options: ModelOptions, backbone: str | Path | None
    ) -> tuple[TorchvisionSpec, Weights]:
        """Random weights, but for those of `backbone`: "imagenet", or a checkpoint file."""
        if backbone:
            raise InputError(f"--backbone does not apply to {self.name}. Start from --model torchvision:{self.name}.")
        spec = TorchvisionSpec(
            self.name,
            classes,
            *self.sizes_from(options),
            self.norm_eps,
            self._usual_build(),
            pixel_range=options.pixel_range,
        )
        return spec, self.fresh_weights(spec)

    def published(self) -> tuple[TorchvisionSpec, Weights]:
        """torchvision's COCO weights."""
        if self.name not in list_models():
            raise InputError(f"torchvision publishes no weights for {self.name}.")
        coco = get_model_weights(self.name).COCO_V1
        classes = tuple(coco.meta["categories"])
        eps = self.norm_eps if self.published_norm_eps is None else self.published_norm_eps
        return TorchvisionSpec(self.name, classes, *self.input_sizes, eps), fetch(coco, self.landmark)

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

    def _usual_build(self) -> Build | None:
        return None

    def _settings_in(self, weights: Weights) -> Settings:
        """Those that the tensors give away."""
        return {}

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
    is_old_retinanet = "head.classification_head.conv.2.weight" in weights  # which is a ReLU in an FCOS
    for old, new in RENAMED_KEYS + (RENAMED_IN_RETINANET if is_old_retinanet else ()):
        weights = {re.sub(old, new, key): value for key, value in weights.items()}
    return weights

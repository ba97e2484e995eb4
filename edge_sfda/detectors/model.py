"""A model as users store it: a state dict and its description."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from edge_sfda.detectors.architecture import Architecture, with_current_keys
from edge_sfda.detectors.backbones import BACKBONES
from edge_sfda.detectors.checkpoint import Weights, first_non_finite, read_weights
from edge_sfda.detectors.faster_rcnn.architectures import FASTER_RCNNS
from edge_sfda.detectors.fcos.architectures import FCOSES
from edge_sfda.detectors.imagenet import body_weights
from edge_sfda.detectors.protocol import Detector, Footprint
from edge_sfda.detectors.spec import (
    NO_OPTIONS,
    Description,
    ModelOptions,
    ModelSpec,
    complete_classes,
    numbered_classes,
    read_description,
)
from edge_sfda.errors import DivergedError, InputError
from edge_sfda.files import save_tensors, write_json
from edge_sfda.structures import Detections

log = logging.getLogger(__name__)

PUBLISHED_PREFIX = "torchvision:"
ARCHITECTURES: dict[str, Architecture] = {each.name: each for each in (*FASTER_RCNNS, *FCOSES)}
LANDMARKS = tuple(dict.fromkeys(each.landmark for each in ARCHITECTURES.values()))


@dataclass(frozen=True)
class Model:
    spec: ModelSpec
    weights: Weights
    # A compact model's box head is rounded to half precision. These are the tensors from before, which it saves.
    unrounded: Weights = field(default_factory=dict)

    @property
    def footprint(self) -> Footprint:
        return _architecture(self.spec.arch).footprint(self.spec)

    def detector(self, device: torch.device, live_norms: bool = False) -> Detector:
        return _architecture(self.spec.arch).detector(self.spec, self.weights, device, live_norms, bool(self.unrounded))

    def arranged(self, device: torch.device, compact: bool = False) -> "Model":
        """The model in the place and layout that its detectors use, so that they all share one set of tensors.

        Ask for `compact` only if the heads will stay frozen.
        """
        weights = _architecture(self.spec.arch).detector(self.spec, self.weights, device, False, compact).weights()
        rounded = [key for key, own in weights.items() if own.dtype in (torch.float16, torch.bfloat16)]
        return Model(self.spec, weights, {key: self.weights[key] for key in rounded})

    def changed(self, weights: Weights) -> "Model":
        return replace(self, weights=self.weights | weights)

    def for_range(self, pixel_range: tuple[float, float] | None) -> "Model":
        return replace(self, spec=replace(self.spec, pixel_range=pixel_range))

    def stock(self, device: torch.device) -> Callable[[Tensor], Detections]:
        return _architecture(self.spec.arch).stock(self.spec, self.weights, device)

    def with_classes(self, classes: tuple[str, ...]) -> "Model":
        """The same model, with untrained layers wherever the class count sets the shape."""
        spec = replace(self.spec, classes=classes)
        fresh = _architecture(spec.arch).fresh_weights(spec)
        return Model(
            spec,
            {key: old if old.shape == fresh[key].shape else fresh[key] for key, old in self.weights.items()},
        )

    def moved_toward(self, other: "Model", share: float) -> "Model":
        return self.changed(
            {
                key: own.lerp(other.weights[key], share)
                for key, own in self.weights.items()
                if own.is_floating_point() and not own.is_set_to(other.weights[key])
            }
        )

    def save(self, path: Path) -> None:
        if key := first_non_finite(self.weights):
            raise DivergedError(f"Training left non-finite values in {key}, so no model was saved.")
        as_float32 = {
            key: (value.float() if value.is_floating_point() else value).cpu().contiguous()
            for key, value in (self.weights | self.unrounded).items()
        }
        write_json(path.with_suffix(".json"), self.spec.described())
        save_tensors(path, as_float32)


def load_model(source: str | Path, options: ModelOptions = NO_OPTIONS) -> Model:
    """Load a checkpoint file, or `torchvision:<constructor>`, which alone may download."""
    name = str(source)
    if name.startswith(PUBLISHED_PREFIX):
        published, weights = _architecture(name.removeprefix(PUBLISHED_PREFIX)).published()
        description = Description(**published.described())
    else:
        weights = read_weights(Path(source), LANDMARKS)
        description = read_description(Path(source))
    weights, known = with_current_keys(weights), description.overridden_by(options)
    architecture = _architecture(known.arch or _recognise(weights, name))
    try:
        spec = _resolve(architecture, known, weights, name)
        architecture.check(spec, weights)
    except ValueError as error:
        raise InputError(f"{name} is not a {architecture.name}: {error}.") from error
    if key := first_non_finite(weights):
        raise InputError(f"{name} is damaged: {key} holds NaN or infinity.")
    return Model(spec, weights)


def untrained_model(
    arch: str, classes: tuple[str, ...], options: ModelOptions = NO_OPTIONS, backbone: str | Path | None = None
) -> Model:
    """Random weights, but for those of `backbone`: "imagenet", or a checkpoint file."""
    architecture = _architecture(arch)
    sizes = options.min_size or architecture.input_sizes[0], options.max_size or architecture.input_sizes[1]
    build = architecture.worth_stating(architecture.usual)
    spec = ModelSpec(arch, classes, *sizes, pixel_range=options.pixel_range, build=build)
    fresh = Model(spec, architecture.fresh_weights(spec))
    return fresh.changed(body_weights(backbone, architecture.backbone, fresh.weights)) if backbone else fresh


def _architecture(arch: str) -> Architecture:
    if arch not in ARCHITECTURES:
        raise InputError(f"Unknown architecture {arch!r}. Choose from {', '.join(ARCHITECTURES)}.")
    return ARCHITECTURES[arch]


def _resolve(architecture: Architecture, known: Description, weights: Weights, name: str) -> ModelSpec:
    """Fill the gaps from the weights and the constructor's defaults, and say so."""
    build = architecture.build_of(known, weights)
    count = len(weights[architecture.landmark]) + (not build.has_background)
    min_size, max_size = architecture.input_sizes
    spec = ModelSpec(
        architecture.name,
        complete_classes(known.classes, count, name) if known.classes else numbered_classes(count),
        known.min_size or min_size,
        known.max_size or max_size,
        known.norm_eps,
        known.pixel_range,
        architecture.worth_stating(build),
    )
    assumed = [f"{key} {getattr(spec, key)}" for key in ("arch", "min_size", "max_size") if not getattr(known, key)]
    if spec.build:  # no constructor vouches for these
        described = spec.described()
        assumed += [
            f"{key} {described[key]}" for key in ("anchor_sizes", "norm_eps") if key not in known.model_fields_set
        ]
    if not known.classes:
        assumed.append(f"{count - 1} classes known by id only")
    if assumed:
        log.warning("%s: assuming %s.", name, ", ".join(assumed))
    return spec


def _recognise(weights: Weights, name: str) -> str:
    matches = [arch for arch, architecture in ARCHITECTURES.items() if architecture.fits(weights)]
    if not matches:
        raise InputError(
            f"{name} is not a Faster R-CNN or an FCOS with a feature pyramid on one of {', '.join(BACKBONES)}."
        )
    if len(matches) > 1:
        raise InputError(
            f"{name} could be {' or '.join(matches)}: they share every tensor shape and differ in "
            "input size. Say which with --arch."
        )
    return matches[0]

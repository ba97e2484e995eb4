"""A model as users store it: a state dict and its description."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from edge_sfda.detectors.architecture import with_current_keys
from edge_sfda.detectors.catalogue import LANDMARKS, architecture_named, recognise, resolve
from edge_sfda.detectors.checkpoint import Weights, first_non_finite, read_weights
from edge_sfda.detectors.footprint import Footprint
from edge_sfda.detectors.imagenet import body_weights
from edge_sfda.detectors.protocol import Detector
from edge_sfda.detectors.spec import (
    NO_OPTIONS,
    Description,
    ModelOptions,
    ModelSpec,
    read_description,
)
from edge_sfda.errors import DivergedError, InputError
from edge_sfda.files import save_tensors, write_json
from edge_sfda.structures import Detections

PUBLISHED_PREFIX = "torchvision:"


@dataclass(frozen=True)
class Model:
    spec: ModelSpec
    weights: Weights
    # A compact model's box head is rounded to half precision. These are the tensors from before, which it saves.
    unrounded: Weights = field(default_factory=dict)

    @property
    def footprint(self) -> Footprint:
        return architecture_named(self.spec.arch).footprint(self.spec)

    def detector(self, device: torch.device, live_norms: bool = False) -> Detector:
        return architecture_named(self.spec.arch).detector(
            self.spec, self.weights, device, live_norms, bool(self.unrounded)
        )

    def arranged(self, device: torch.device, compact: bool = False) -> "Model":
        """The model in the place and layout that its detectors use, so that they all share one set of tensors.

        Ask for `compact` only if the heads will stay frozen.
        """
        weights = architecture_named(self.spec.arch).detector(self.spec, self.weights, device, False, compact).weights()
        rounded = [key for key, own in weights.items() if own.dtype in (torch.float16, torch.bfloat16)]
        return Model(self.spec, weights, {key: self.weights[key] for key in rounded})

    def changed(self, weights: Weights) -> "Model":
        return replace(self, weights=self.weights | weights)

    def for_range(self, pixel_range: tuple[float, float] | None) -> "Model":
        return replace(self, spec=replace(self.spec, pixel_range=pixel_range))

    def stock(self, device: torch.device) -> Callable[[Tensor], Detections]:
        return architecture_named(self.spec.arch).stock(self.spec, self.weights, device)

    def with_classes(self, classes: tuple[str, ...]) -> "Model":
        """The same model, with untrained layers wherever the class count sets the shape."""
        spec = replace(self.spec, classes=classes)
        fresh = architecture_named(spec.arch).fresh_weights(spec)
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
        published, weights = architecture_named(name.removeprefix(PUBLISHED_PREFIX)).published()
        description = Description(**published.described())
    else:
        weights = read_weights(Path(source), LANDMARKS)
        description = read_description(Path(source))
    weights = with_current_keys(weights)
    architecture = architecture_named(options.arch or description.arch or recognise(weights, name))
    try:
        spec = resolve(architecture, description, options, weights, name)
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
    architecture = architecture_named(arch)
    sizes = options.min_size or architecture.input_sizes[0], options.max_size or architecture.input_sizes[1]
    build = architecture.worth_stating(architecture.usual)
    spec = ModelSpec(arch, classes, *sizes, pixel_range=options.pixel_range, build=build)
    fresh = Model(spec, architecture.fresh_weights(spec))
    return fresh.changed(body_weights(backbone, architecture.backbone, fresh.weights)) if backbone else fresh

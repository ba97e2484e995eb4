"""A torchvision detector as users store it: a state dict and its description."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from edge_sfda.errors import InputError
from edge_sfda.files import write_tensors
from edge_sfda.models.checkpoints.state_dict import read_weights
from edge_sfda.models.interface import Detector, Weights
from edge_sfda.models.model import Model, Predictor, first_non_finite
from edge_sfda.models.spec import NO_OPTIONS, ModelOptions
from edge_sfda.models.torchvision.architecture import with_current_keys
from edge_sfda.models.torchvision.catalogue import LANDMARKS, architecture_named, architecture_of, resolve
from edge_sfda.models.torchvision.description import Description, TorchvisionSpec, read_description
from edge_sfda.models.torchvision.faster_rcnn.masks import masks_for

PUBLISHED_PREFIX = "torchvision:"


@dataclass(frozen=True)
class TorchvisionModel(Model):
    suffix = ".pth"

    spec: TorchvisionSpec
    weights: Weights
    # A compact model's box head is rounded to half precision. These are the tensors from before, which it saves.
    unrounded: Weights = field(default_factory=dict)
    carried: Weights = field(default_factory=dict)  # a mask branch, which stays on the CPU until it is saved again

    @classmethod
    def recognises(cls, source: str) -> bool:
        return source.startswith(PUBLISHED_PREFIX)

    @classmethod
    def load(cls, source: str, options: ModelOptions) -> "TorchvisionModel":
        if source.startswith(PUBLISHED_PREFIX):
            published, weights = architecture_named(source.removeprefix(PUBLISHED_PREFIX)).published()
            description = Description(**published.described())
        else:
            weights = read_weights(Path(source), LANDMARKS)
            description = read_description(Path(source))
        weights = with_current_keys(weights)
        architecture = architecture_of(weights, options.arch or description.arch, source)
        carried = {key: weights.pop(key) for key in list(weights) if key.startswith(architecture.carried)}
        if architecture.carried and not carried:
            raise InputError(f"{source} is not a {architecture.name}: it has no mask branch.")
        try:
            spec = resolve(architecture, description, options, weights, source)
            architecture.check(spec, weights)
        except ValueError as error:
            raise InputError(f"{source} is not a {architecture.name}: {error}.") from error
        if key := first_non_finite(weights | carried):
            raise InputError(f"{source} is damaged: {key} holds NaN or infinity.")
        return cls(spec, weights, carried=carried)

    def write(self, path: Path) -> None:
        as_float32 = {
            key: (value.float() if value.is_floating_point() else value).cpu().contiguous()
            for key, value in (self.weights | self.unrounded | self.carried).items()
        }
        write_tensors(path, as_float32)

    def detector(self, device: torch.device, live_norms: bool = False) -> Detector:
        return architecture_named(self.spec.arch).detector(
            self.spec, self.weights, device, live_norms, bool(self.unrounded)
        )

    def tensors(self) -> Weights:
        return self.weights

    def changed(self, tensors: Weights) -> "TorchvisionModel":
        return replace(self, weights=self.weights | tensors)

    def arranged(self, device: torch.device, compact: bool = False) -> "TorchvisionModel":
        weights = architecture_named(self.spec.arch).detector(self.spec, self.weights, device, False, compact).weights()
        rounded = [key for key, own in weights.items() if own.dtype in (torch.float16, torch.bfloat16)]
        return replace(self, weights=weights, unrounded={key: self.weights[key] for key in rounded})

    def release(self) -> None:
        self.weights.clear()

    def stock(self, device: torch.device) -> Predictor:
        return architecture_named(self.spec.arch).stock(self.spec, self.weights, device)

    def with_classes(self, classes: tuple[str, ...]) -> "TorchvisionModel":
        spec = replace(self.spec, classes=classes)
        fresh = architecture_named(spec.arch).fresh_weights(spec)
        return TorchvisionModel(
            spec,
            {key: old if old.shape == fresh[key].shape else fresh[key] for key, old in self.weights.items()},
            carried=masks_for(self.carried, self.spec.classes, classes),
        )


def untrained_model(
    arch: str, classes: tuple[str, ...], options: ModelOptions = NO_OPTIONS, backbone: str | Path | None = None
) -> TorchvisionModel:
    """Random weights, but for those of `backbone`: "imagenet", or a checkpoint file."""
    architecture = architecture_named(arch)
    if architecture.carried:
        raise InputError(
            f"A new {arch} would need mask labels, and only boxes are read. "
            f"Use --arch {arch.replace('mask', 'faster')}, or fine-tune a trained one with --model."
        )
    return TorchvisionModel(*architecture.untrained(classes, options, backbone))

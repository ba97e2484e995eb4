"""The supported architectures, and telling which one a file holds."""

import logging

from edge_sfda.errors import InputError
from edge_sfda.models.class_names import complete_classes, is_background, numbered_classes, recorded_classes
from edge_sfda.models.interface import Weights
from edge_sfda.models.spec import ModelOptions
from edge_sfda.models.torchvision.architecture import Architecture
from edge_sfda.models.torchvision.backbones import BACKBONES
from edge_sfda.models.torchvision.description import Description, TorchvisionSpec
from edge_sfda.models.torchvision.faster_rcnn.architectures import FASTER_RCNNS
from edge_sfda.models.torchvision.fcos.architectures import FCOSES

log = logging.getLogger(__name__)

ARCHITECTURES: dict[str, Architecture] = {each.name: each for each in (*FASTER_RCNNS, *FCOSES)}
LANDMARKS = tuple(dict.fromkeys(each.landmark for each in ARCHITECTURES.values()))


def architecture_named(arch: str) -> Architecture:
    if arch not in ARCHITECTURES:
        raise InputError(f"Unknown architecture {arch!r}. Choose from {', '.join(ARCHITECTURES)}.")
    return ARCHITECTURES[arch]


def resolve(
    architecture: Architecture, description: Description, options: ModelOptions, weights: Weights, name: str
) -> TorchvisionSpec:
    """Fill the gaps from the weights and the constructor's defaults, and say so."""
    known, outputs = description.overridden_by(options), len(weights.get(architecture.landmark, ()))
    # The description's names show whether there is an output for the background. --classes only renames.
    telling = description.classes and len(description.classes) in (outputs - 1, outputs)
    build = architecture.build_of(description if telling else known, weights)
    count = outputs + (not build.has_background)
    classes = _classes(description, options, count, name)
    if known.num_classes not in (None, outputs, len(known.classes or classes)):
        raise InputError(f"{name} has outputs for {outputs} classes, but its num_classes is {known.num_classes}.")
    min_size, max_size = architecture.input_sizes
    spec = TorchvisionSpec(
        architecture.name,
        classes,
        known.min_size or min_size,
        known.max_size or max_size,
        known.norm_eps,
        architecture.worth_stating(build),
        architecture.settings_of(known, name),
        pixel_range=known.pixel_range,
    )
    assumed = [f"{key} {getattr(spec, key)}" for key in ("arch", "min_size", "max_size") if not getattr(known, key)]
    if spec.build:  # no constructor vouches for these
        described = spec.described()
        assumed += [
            f"{key} {described[key]}" for key in ("anchor_sizes", "norm_eps") if key not in known.model_fields_set
        ]
    if not architecture.needs_background and known.has_background is None and known.classes:
        assumed += [] if is_background(known.classes[0]) else [f"output 0 is {classes[spec.first_output]}"]
    if not known.classes:
        assumed.append(f"{count - 1} classes known by id only")
    if assumed:
        log.warning("%s: assuming %s.", name, ", ".join(assumed))
    return spec


def _classes(description: Description, options: ModelOptions, count: int, name: str) -> tuple[str, ...]:
    if options.classes:
        return complete_classes(options.classes, count, name, description.classes or ())
    if not description.classes:
        return numbered_classes(count)
    return (recorded_classes if description.is_a_record else complete_classes)(description.classes, count, name)


def recognise(weights: Weights, name: str) -> str:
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

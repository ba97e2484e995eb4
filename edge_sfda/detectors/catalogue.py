"""The supported architectures, and telling which one a file holds."""

import logging

from edge_sfda.detectors.architecture import Architecture
from edge_sfda.detectors.backbones import BACKBONES
from edge_sfda.detectors.checkpoint import Weights
from edge_sfda.detectors.faster_rcnn.architectures import FASTER_RCNNS
from edge_sfda.detectors.fcos.architectures import FCOSES
from edge_sfda.detectors.spec import Description, ModelSpec, complete_classes, numbered_classes
from edge_sfda.errors import InputError

log = logging.getLogger(__name__)

ARCHITECTURES: dict[str, Architecture] = {each.name: each for each in (*FASTER_RCNNS, *FCOSES)}
LANDMARKS = tuple(dict.fromkeys(each.landmark for each in ARCHITECTURES.values()))


def architecture_named(arch: str) -> Architecture:
    if arch not in ARCHITECTURES:
        raise InputError(f"Unknown architecture {arch!r}. Choose from {', '.join(ARCHITECTURES)}.")
    return ARCHITECTURES[arch]


def resolve(architecture: Architecture, known: Description, weights: Weights, name: str) -> ModelSpec:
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

"""The supported architectures, and telling which one a file holds."""

import logging

from edge_sfda.errors import InputError
from edge_sfda.models.class_names import BACKGROUND, complete_classes, is_background, numbered_classes, recorded_classes
from edge_sfda.models.interface import Weights
from edge_sfda.models.spec import ModelOptions
from edge_sfda.models.torchvision.architecture import Architecture
from edge_sfda.models.torchvision.backbones import BACKBONES
from edge_sfda.models.torchvision.description import Description, TorchvisionSpec, first_label_of
from edge_sfda.models.torchvision.faster_rcnn.architectures import FASTER_RCNNS, MASK_RCNNS
from edge_sfda.models.torchvision.faster_rcnn.masks import MASK_KEYS
from edge_sfda.models.torchvision.fcos.architectures import FCOSES
from edge_sfda.models.torchvision.retinanet.architectures import RETINANETS
from edge_sfda.models.torchvision.ssd.architectures import SSDS

log = logging.getLogger(__name__)

ARCHITECTURES: dict[str, Architecture] = {
    each.name: each for each in (*FASTER_RCNNS, *MASK_RCNNS, *FCOSES, *RETINANETS, *SSDS)
}
LANDMARKS = tuple(dict.fromkeys(each.landmark for each in ARCHITECTURES.values()))
CHOICES = (
    "fasterrcnn_BACKBONE_fpn, maskrcnn_BACKBONE_fpn, retinanet_BACKBONE_fpn or fcos_BACKBONE_fpn, the first two also "
    f"without _fpn, where BACKBONE is one of {', '.join(BACKBONES)}; or "
    + ", ".join(name for name in ARCHITECTURES if name.endswith("_fpn_v2") or "_320_" in name or "ssd" in name)
)
NO_KEYPOINTS = (
    "a Keypoint R-CNN, which is not supported: nothing here could check its keypoints. Its boxes are a Faster R-CNN's. "
    "To use those alone, save its state dict without the keys that begin with roi_heads.keypoint_."
)


def architecture_named(arch: str) -> Architecture:
    if arch.startswith("keypointrcnn"):
        raise InputError(f"{arch} is {NO_KEYPOINTS}")
    if arch not in ARCHITECTURES:
        raise InputError(f"Unknown architecture {arch!r}. Choose from {CHOICES}.")
    return ARCHITECTURES[arch]


def resolve(
    architecture: Architecture, description: Description, options: ModelOptions, weights: Weights, name: str
) -> TorchvisionSpec:
    """Fill the gaps from the weights and the constructor's defaults, and say so."""
    known, outputs = description.overridden_by(options), architecture.outputs(weights)
    # The description's names show whether there is an output for the background. --classes only renames.
    telling = description.classes and len(description.classes) in (outputs - 1, outputs)
    build = architecture.build_of(description if telling else known, weights)
    count = outputs + bool(build and not build.has_background)
    classes = _classes(description, options, count, first_label_of(architecture.name, build), name)
    if known.num_classes not in (None, outputs, len(known.classes or classes)):
        raise InputError(f"{name} has outputs for {outputs} classes, but its num_classes is {known.num_classes}.")
    spec = TorchvisionSpec(
        architecture.name,
        classes,
        *architecture.sizes_from(options, description.as_options()),
        known.norm_eps if "norm_eps" in known.model_fields_set else architecture.norm_eps,
        build,
        architecture.settings_of(known, weights, name),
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


def _classes(
    description: Description, options: ModelOptions, count: int, first_label: int, name: str
) -> tuple[str, ...]:
    if options.classes:
        return complete_classes(options.classes, count, name, description.classes or ())
    if not description.classes:
        return (BACKGROUND, *map(str, range(count - 1))) if first_label else numbered_classes(count)
    if not description.is_a_record:
        return complete_classes(description.classes, count, name)
    left_out = first_label and len(description.classes) == count - 1
    return recorded_classes([BACKGROUND] * left_out + description.classes, count, name)


def architecture_of(weights: Weights, stated: str | None, name: str) -> Architecture:
    if any(key.startswith("roi_heads.keypoint_") for key in weights):
        raise InputError(f"{name} is {NO_KEYPOINTS}")
    if stated:
        return architecture_named(stated)
    has_masks = any(key.startswith(MASK_KEYS) for key in weights)
    matches = [arch for arch, each in ARCHITECTURES.items() if each.fits(weights) and bool(each.carried) == has_masks]
    if not matches:
        raise InputError(
            f"{name} is a torchvision detector, but its backbone or its head is not supported. These are: {CHOICES}."
        )
    if len(matches) > 1:
        raise InputError(
            f"{name} could be {' or '.join(matches)}: they share every tensor shape and differ in "
            "input size. Say which with --arch."
        )
    return ARCHITECTURES[matches[0]]

"""The model that `train` starts from, with classes that suit the labels."""

import logging
from collections.abc import Sequence
from pathlib import Path

from edge_sfda.data.labels.annotations import Labels
from edge_sfda.data.labels.class_matching import check_class_match, unmatched_names
from edge_sfda.errors import InputError
from edge_sfda.models.class_names import BACKGROUND, is_background
from edge_sfda.models.model import Model
from edge_sfda.models.registry import load_model
from edge_sfda.models.spec import ModelOptions
from edge_sfda.models.torchvision.model import untrained_model

log = logging.getLogger(__name__)

SMALLEST_ARCH = "fasterrcnn_mobilenet_v3_large_320_fpn"


def starting_model(
    labels: Labels, model: str | Path | None, backbone: str | Path | None, options: ModelOptions
) -> Model:
    if model:
        start = _fitted_to(labels, load_model(model, options))
        check_class_match(labels, start.spec.classes)
        return start
    classes = _class_list(labels, ())
    if options.classes:
        classes = (BACKGROUND, *(name for name in options.classes if not is_background(name)))
        if not labels.used_categories() & labels.class_of_category(classes).keys():
            raise InputError(f"No box in {labels.source} is of a class named by --classes.")
    check_class_match(labels, classes)
    if unmatched := unmatched_names(labels, classes):
        log.warning("Not trained, because --classes has no such class: %s.", ", ".join(unmatched))
    return untrained_model(options.arch or SMALLEST_ARCH, classes, options, backbone)


def _fitted_to(labels: Labels, model: Model) -> Model:
    """Keep the model's classes, and so their indices, if they cover the labels."""
    if labels.used_categories() <= labels.class_of_category(model.spec.classes).keys():
        return model
    classes = _class_list(labels, model.spec.classes)
    log.warning("The labels have classes that the model lacks. Its classes become: %s.", ", ".join(classes[1:]))
    return model.with_classes(classes)


def _class_list(labels: Labels, earlier: Sequence[str]) -> tuple[str, ...]:
    # Some tools add a category 0 that no box uses, as a background or as a parent of the others.
    used = labels.used_categories()
    return (
        BACKGROUND,
        *(name for category, name in sorted(labels.names_for(earlier).items()) if category or 0 in used),
    )

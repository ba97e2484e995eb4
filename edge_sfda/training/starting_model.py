"""The model that `train` starts from, with classes that suit the labels."""

import logging
from pathlib import Path

from edge_sfda.data.labels import Labels
from edge_sfda.detectors.model import Model, load_model, untrained_model
from edge_sfda.detectors.spec import BACKGROUND, ModelOptions, is_background
from edge_sfda.errors import InputError

log = logging.getLogger(__name__)

SMALLEST_ARCH = "fasterrcnn_mobilenet_v3_large_320_fpn"


def starting_model(
    labels: Labels, model: str | Path | None, backbone: str | Path | None, options: ModelOptions
) -> Model:
    if model:
        return _fitted_to(labels, load_model(model, options))
    classes = _class_list(labels)
    if options.classes:
        classes = (BACKGROUND, *(name for name in options.classes if not is_background(name)))
        if not labels.used_categories() & labels.class_of_category(classes).keys():
            raise InputError(f"No box in {labels.source} is of a class named by --classes.")
    return untrained_model(options.arch or SMALLEST_ARCH, classes, options, backbone)


def _fitted_to(labels: Labels, model: Model) -> Model:
    """Keep the model's classes, and so their indices, if they cover the labels."""
    if labels.used_categories() <= labels.class_of_category(model.spec.classes).keys():
        return model
    classes = _class_list(labels)
    log.warning("The labels have classes that the model lacks. Its classes become: %s.", ", ".join(classes[1:]))
    return model.with_classes(classes)


def _class_list(labels: Labels) -> tuple[str, ...]:
    # Some tools add a category 0 that no box uses, as a background or as a parent of the others.
    used = labels.used_categories()
    return (
        BACKGROUND,
        *(name for category, name in sorted(labels.categories.items()) if category or 0 in used),
    )

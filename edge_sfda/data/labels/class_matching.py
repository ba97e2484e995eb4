"""Telling the user how the labels' classes meet a model's, and refusing a match that cannot be right."""

import logging
from collections.abc import Sequence

from edge_sfda.data.labels.annotations import Labels
from edge_sfda.data.labels.class_names import has_names, nameless
from edge_sfda.errors import InputError

log = logging.getLogger(__name__)

GAP = "N/A"  # torchvision's name for the ids that COCO skips, and that YOLO's numbering of COCO closes up


def check_class_match(labels: Labels, classes: Sequence[str]) -> None:
    """Call it once in a job, when the model's classes are settled."""
    class_of, names, used = labels.class_of_category(classes), labels.names_for(classes), labels.used_categories()
    if names != labels.categories:
        log.warning(
            "Not using the class names in %s, which seem to be another data set's. To use them, give %s a classes.txt.",
            *(labels.distant_names, labels.source),
        )
    elif labels.distant_names:
        log.warning("The class names come from %s. If it is for other labels, add a classes.txt.", labels.distant_names)
    if not labels.matches_by_number(classes):
        return

    def shown(category: int) -> str:
        number = str(category - labels.id_offset)
        return number if names[category] == str(category) else f"{number} ({names[category]})"

    fixes = [] if has_names(classes) else ["give the model's class names with --classes"]
    if nameless({category: names[category] for category in used}):
        fixes.append(f"name the labels' classes in {'a classes.txt' if labels.id_offset else 'their categories'}")
    fix = f"To match by name, {', and '.join(fixes)}."
    if beyond := [category for category in used if category not in class_of or classes[category] == GAP]:
        raise InputError(
            f"The classes of {labels.source} can only be matched by number, but none of the model's "
            f"{len(classes) - 1} has the place of their class {shown(max(beyond))}. {fix}"
        )
    pairs = ", ".join(f"{shown(category)} = {classes[category]}" for category in sorted(used))
    fewer = f" The labels show only {len(used)} of its {len(classes) - 1} classes." * (len(used) < len(classes) - 1)
    log.warning(
        "Matching the classes of %s to the model's by number: %s.%s %s",
        *(labels.source, pairs, fewer, fix),
    )


def unmatched_names(labels: Labels, classes: Sequence[str]) -> list[str]:
    """Of the categories that have boxes, but no class in the model."""
    names = labels.names_for(classes)
    return [names[category] for category in sorted(labels.used_categories() - labels.class_of_category(classes).keys())]

"""Giving names to a model's outputs, without moving any label to another class."""

import logging
from collections.abc import Sequence

from edge_sfda.errors import InputError

log = logging.getLogger(__name__)

BACKGROUND = "background"
# They name no object. They may repeat, as in torchvision's COCO list, and may stand for the background.
PLACEHOLDERS = {"", "-", "0", "n/a", "none", "null", "void", "unused", "unlabeled", "unlabelled", "no object"}


def numbered_classes(count: int) -> tuple[str, ...]:
    return (BACKGROUND, *map(str, range(1, count)))


def is_background(name: str) -> bool:
    return _plain(name) in {BACKGROUND, "bg", "bkg"}


def complete_classes(names: Sequence[str], count: int, model: str, before: Sequence[str] = ()) -> tuple[str, ...]:
    """The `count` class names of a model, from a list that may leave out the background. They replace `before`."""
    classes = _with_background(names, count)
    if fault := _fault(classes, count):
        raise InputError(
            f"{model} has {count - 1} classes and a background, which does not fit the names {', '.join(names)}: "
            f"{fault}. Correct --classes or the model's .json file."
        )
    if not is_background(classes[0]):
        log.warning("%s: taking %r, the first name, for the background.", model, classes[0])
    elif len(names) < count and _plain(names[0]) in PLACEHOLDERS - {"0"}:
        log.warning("%s: taking %r for class 1. If it is the background, a name is missing.", model, names[0])
    was = {_plain(name): index for index, name in enumerate(_with_background(before, count))}
    for index, name in enumerate(classes):
        if _plain(name) not in PLACEHOLDERS and was.get(_plain(name), index) != index:
            log.warning("%s: --classes makes %s class %d. It was class %d.", model, name, index, was[_plain(name)])
    return classes


def renamed_classes(names: Sequence[str] | None, before: tuple[str, ...], model: str) -> tuple[str, ...]:
    """The same for a model that has no background, and whose class 0 is an object whatever it is called."""
    if not names or tuple(names) == before[1:]:
        return before
    if len(names) != len(before) - 1:
        raise InputError(
            f"{model} has {len(before) - 1} classes, which does not fit the names {', '.join(names)}. "
            "Correct --classes or the model's .json file."
        )
    return complete_classes((BACKGROUND, *names), len(before), model, before)


def recorded_classes(names: Sequence[str], count: int, model: str) -> tuple[str, ...]:
    """The same for a run's own list, which must keep opening whatever the names are."""
    if len(names) != count:
        return complete_classes(names, count, model)
    if fault := _fault(names, count):
        log.warning("%s: its labels may be wrong, as %s. Correct them with --classes.", model, fault)
    return tuple(names)


def _with_background(names: Sequence[str], count: int) -> tuple[str, ...]:
    return (BACKGROUND, *names) if len(names) == count - 1 and not any(map(is_background, names)) else tuple(names)


def _fault(classes: Sequence[str], count: int) -> str | None:
    if late := [name for name in classes[1:] if is_background(name)]:
        return f"the background must come first or be left out, and {late[0]!r} comes later"
    if len(classes) != count:
        return f"there are too {'many' if len(classes) > count else 'few'}"
    if not is_background(classes[0]) and _plain(classes[0]) not in PLACEHOLDERS:
        return f"there is one name too many, which makes {classes[0]!r} the background"
    seen = set[str]()
    for name in classes:
        if _plain(name) in seen and _plain(name) not in PLACEHOLDERS:
            return f"{name!r} is there twice"
        seen.add(_plain(name))
    return None


def _plain(name: str) -> str:
    return name.replace("_", " ").strip(" <>[]()").casefold()

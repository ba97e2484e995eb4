"""Faults in labels that no file shows, but a model's detections do: misread boxes, and classes in another order."""

import logging
from collections import Counter
from collections.abc import Sequence

import torch
from torchvision.ops import box_convert, box_iou

from edge_sfda.data.frames.collection import spread
from edge_sfda.data.labels.annotations import LabelledFrame, Labels
from edge_sfda.data.labels.box_forms import CORNERS, FORMS
from edge_sfda.errors import InputError
from edge_sfda.structures import Detections

log = logging.getLogger(__name__)

Pairs = Sequence[tuple[LabelledFrame, Detections]]

FRAMES = 500
CONFIDENT, SAME_OBJECT = 0.5, 0.5  # a score, and an IoU
FEWEST_BOXES, TIMES_MORE = 5, 4  # how many must speak for another reading, and how many times those against


def check_against_detections(labels: Labels, classes: Sequence[str], found: Sequence[Detections]) -> None:
    pairs = [
        (frame, each.above(CONFIDENT)) for frame, each in spread(list(zip(labels.frames, found, strict=True)), FRAMES)
    ]
    pairs = [(frame, each) for frame, each in pairs if len(each) and len(frame.boxes)]
    _check_boxes(labels, pairs)
    _check_classes(labels, classes, pairs)


def _check_boxes(labels: Labels, pairs: Pairs) -> None:
    def hits(form: str, percent: bool) -> int:
        count = 0
        for frame, found in pairs:
            boxes = box_convert(box_convert(frame.boxes, CORNERS, labels.box_form), form, CORNERS)
            scale = torch.tensor(frame.size[::-1] * 2) / 100 if percent else 1
            count += int((box_iou(found.boxes, boxes * scale) > SAME_OBJECT).any(1).sum())
        return count

    counts = {
        f"{'percent of the frame, with ' * percent}{words}": hits(form, percent)
        for form, words in FORMS.items()
        for percent in (False, True)
    }
    stated, best = FORMS[labels.box_form], max(counts, key=counts.__getitem__)
    detections = sum(len(found) for _, found in pairs)
    # Among many wrong detections, some meet a box by chance.
    if _outweighs(counts[best], counts[stated]) and counts[best] > detections / 3:
        raise InputError(
            f"The boxes of {labels.source} seem to be given as {best}. Read so, they meet {counts[best]} of the "
            f"model's {detections} confident detections, and as their format asks, only {counts[stated]}. "
            f"Convert them to {stated}, in the format's own unit."
        )


def _check_classes(labels: Labels, classes: Sequence[str], pairs: Pairs) -> None:
    class_of = labels.class_of_category(classes)
    seen: Counter[tuple[int, int]] = Counter()  # the labelled class, and the detected one
    for frame, found in pairs:
        overlap, nearest = box_iou(frame.boxes, found.boxes).max(1)
        met = overlap > SAME_OBJECT
        seen.update(zip(frame.classes(class_of)[met].tolist(), found.labels[nearest[met]].tolist(), strict=True))
    swaps = [
        f"{classes[labelled]} for {classes[detected]}"
        for (labelled, detected), count in sorted(seen.items())
        if labelled and _outweighs(count, seen[labelled, labelled])
    ]
    if swaps:
        log.warning(
            "The model nearly always takes %s. Check the order of the classes in %s, and of the model's.",
            *(", and ".join(swaps), labels.source),
        )


def _outweighs(count: int, other: int) -> bool:
    return count >= FEWEST_BOXES and count > TIMES_MORE * other

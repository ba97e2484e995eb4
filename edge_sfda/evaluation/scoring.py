"""Scoring a runner against labels."""

import logging
from dataclasses import dataclass
from statistics import fmean

from edge_sfda.data.frames.collection import Frames
from edge_sfda.data.labels.annotations import Labels, stream_labelled
from edge_sfda.data.labels.class_matching import check_class_match, unmatched_names
from edge_sfda.errors import InputError
from edge_sfda.evaluation.average_precision import Truth, average_precision
from edge_sfda.evaluation.label_checks import check_against_detections
from edge_sfda.evaluation.runner import Runner
from edge_sfda.progress import Progress, silent, tracked
from edge_sfda.structures import Detections

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scores:
    """Average precision from 0 to 100, over the classes that the model knows and the labels show."""

    mAP50: float
    mAP50_95: float
    AP50_per_class: dict[str, float]
    unmatched_categories: list[str]
    images: int


def score(runner: Runner, labels: Labels, progress: Progress = silent) -> Scores:
    by_class = average_precision(*detect_labelled(runner, labels, progress))
    class_of, names = labels.class_of_category(runner.classes), labels.names_for(runner.classes)
    name_of = {index: names[category] for category, index in class_of.items()}
    return Scores(
        mAP50=fmean(curve[0] for curve in by_class.values()),
        mAP50_95=fmean(fmean(curve) for curve in by_class.values()),
        AP50_per_class={name_of[index]: curve[0] for index, curve in by_class.items()},
        unmatched_categories=unmatched_names(labels, runner.classes),
        images=len(labels.frames),
    )


def detect_labelled(
    runner: Runner, labels: Labels, progress: Progress = silent
) -> tuple[list[Truth], list[Detections]]:
    """Each frame's boxes of the runner's classes, and what it finds there."""
    check_class_match(labels, runner.classes)
    class_of = labels.class_of_category(runner.classes)
    unmatched, truths = unmatched_names(labels, runner.classes), []
    for frame in labels.frames:
        classes = frame.classes(class_of)
        truths.append(Truth(frame.boxes[classes > 0], classes[classes > 0], frame.crowd[classes > 0]))
    if all(truth.crowd.all() for truth in truths):
        raise InputError(
            f"No box in {labels.source} ({', '.join(unmatched)}) is of one of the model's classes "
            f"({', '.join(runner.classes[1:])})."
        )
    if unmatched:
        log.warning("Not scored, because the model has no such class: %s.", ", ".join(unmatched))

    pixel_range = Frames(labels.source, [frame.path for frame in labels.frames]).fix_range(runner.pixel_range)
    frames = tracked(stream_labelled(labels.frames, pixel_range), len(labels.frames), "Scoring", progress)
    found = [runner.detect(pixels, frame.path) for frame, pixels in frames]
    check_against_detections(labels, runner.classes, found)
    return truths, found

"""Adaptation as published: train on every frame and ship the last teacher."""

from collections.abc import Iterator
from pathlib import Path

from edge_sfda.adaptation.job import Outcome
from edge_sfda.adaptation.mean_teacher import self_train
from edge_sfda.adaptation.recipes import Recipe
from edge_sfda.adaptation.workbench import Workbench
from edge_sfda.data.frames import FrameFolder, spread
from edge_sfda.detectors.model import Model
from edge_sfda.errors import InputError
from edge_sfda.methods.views import PLAIN, input_images, look

COUNTED_FRAMES = 24


def adapt_ungated(source: Model, frames: FrameFolder, recipe: Recipe, bench: Workbench) -> Outcome:
    threshold = recipe.labelling.threshold

    def confident_counts(model: Model, paths: list[Path]) -> Iterator[int]:
        detector = model.detector(bench.device)
        images = (image for _, image in input_images(detector, frames, paths))
        return (len(found.above(threshold)) for found, _ in look(detector, images, PLAIN, bench.passes))

    sample = spread(frames.paths, COUNTED_FRAMES)
    before = sum(confident_counts(source, sample))
    if not before and not any(confident_counts(source, frames.paths)):
        raise InputError(
            f"The model finds nothing with a score above {threshold} in any frame of {frames.folder}, "
            "so it would only learn to see nothing. Check the frames, --arch and --min-size, or try --recipe default."
        )
    teacher, history = self_train(source, frames, frames.paths, recipe, bench)
    after = sum(confident_counts(teacher, sample))
    reasons = [
        "This recipe ships its last teacher, without checking that it beats the source model.",
        f"In {len(sample)} of the frames, detections above {threshold} went from {before} to {after}.",
    ]
    return Outcome(teacher, "ungated", reasons, history)

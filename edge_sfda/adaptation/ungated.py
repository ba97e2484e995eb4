"""Adaptation as published: train on every frame and ship the last teacher."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from edge_sfda.adaptation.deadline import OutOfTimeError
from edge_sfda.adaptation.mean_teacher import self_train
from edge_sfda.adaptation.outcome import Outcome
from edge_sfda.adaptation.recipes import Recipe
from edge_sfda.adaptation.workbench import Workbench
from edge_sfda.data.frames import Frames, spread
from edge_sfda.detectors.model import Model
from edge_sfda.errors import InputError
from edge_sfda.methods.views import PLAIN, input_images, look
from edge_sfda.runs.comparison import Compared
from edge_sfda.structures import size_of

COUNTED_FRAMES = 24


def adapt_ungated(source: Model, frames: Frames, recipe: Recipe, bench: Workbench) -> Outcome:
    threshold = recipe.labelling.threshold

    def sightings(model: Model, paths: list[Path]) -> Iterator[Compared]:
        detector = model.detector(bench.device)
        for path, image in input_images(detector, frames, paths):
            [(found, _)] = look(detector, [image], PLAIN, bench.passes)
            yield Compared(path, size_of(image), found, None)

    started = time.monotonic()
    before = {each.path: each for each in sightings(source, spread(frames.paths, COUNTED_FRAMES))}
    counting = time.monotonic() - started
    if not any(each.before.above(threshold) for each in chain(before.values(), sightings(source, frames.paths))):
        raise InputError(
            f"The model finds nothing with a score above {threshold} in any frame of {frames}, "
            "so it would only learn to see nothing. Check the frames, --arch and --min-size, or try --recipe default."
        )
    with bench.deadline.keeping(counting):
        teacher, history = self_train(source, frames, frames.paths, recipe, bench)
    comparison, old, new = [], 0, 0
    with suppress(OutOfTimeError):
        for each in sightings(teacher, list(before)):
            comparison.append(replace(before[each.path], after=each.before))
            old, new = old + len(before[each.path].before.above(threshold)), new + len(each.before.above(threshold))
    reasons = [
        "This recipe ships its last teacher, without checking that it beats the source model.",
        f"In {len(comparison)} of the frames, detections above {threshold} went from {old} to {new}.",
        *history.remarks(),
    ]
    return Outcome(teacher, "ungated", reasons, history, comparison=comparison)

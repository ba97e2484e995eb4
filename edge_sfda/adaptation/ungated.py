"""Adaptation as published: train on every frame and ship the last teacher."""

import time
from contextlib import suppress
from itertools import chain

from edge_sfda.adaptation.deadline import OutOfTimeError
from edge_sfda.adaptation.mean_teacher import self_train
from edge_sfda.adaptation.outcome import Outcome
from edge_sfda.adaptation.recipes import Recipe
from edge_sfda.adaptation.sightings import COUNTED_FRAMES, sightings, with_after
from edge_sfda.adaptation.workbench import Workbench
from edge_sfda.data.frames import Frames, spread
from edge_sfda.detectors.model import Model
from edge_sfda.errors import InputError


def adapt_ungated(source: Model, frames: Frames, recipe: Recipe, bench: Workbench) -> Outcome:
    threshold = recipe.labelling.threshold
    started = time.monotonic()
    before = list(sightings(source, frames, spread(frames.paths, COUNTED_FRAMES), bench))
    counting = time.monotonic() - started
    if not any(each.before.above(threshold) for each in chain(before, sightings(source, frames, frames.paths, bench))):
        raise InputError(
            f"The model finds nothing with a score above {threshold} in any frame of {frames}, "
            "so it would only learn to see nothing. Check the frames, --arch and --min-size, or try --recipe default."
        )
    with bench.deadline.keeping(counting):
        teacher, history = self_train(source, frames, frames.paths, recipe, bench)
    comparison, old, new = [], 0, 0
    with suppress(OutOfTimeError):
        for each in with_after(before, teacher, frames, bench):
            assert each.after is not None
            comparison.append(each)
            old, new = old + len(each.before.above(threshold)), new + len(each.after.above(threshold))
    reasons = [
        "This recipe ships its last teacher, without checking that it beats the source model.",
        f"In {len(comparison)} of the frames, detections above {threshold} went from {old} to {new}.",
        *history.remarks(),
    ]
    return Outcome(teacher, "ungated", reasons, history, comparison=comparison)

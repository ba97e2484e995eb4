"""Adaptation as published: train on every frame and ship the last teacher."""

import time
from contextlib import suppress
from itertools import chain

from edge_sfda.adaptation.mean_teacher import TrainingSet, self_train
from edge_sfda.adaptation.recipes import Recipe
from edge_sfda.data.frames.collection import Frames, spread
from edge_sfda.engine.context import RunContext
from edge_sfda.engine.deadline import OutOfTimeError
from edge_sfda.engine.loop import DIVERGED_ADVICE
from edge_sfda.engine.results import COUNTED_FRAMES, Outcome, predictions, with_after
from edge_sfda.errors import DivergedError, InputError
from edge_sfda.gate.matching import still_found
from edge_sfda.models.model import Model

# No gate judges these recipes, but a model that has lost nearly everything is no result.
FEWEST_COUNTED, LEAST_KEPT = 5, 0.1


def adapt_ungated(source: Model, frames: Frames, recipe: Recipe, context: RunContext) -> Outcome:
    threshold = recipe.labelling.threshold
    started = time.monotonic()
    before = list(predictions(source, frames, spread(frames.paths, COUNTED_FRAMES), context))
    counting = time.monotonic() - started
    if not any(
        each.before.above(threshold) for each in chain(before, predictions(source, frames, frames.paths, context))
    ):
        raise InputError(
            f"The model finds nothing with a score above {threshold} in any frame of {frames}, "
            "so it would only learn to see nothing. Check the frames, --arch and --min-size, or try --recipe default."
        )
    with context.deadline.keeping(counting):
        teacher, history = self_train(source, [TrainingSet.whole(frames)], recipe, context)
    comparison, old, new, kept = [], 0, 0, 0
    with suppress(OutOfTimeError):
        for each in with_after(before, teacher, frames, context):
            assert each.after is not None
            comparison.append(each)
            old, new = old + len(each.before.above(threshold)), new + len(each.after.above(threshold))
            kept += int(still_found(each.before.above(threshold), each.after).sum())
    if old >= FEWEST_COUNTED and min(kept, new) < LEAST_KEPT * old:
        lost = f"the result is sure of {min(kept, new)} of the {old} objects that the source is sure of"
        raise DivergedError(f"Training diverged: {lost}. {DIVERGED_ADVICE}")
    reasons = [
        "This recipe ships its last teacher, without checking that it beats the source model.",
        f"In {len(comparison)} of the frames, detections above {threshold} went from {old} to {new}.",
        *history.remarks(),
    ]
    return Outcome(teacher, "ungated", reasons, history, comparison=comparison)

"""Adaptation under the gate: choose a first teacher, self-train the source, and ship the result if it passes.

New norm statistics can make a much better teacher for these frames, and a blind model for any others. So they only
teach, and every model that ships has the source's.
"""

import time
from dataclasses import replace
from pathlib import Path

import torch

from edge_sfda.adaptation.mean_teacher import self_train
from edge_sfda.adaptation.recipes import Gating, Recipe
from edge_sfda.data.augment.photometric import to_float
from edge_sfda.data.frames.collection import Frames, spread
from edge_sfda.engine.context import RunContext
from edge_sfda.engine.deadline import OutOfTimeError
from edge_sfda.engine.loop import History
from edge_sfda.engine.results import Outcome
from edge_sfda.errors import DivergedError
from edge_sfda.gate.holdout import FEWEST_HELD_OUT, split_in_time, too_few
from edge_sfda.gate.selection import ModelSelector
from edge_sfda.memory.allocator import release_unused
from edge_sfda.methods.norm_statistics import NORM_PIXELS, norm_statistics, reestimate_norms
from edge_sfda.methods.views import input_images
from edge_sfda.models.model import Model

NORM_FRAMES = 32
TEACHERS_SHARE = 0.3  # of a time budget, for trying other first teachers
# In units of the time that judging a model has taken. A trained one proposes more regions, so it is slower.
LAST_ROUND, LEAST_TRAINING = 1.5, 1.0


def adapt_gated(source: Model, frames: Frames, recipe: Recipe, gating: Gating, context: RunContext) -> Outcome:
    training, held_out = split_in_time(frames.paths)
    if len(held_out) < FEWEST_HELD_OUT:
        return Outcome(source, "kept-source", [too_few(len(frames.paths))])

    selector, history, deadline = ModelSelector(source, frames, held_out, context), History(), context.deadline
    try:
        started = time.monotonic()
        selector.enter({}, "the source model")
        judging, started = time.monotonic() - started, time.monotonic()
        depths = gating.teacher_norm_depths if norm_statistics(source.tensors()) else ()
        if depths := depths[: deadline.affords(judging / TEACHERS_SHARE, len(depths))]:
            teachers = _with_new_norms(source, frames, training, depths, context)
            selector.enter(teachers, "first teachers", only_teaches=True)
            judging = max(judging, (time.monotonic() - started) / len(depths))
        if not selector.anything_found:
            reason = f"The model finds nothing in the {len(held_out)} held-out frames, so it has nothing to learn from."
            return Outcome(source, "kept-source", [reason])
        if deadline.left() < (LAST_ROUND + LEAST_TRAINING) * judging:
            return selector.outcome(history, ["The time budget left no time for self-training."])

        # A resumed run goes on with the teacher that it chose then, even if today's frames favour another.
        norms = {key: value.clone() for key, value in norm_statistics(selector.best_teacher.tensors()).items()}
        context.checkpoint.keep_tensors("first_teacher", list(norms.values()))
        unchanged = all(map(torch.equal, norms.values(), norm_statistics(source.tensors()).values()))
        release_unused()
        with deadline.keeping(LAST_ROUND * judging):
            teacher, history = self_train(
                source, frames, training, recipe, context, None if unchanged else source.changed(norms)
            )
        name = "the self-trained model"
        selector.enter({name: teacher.moved_toward(source, gating.pull_back)}, name, self_trained=True)
    except DivergedError as error:
        return selector.outcome(history, [f"Self-training was abandoned. {error}"])
    except OutOfTimeError:
        if not selector.baseline:
            raise
        return selector.outcome(history, ["The time budget ran out, so the best model until then was taken."])
    return selector.outcome(history, history.remarks())


def _with_new_norms(
    source: Model, frames: Frames, paths: list[Path], depths: tuple[int | None, ...], context: RunContext
) -> dict[str, Model]:
    images = [image for _, image in input_images(source.detector(context.device), frames, spread(paths, NORM_FRAMES))]
    micro_batches, models = replace(context.micro_batches, pixels=NORM_PIXELS), {}
    for depth in depths:
        detector = source.detector(context.device)
        reestimate_norms(detector, micro_batches(map(to_float, images), lambda image: image), depth)
        name = f"a teacher with {'all its' if depth is None else f'its first {depth}'} norms re-estimated"
        models[name] = source.changed(norm_statistics(detector.weights()))
    return models

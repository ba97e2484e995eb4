"""Adaptation under the gate: choose a first teacher, self-train the source, and ship the result if it passes.

New norm statistics can make a much better teacher for these frames, and a blind model for any others. So they only
teach, and every model that ships has the source's.
"""

import math
import time
from dataclasses import replace
from pathlib import Path

import torch

from edge_sfda.adaptation.mean_teacher import TrainingSet, self_train
from edge_sfda.adaptation.recipes import Gating, Recipe
from edge_sfda.adaptation.replay import Replay
from edge_sfda.adaptation.snapshot import Snapshot
from edge_sfda.data.augment.photometric import to_float
from edge_sfda.data.frames.collection import Frames, spread
from edge_sfda.engine.context import RunContext
from edge_sfda.engine.deadline import OutOfTimeError
from edge_sfda.engine.loop import History
from edge_sfda.engine.results import Outcome
from edge_sfda.errors import DivergedError
from edge_sfda.gate.conditions import Condition
from edge_sfda.gate.holdout import FEWEST_HELD_OUT, too_few
from edge_sfda.gate.selection import ModelSelector
from edge_sfda.memory.allocator import release_unused
from edge_sfda.methods.norm_statistics import NORM_PIXELS, norm_statistics, reestimate_norms
from edge_sfda.methods.views import input_images
from edge_sfda.models.model import Model

NORM_FRAMES = 32
TEACHERS_SHARE = 0.3  # of a time budget, for trying other first teachers
# In units of the time that judging a model has taken. A trained one proposes more regions, so it is slower.
LAST_ROUND, LEAST_TRAINING, REMEMBERING = 1.5, 1.0, 1.5
REMEMBERING_SHARE = 0.15  # of the time that is left, at most
MOST_REPEATS = 4  # of a frame in one epoch, while a rare condition is made as large as the largest
MORE_TIME = "A longer --time-budget would help."
MOVED = "The camera's view has changed, so the conditions that were remembered from the old one did not count."


def adapt_gated(
    source: Model, new: list[Condition], replay: Replay, recipe: Recipe, gating: Gating, context: RunContext
) -> Outcome:
    if len(new[0].held_out) < FEWEST_HELD_OUT:
        return Outcome(source, "kept-source", [too_few(len(new[0].paths))])

    remembered = replay.recall(new)
    known = remembered + [each for each in new if replay.knows(each)]
    selector, history, deadline = ModelSelector(source, new, remembered, context), History(), context.deadline
    try:
        started = time.monotonic()
        selector.enter({}, "the source model")
        judging = time.monotonic() - started
        judging = max(judging, _judge_first_teachers(selector, gating, judging, context))
        if not (promising := [each for each in new if selector.evaluators[each].anything_found]):
            count = sum(len(each.held_out) for each in new)
            reason = f"The model finds nothing in the {count} held-out frames, so it has nothing to learn from."
            return replace(selector.outcome(history, [], known), reasons=[reason])
        if deadline.left() < (LAST_ROUND + LEAST_TRAINING) * judging:
            remarks = [f"The time budget left no time for self-training. {MORE_TIME}"]
        else:
            sets = _new_sets(selector, promising, context)
            sets += _rehearsed_sets(remembered, gating.rehearsal * sum(own.per_epoch for own in sets))
            release_unused()
            remembering = min(REMEMBERING * judging, REMEMBERING_SHARE * deadline.left()) if replay.days else 0.0
            halfway = Snapshot(source)
            with deadline.keeping(LAST_ROUND * judging + remembering):
                teacher, history = self_train(source, sets, recipe, context, halfway)
            name = "the self-trained model"
            selector.enter({name: teacher.moved_toward(source, gating.pull_back)}, name, self_trained=True)
            if not selector.winner() and deadline.left() > LAST_ROUND * judging and (earlier := halfway.model()):
                name = "the model from halfway through training"
                selector.enter({name: earlier.moved_toward(source, gating.pull_back)}, name, self_trained=True)
            remarks = [f"{each} {MORE_TIME}" for each in history.remarks()]
    except DivergedError as error:
        remarks = [f"Self-training was abandoned. {error}"]
    except OutOfTimeError:
        if not all(each.baseline for each in selector.evaluators.values()):
            raise
        remarks = [f"The time budget ran out, so the best model until then was taken. {MORE_TIME}"]

    outcome = selector.outcome(history, [MOVED] * replay.moved + remarks, known)
    for condition in filter(selector.shows_objects, new):
        replay.remember(condition, outcome.model, outcome.verdict == "adapted", recipe.labelling, context)
    return outcome


def _judge_first_teachers(selector: ModelSelector, gating: Gating, judging: float, context: RunContext) -> float:
    """Returns the seconds that each depth took."""
    depths, started = gating.teacher_norm_depths if norm_statistics(selector.source.tensors()) else (), time.monotonic()
    if not (depths := depths[: context.deadline.affords(judging / TEACHERS_SHARE, len(depths))]):
        return 0.0
    for each in selector.new:
        selector.enter_teachers(each, with_new_norms(selector.source, each.frames, each.training, depths, context))
    return (time.monotonic() - started) / len(depths)


def _new_sets(selector: ModelSelector, conditions: list[Condition], context: RunContext) -> list[TrainingSet]:
    source, largest, sets = selector.source, max(len(each.training) for each in conditions), []
    for condition in conditions:
        # A resumed run goes on with the teacher that it chose then, even if today's frames favour another.
        best = selector.evaluators[condition].best_teacher
        norms = {
            key: value.clone() for key, value in norm_statistics((best.model if best else source).tensors()).items()
        }
        context.checkpoint.keep_tensors(f"first_teacher {selector.new.index(condition)}", list(norms.values()))
        unchanged = all(map(torch.equal, norms.values(), norm_statistics(source.tensors()).values()))
        own = len(condition.training)
        per_epoch = min(MOST_REPEATS * own, largest)
        sets.append(
            TrainingSet(condition.frames, condition.training, per_epoch, None if unchanged else source.changed(norms))
        )
    return sets


def _rehearsed_sets(conditions: list[Condition], per_epoch: float) -> list[TrainingSet]:
    share = math.ceil(per_epoch / max(1, len(conditions)))
    return [
        TrainingSet(each.frames, each.training, min(share, MOST_REPEATS * len(each.training)), labels=each.labels)
        for each in conditions
    ]


def with_new_norms(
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

"""Adaptation under the gate: choose a first teacher, self-train the source, and ship the result if it passes.

New norm statistics can make a much better teacher for these frames, and a blind model for any others. So they only
teach, and every model that ships has the source's.
"""

import time
from dataclasses import replace
from pathlib import Path

from edge_sfda.adaptation.contest import Contest
from edge_sfda.adaptation.deadline import OutOfTimeError
from edge_sfda.adaptation.holdout import FEWEST_HELD_OUT, split_in_time, too_few
from edge_sfda.adaptation.loop import History
from edge_sfda.adaptation.mean_teacher import self_train
from edge_sfda.adaptation.outcome import Outcome
from edge_sfda.adaptation.recipes import Gating, Recipe
from edge_sfda.adaptation.workbench import Workbench
from edge_sfda.data.frames import Frames, spread
from edge_sfda.data.photometric import to_float
from edge_sfda.detectors.checkpoint import Weights
from edge_sfda.detectors.model import Model
from edge_sfda.device.allocator import release_unused
from edge_sfda.errors import DivergedError
from edge_sfda.methods.norm_statistics import NORM_PIXELS, reestimate_norms
from edge_sfda.methods.views import input_images

NORM_FRAMES = 32
TEACHERS_SHARE = 0.3  # of a time budget, for trying other first teachers
# In units of the time that judging a model has taken. A trained one proposes more regions, so it is slower.
LAST_ROUND, LEAST_TRAINING = 1.5, 1.0


def adapt_gated(source: Model, frames: Frames, recipe: Recipe, gating: Gating, bench: Workbench) -> Outcome:
    training, held_out = split_in_time(frames.paths)
    if len(held_out) < FEWEST_HELD_OUT:
        return Outcome(source, "kept-source", [too_few(len(frames.paths))])

    contest, history, deadline = Contest(source, frames, held_out, bench), History(), bench.deadline
    try:
        started = time.monotonic()
        contest.enter({}, "the source model")
        judging, started = time.monotonic() - started, time.monotonic()
        depths = gating.teacher_norm_depths
        if depths := depths[: deadline.affords(judging / TEACHERS_SHARE, len(depths))]:
            teachers = _with_new_norms(source, frames, training, depths, bench)
            contest.enter(teachers, "first teachers", only_teaches=True)
            judging = max(judging, (time.monotonic() - started) / len(depths))
        if not contest.anything_found:
            reason = f"The model finds nothing in the {len(held_out)} held-out frames, so it has nothing to learn from."
            return Outcome(source, "kept-source", [reason])
        if deadline.left() < (LAST_ROUND + LEAST_TRAINING) * judging:
            return contest.outcome(history, ["The time budget left no time for self-training."])

        # A resumed run goes on with the teacher that it chose then, even if today's frames favour another.
        norms = {key: value.clone() for key, value in _statistics(contest.best_teacher.weights).items()}
        bench.checkpoint.keep_tensors("first_teacher", list(norms.values()))
        unchanged = all(value.equal(source.weights[key]) for key, value in norms.items())
        release_unused()
        with deadline.keeping(LAST_ROUND * judging):
            teacher, history = self_train(
                source, frames, training, recipe, bench, None if unchanged else source.changed(norms)
            )
        name = "the self-trained model"
        contest.enter({name: teacher.moved_toward(source, gating.pull_back)}, name, self_trained=True)
    except DivergedError as error:
        return contest.outcome(history, [f"Self-training was abandoned. {error}"])
    except OutOfTimeError:
        if not contest.baseline:
            raise
        return contest.outcome(history, ["The time budget ran out, so the best model until then was taken."])
    return contest.outcome(history, history.remarks())


def _with_new_norms(
    source: Model, frames: Frames, paths: list[Path], depths: tuple[int | None, ...], bench: Workbench
) -> dict[str, Model]:
    images = [image for _, image in input_images(source.detector(bench.device), frames, spread(paths, NORM_FRAMES))]
    passes, models = replace(bench.passes, pixels=NORM_PIXELS), {}
    for depth in depths:
        detector = source.detector(bench.device)
        reestimate_norms(detector, passes(map(to_float, images), lambda image: image), depth)
        name = f"a teacher with {'all its' if depth is None else f'its first {depth}'} norms re-estimated"
        models[name] = source.changed(_statistics(detector.weights()))
    return models


def _statistics(weights: Weights) -> Weights:
    return {key: value for key, value in weights.items() if "running_" in key}

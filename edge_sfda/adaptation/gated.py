"""Adaptation under the gate: choose a start, self-train from it, and ship the best model that passes."""

from dataclasses import replace
from pathlib import Path

from edge_sfda.adaptation.contest import Contest
from edge_sfda.adaptation.holdout import FEWEST_HELD_OUT, distinct_frames, split_in_time
from edge_sfda.adaptation.job import Outcome
from edge_sfda.adaptation.loop import History
from edge_sfda.adaptation.mean_teacher import self_train
from edge_sfda.adaptation.recipes import Gating, Recipe
from edge_sfda.adaptation.workbench import Workbench
from edge_sfda.data.frames import FrameFolder, spread
from edge_sfda.data.photometric import to_float
from edge_sfda.detectors.checkpoint import Weights
from edge_sfda.detectors.model import Model
from edge_sfda.errors import DivergedError
from edge_sfda.methods.norm_statistics import NORM_PIXELS, reestimate_norms
from edge_sfda.methods.views import input_images

NORM_FRAMES = 32


def adapt_gated(source: Model, frames: FrameFolder, recipe: Recipe, gating: Gating, bench: Workbench) -> Outcome:
    training, held_out = split_in_time(frames.paths, gating.most_frames)
    distinct = distinct_frames(frames, held_out)
    if len(distinct) < FEWEST_HELD_OUT:
        reason = (
            f"Only {len(distinct)} of the {len(held_out)} held-out frames differ from one another, and judging a model "
            f"takes {FEWEST_HELD_OUT}. Give at least 50 frames, and check that the camera is not stuck or covered."
        )
        return Outcome(source, "kept-source", [reason], History())

    contest = Contest(source, frames, distinct, bench)
    contest.enter(_with_new_norms(source, frames, training, gating, bench))
    if not contest.anything_found:
        reason = f"The model finds nothing in the {len(distinct)} held-out frames, so it has nothing to learn from."
        return Outcome(source, "kept-source", [reason], History())

    # A resumed run goes on from the start that it chose then, even if today's frames favour another.
    norms = {key: value.clone() for key, value in _statistics(contest.best.weights).items()}
    bench.checkpoint.keep_tensors("start", list(norms.values()))
    start = source.changed(norms)
    try:
        teacher, history = self_train(start, frames, training, recipe, bench)
    except DivergedError as error:
        return contest.outcome(History(), [f"Self-training was abandoned. {error}"])
    contest.enter({"the self-trained model": teacher.moved_toward(start, gating.pull_back)}, self_trained=True)
    return contest.outcome(history, [])


def _with_new_norms(
    source: Model, frames: FrameFolder, paths: list[Path], gating: Gating, bench: Workbench
) -> dict[str, Model]:
    images = [image for _, image in input_images(source.detector(bench.device), frames, spread(paths, NORM_FRAMES))]
    passes, models = replace(bench.passes, pixels=NORM_PIXELS), {}
    for depth in gating.norm_depths:
        detector = source.detector(bench.device)
        reestimate_norms(detector, passes(map(to_float, images), lambda image: image), depth)
        name = f"the model with {'all its' if depth is None else f'its first {depth}'} norms re-estimated"
        models[name] = source.changed(_statistics(detector.weights()))
    return models


def _statistics(weights: Weights) -> Weights:
    return {key: value for key, value in weights.items() if "running_" in key}

"""Adaptation under the gate: choose a start, self-train from it, and ship the best model that passes."""

from dataclasses import replace
from pathlib import Path

import torch

from edge_sfda.adaptation.contest import Contest
from edge_sfda.adaptation.holdout import distinct_frames, split_in_time
from edge_sfda.adaptation.job import Outcome
from edge_sfda.adaptation.loop import History
from edge_sfda.adaptation.mean_teacher import self_train
from edge_sfda.adaptation.recipes import Gating, Recipe
from edge_sfda.data.batching import passes
from edge_sfda.data.frames import FrameFolder, spread
from edge_sfda.data.photometric import to_float
from edge_sfda.detectors.model import Model
from edge_sfda.errors import DivergedError
from edge_sfda.methods.norm_statistics import reestimate_norms
from edge_sfda.methods.views import input_images
from edge_sfda.progress import Progress

FEWEST_HELD_OUT = 12
NORM_FRAMES = 32


def adapt_gated(
    source: Model, frames: FrameFolder, recipe: Recipe, gating: Gating, device: torch.device, progress: Progress
) -> Outcome:
    training, held_out = split_in_time(frames.paths)
    training = spread(training, gating.most_frames)
    distinct = distinct_frames(frames, held_out)
    if len(distinct) < FEWEST_HELD_OUT:
        reason = (
            f"Only {len(distinct)} of the {len(held_out)} held-out frames differ from one another, and judging a model "
            f"takes {FEWEST_HELD_OUT}. Give at least 50 frames, and check that the camera is not stuck or covered."
        )
        return Outcome(source, "kept-source", [reason], History())

    contest = Contest(source, frames, distinct, device, progress)
    for depth in gating.norm_depths:
        name = f"the model with {'all its' if depth is None else f'its first {depth}'} norms re-estimated"
        contest.enter(name, with_new_norms(source, frames, training, depth, device))
    if not contest.anything_found:
        reason = f"The model finds nothing in the {len(distinct)} held-out frames, so it has nothing to learn from."
        return Outcome(source, "kept-source", [reason], History())

    try:
        teacher, history = self_train(contest.best, frames, training, recipe, device, progress)
    except DivergedError as error:
        return contest.outcome(History(), [f"Self-training was abandoned. {error}"])
    contest.enter("the self-trained model", teacher.moved_toward(contest.best, gating.pull_back), self_trained=True)
    return contest.outcome(history, [])


def with_new_norms(
    model: Model, frames: FrameFolder, paths: list[Path], depth: int | None, device: torch.device
) -> Model:
    detector = model.detector(device)
    images = (to_float(image) for _, image in input_images(detector, frames, spread(paths, NORM_FRAMES)))
    reestimate_norms(detector, passes(images, lambda image: image, room=2), depth)
    # Only the statistics are new, so everything else can stay shared with the source.
    return replace(
        model, weights=model.weights | {key: value for key, value in detector.weights().items() if "running_" in key}
    )

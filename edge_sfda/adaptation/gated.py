"""Adaptation under the gate: choose a start, self-train from it, and ship the best model that passes."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from edge_sfda.adaptation import gate
from edge_sfda.adaptation.holdout import distinct_frames, split_in_time
from edge_sfda.adaptation.job import Outcome
from edge_sfda.adaptation.loop import History
from edge_sfda.adaptation.mean_teacher import self_train
from edge_sfda.adaptation.recipes import Gating, Recipe
from edge_sfda.data.batching import passes
from edge_sfda.data.frames import FrameFolder, spread
from edge_sfda.data.photometric import to_float
from edge_sfda.detectors.checkpoint import first_non_finite
from edge_sfda.detectors.model import Model
from edge_sfda.errors import DivergedError, InputError
from edge_sfda.methods.norm_statistics import reestimate_norms
from edge_sfda.methods.views import input_images, look
from edge_sfda.progress import Progress, tracked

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


@dataclass(frozen=True)
class _Entry:
    name: str
    judgement: gate.Judgement


class Contest:
    """Holds the best model so far. That is the source, until the gate accepts another."""

    def __init__(
        self, source: Model, frames: FrameFolder, held_out: list[Path], device: torch.device, progress: Progress
    ) -> None:
        self.device, self.progress = device, progress
        detector = source.detector(device)
        # Decoded once, so that every model sees the same pixels even if the camera overwrites the files.
        self.images = [image for _, image in input_images(detector, frames, held_out)]
        if not self.images:
            raise InputError(f"The frames in {frames.folder} have vanished.")
        del detector
        self.baseline = self._survey("the source model", source)
        self.best, self.entries = source, list[_Entry]()
        self.winner: _Entry | None = None

    @property
    def anything_found(self) -> bool:
        return self.winner is not None or gate.boxes_per_frame(self.baseline) > 0

    def enter(self, name: str, model: Model, self_trained: bool = False) -> None:
        if key := first_non_finite(model.weights):
            judgement = gate.Judgement(-1.0, [f"its {key} is not finite"], 0.0, 0.0)
        else:
            judgement = gate.judge(self._survey(name, model), self.baseline, model.spec.classes, self_trained)
        self.entries.append(_Entry(name, judgement))
        if not judgement.objections and (self.winner is None or judgement.gain > self.winner.judgement.gain):
            self.best, self.winner = model, self.entries[-1]

    def outcome(self, history: History, remarks: list[str]) -> Outcome:
        count = len(self.images)
        if self.winner:
            won = self.winner.judgement
            reasons = [
                f"Chose {self.winner.name}: on {count} held-out frames its evidence of real objects is "
                f"{won.gain:.0%} above the source's.",
                f"Confident boxes went from {gate.boxes_per_frame(self.baseline):.1f} to {won.boxes_per_frame:.1f} per "
                f"frame, and {won.stability:.0%} of its score holds when a frame is mirrored or zoomed.",
            ]
        else:
            reasons = [f"Kept the source model: nothing was clearly better on {count} held-out frames."]
        # The last entry is the one that a reader waited for; the others are in the findings.
        for entry in self.entries[-1:] if self.winner else self.entries:
            if entry.judgement.objections:
                reasons.append(f"Refused {entry.name}: {'; '.join(entry.judgement.objections)}.")
        candidates = [{"name": entry.name, **asdict(entry.judgement)} for entry in self.entries]
        findings = {"held_out_frames": count, "candidates": candidates}
        return Outcome(self.best, "adapted" if self.winner else "kept-source", reasons + remarks, history, findings)

    def _survey(self, name: str, model: Model) -> gate.Survey:
        detector = model.detector(self.device)
        views = tracked(gate.VIEWS, len(gate.VIEWS), f"Judging {name}", self.progress)
        return list(zip(*([found for found, _ in look(detector, self.images, view)] for view in views), strict=True))

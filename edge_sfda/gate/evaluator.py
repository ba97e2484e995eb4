"""Showing models the held-out frames of one condition, and judging each against the source."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from edge_sfda.data.batching import batched
from edge_sfda.data.frames.collection import Frames
from edge_sfda.engine.context import RunContext
from edge_sfda.engine.deadline import OutOfTimeError
from edge_sfda.errors import InputError
from edge_sfda.gate import evidence
from edge_sfda.gate.holdout import FEWEST_HELD_OUT
from edge_sfda.gate.matching import Predictions
from edge_sfda.methods.confidence import measured_scale, rescaled, top_score
from edge_sfda.methods.views import look, stored_images
from edge_sfda.models.interface import Detector
from edge_sfda.models.model import Model, first_non_finite
from edge_sfda.models.spec import ScoreScale
from edge_sfda.runs.comparison import Compared
from edge_sfda.structures import Detections, Size, size_of

JUDGED_TOGETHER = 8  # frames


@dataclass
class Entry:
    name: str
    model: Model
    self_trained: bool = False
    only_teaches: bool = False
    scale: ScoreScale = field(default_factory=ScoreScale)
    predictions: dict[bytes, tuple[Detections, ...]] = field(default_factory=dict)  # by a hash of the frame's pixels
    judgement: evidence.Judgement = field(
        default_factory=lambda: evidence.Judgement.refusal("there was no time to judge it")
    )


class Evaluator:
    """Frames are read anew for each round, so that they take no memory during training.

    If the camera has overwritten some, every model looks at the new ones: all are always judged on the same pixels.
    """

    def __init__(self, source: Model, frames: Frames, held_out: list[Path], context: RunContext) -> None:
        self.frames, self.held_out, self.context = frames, held_out, context
        self.source, self.entries = Entry("the source model", source), list[Entry]()
        self.baseline: Predictions = []
        self._judged: dict[bytes, tuple[Path, Size]] = {}

    @property
    def best_teacher(self) -> Entry | None:
        accepted = [each for each in self.entries if each.only_teaches and not each.judgement.objections]
        return max(accepted, key=lambda entry: entry.judgement.gain, default=None)

    @property
    def anything_found(self) -> bool:
        return self.best_teacher is not None or evidence.boxes_per_frame(self.baseline) > 0

    def enter(
        self, candidates: dict[str, Model], subject: str, self_trained: bool = False, only_teaches: bool = False
    ) -> None:
        self.entries += [Entry(name, model, self_trained, only_teaches) for name, model in candidates.items()]
        sound = []
        for entry in self.entries:
            if key := first_non_finite(entry.model.tensors()):
                entry.judgement = evidence.Judgement.refusal(f"its {key} is not finite")
            else:
                sound.append(entry)
        seen = self._predict([self.source, *sound], subject)
        if len(seen) < FEWEST_HELD_OUT:  # too many have vanished, so only the earlier judgements stand
            if not self.baseline:
                raise InputError(f"The frames in {self.frames} have vanished.")
            for entry in self.entries[-len(candidates) :]:
                entry.judgement = evidence.Judgement.refusal("the frames to judge it by have vanished")
            return
        self._judged = seen
        self.baseline = self.predictions_of(self.source)
        for entry in sound:
            classes = entry.model.spec.classes
            entry.judgement = evidence.judge(self.predictions_of(entry), self.baseline, classes, entry.self_trained)

    def predictions_of(self, entry: Entry) -> Predictions:
        return [tuple(rescaled(found, entry.scale) for found in entry.predictions[frame]) for frame in self._judged]

    def entry(self, name: str) -> Entry | None:
        return next((each for each in self.entries if each.name == name), None)

    def shortfalls(self, entry: Entry, may_rename: bool) -> list[str]:
        classes = entry.model.spec.classes
        return evidence.shortfalls(self.predictions_of(entry), self.baseline, classes, "the source", may_rename)

    def compared(self, shipped: Entry | None) -> list[Compared]:
        after = self.predictions_of(shipped or self.source)
        return [
            Compared(*place, old[0], new[0] if shipped else None)
            for place, old, new in zip(self._judged.values(), self.baseline, after, strict=True)
        ]

    def _predict(self, entries: list[Entry], subject: str) -> dict[bytes, tuple[Path, Size]]:
        """Show each model the frames that it has not seen. Returns the frames as they are now, by their hashes."""
        context, seen = self.context, dict[bytes, tuple[Path, Size]]()
        detectors = [entry.model.detector(context.device) for entry in entries]
        context.progress(f"Judging {subject}", 0, len(self.held_out))
        for group in batched(stored_images(detectors[0], self.frames, self.held_out), JUDGED_TOGETHER):
            hashed = {hashlib.sha256(image.numpy().tobytes()).digest(): (path, image) for path, image in group}
            images = {frame: image.to(context.device) for frame, (_, image) in hashed.items()}
            try:
                for entry, detector in zip(entries, detectors, strict=True):
                    self._show(entry, detector, images)
            except OutOfTimeError:
                if 2 * len(seen) < len(self.held_out) or len(seen) < FEWEST_HELD_OUT:
                    raise
                break  # most of the frames will do, and the gate is stricter with fewer
            seen |= {frame: (path, size_of(image)) for frame, (path, image) in hashed.items()}
            context.progress(f"Judging {subject}", len(seen), len(self.held_out))
        for entry, detector in zip(entries, detectors, strict=True) if len(seen) >= FEWEST_HELD_OUT else ():
            # Each on its own scale, so that a model gains nothing by merely raising its scores.
            entry.scale = measured_scale(detector, [top_score(entry.predictions[frame][0]) for frame in seen])
        return seen

    def _show(self, entry: Entry, detector: Detector, images: dict[bytes, Tensor]) -> None:
        new = {frame: image for frame, image in images.items() if frame not in entry.predictions}
        views = [
            [evidence.distinct(found) for found, _ in look(detector, new.values(), view, self.context.micro_batches)]
            for view in evidence.VIEWS
        ]
        entry.predictions |= zip(new, zip(*views, strict=True), strict=True)

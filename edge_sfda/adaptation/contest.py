"""Putting candidates before the gate, and saying in plain words which one won."""

from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from edge_sfda.adaptation import gate
from edge_sfda.adaptation.job import Outcome
from edge_sfda.adaptation.loop import History
from edge_sfda.data.frames import FrameFolder
from edge_sfda.detectors.checkpoint import first_non_finite
from edge_sfda.detectors.model import Model
from edge_sfda.errors import InputError
from edge_sfda.methods.views import input_images, look
from edge_sfda.progress import Progress, tracked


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

"""Which remembered conditions a run rehearses, and which of its own it leaves for later runs."""

import hashlib
import json
import logging
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from edge_sfda.data.batching import batched
from edge_sfda.data.frames.appearance import look_alike
from edge_sfda.data.frames.collection import Frames
from edge_sfda.engine.context import RunContext
from edge_sfda.engine.deadline import OutOfTimeError
from edge_sfda.errors import InputError
from edge_sfda.files import DRAFTS
from edge_sfda.gate.conditions import Condition, find_conditions, has_moved
from edge_sfda.gate.evaluator import JUDGED_TOGETHER
from edge_sfda.gate.reference import MOST_REMEMBERED, ReferenceSet, Remembered, write_index, write_pictures
from edge_sfda.memory.probe import META
from edge_sfda.methods.confidence import measured_scale, rescaled, top_score
from edge_sfda.methods.pseudo_labels import Labelling
from edge_sfda.methods.views import PLAIN, View, input_images, look
from edge_sfda.methods.voting import vote
from edge_sfda.models.model import Model
from edge_sfda.models.spec import read_common_description
from edge_sfda.runs import REFERENCE_DAYS
from edge_sfda.runs.ancestry import Ancestry
from edge_sfda.runs.sample import SAMPLE_FRAMES
from edge_sfda.runs.workspace import RECORD_FILE, SAMPLE_FOLDER, Workspace, model_of
from edge_sfda.structures import UNIT, Detections, rescale_boxes, size_of

log = logging.getLogger(__name__)

VIEWS = (PLAIN, View(1.3, mirrored=True))


def require_valid_days(days: float) -> None:
    if not 0 <= days <= REFERENCE_DAYS:
        raise InputError(f"--reference-days must be from 0 to {REFERENCE_DAYS}, not {days:g}.")


class Replay:
    """The reference set changes only once the run has finished, so that a resumed run finds it as it was."""

    def __init__(self, run: Path, source: Model, source_name: str, days: float) -> None:
        self.run, self.days, self.workspace = run, days, Workspace(run.parent)
        self.input_size = source.detector(META).input_size
        self.source = hashlib.sha256(json.dumps([source_name, source.spec.classes]).encode()).hexdigest()
        self.reference, self.drafts = ReferenceSet(self.workspace), run / DRAFTS.replace("*", "reference")
        self.entries = self.reference.open(days)
        self.moved = False
        self._written: list[Path] = []
        self._replaced: list[Remembered] = []
        if days:
            self._adopt_earlier_runs()

    @property
    def paths(self) -> list[Path]:
        return [path for entry in self.entries for path in entry.condition.paths]

    def recall(self, new: list[Condition]) -> list[Condition]:
        """Those that the new frames do not stand for. Old labels for the same weather would hand on their errors."""
        self.moved = has_moved([each.condition for each in self.entries], new)
        return [
            entry.condition
            if entry.stored.source == self.source
            else replace(entry.condition, labels=None, adapted=False)
            for entry in ([] if self.moved else self.entries)
            if not any(_stands_for(condition, entry) for condition in new)
        ]

    def knows(self, condition: Condition) -> bool:
        return not self.moved and any(_alike(condition, entry) for entry in self.entries)

    def remember(
        self, condition: Condition, model: Model, adapted: bool, labelling: Labelling, context: RunContext
    ) -> None:
        """Prepare a copy, labelled by the model that ships. If time runs out, later runs' teachers label it."""
        alike = [] if self.moved else [entry for entry in self.entries if _alike(condition, entry)]
        if not self.days or any(self._is_better(entry, condition, adapted) for entry in alike):
            return
        with _unless_disk_fails(self.reference), suppress(OutOfTimeError, InputError):  # the frames may have gone
            copy = write_pictures(condition, self.drafts, self.input_size, context.micro_batches.before_each)
            with suppress(OutOfTimeError):
                copy = replace(copy, labels=_labels(model, copy, labelling, context))
            self._written.append(write_index(copy, self.run, time.time(), self.days, self.source, adapted))
            self._replaced += self.entries if self.moved else alike

    def commit(self) -> None:
        with _unless_disk_fails(self.reference):
            self.reference.update(self._written, self._replaced, self.days)
        self._written, self._replaced = [], []
        shutil.rmtree(self.drafts, ignore_errors=True)

    def _is_better(self, entry: Remembered, condition: Condition, adapted: bool) -> bool:
        """A short week, or one that the gate refused, does not replace a good one that has long to live."""
        if entry.stored.source != self.source or 2 * entry.age_days > self.days:
            return False
        return entry.stored.adapted > adapted or (entry.stored.adapted == adapted and not _stands_for(condition, entry))

    def _adopt_earlier_runs(self) -> None:
        """A workspace from before 0.2.0 has only its runs' samples. They come without labels, and keep their age."""
        summaries = Ancestry(self.workspace).summaries
        if any(each.command == "adapt" and each.conditions is not None for each in summaries.values()):
            return
        adapted = [
            run for run in self.workspace.by_standing() if run in summaries and summaries[run].verdict == "adapted"
        ]
        for run in adapted[:MOST_REMEMBERED]:
            with _unless_disk_fails(self.reference), suppress(InputError):  # its owner may have deleted the sample
                frames, saved = Frames(run / SAMPLE_FOLDER), (run / RECORD_FILE).stat().st_mtime
                frames.pixel_range = read_common_description(model_of(run)).pixel_range
                found = find_conditions(frames, SAMPLE_FRAMES)
                if has_moved([each.condition for each in self.entries], found):
                    continue
                for condition in found:
                    if not self.knows(condition):
                        copy = write_pictures(condition, self.drafts, self.input_size, lambda: None)
                        self._written.append(write_index(copy, run, saved, self.days, self.source, adapted=False))
            self.commit()
            self.entries = self.reference.open(self.days)


def _alike(condition: Condition, entry: Remembered) -> bool:
    return look_alike(condition.appearance, entry.condition.appearance)


def _stands_for(condition: Condition, entry: Remembered) -> bool:
    return _alike(condition, entry) and 2 * len(condition.training) >= len(entry.condition.training)


def _labels(model: Model, condition: Condition, labelling: Labelling, context: RunContext) -> dict[Path, Detections]:
    detector, opinions = model.detector(context.device), dict[Path, list[Detections]]()
    for group in batched(input_images(detector, condition.frames, condition.training), JUDGED_TOGETHER):
        context.progress("Remembering frames", len(opinions), len(condition.training))
        for view in VIEWS:
            seen = look(detector, (image for _, image in group), view, context.micro_batches)
            for (path, image), (found, _) in zip(group, seen, strict=True):
                boxes = rescale_boxes(found.boxes, size_of(image), UNIT)
                opinions.setdefault(path, []).append(replace(found, boxes=boxes))
    scale = measured_scale(detector, [top_score(found) for own in opinions.values() for found in own])
    return {
        path: vote([rescaled(found, scale) for found in own]).above(labelling.unsure_above)
        for path, own in opinions.items()
    }


@contextmanager
def _unless_disk_fails(reference: ReferenceSet) -> Iterator[None]:
    """The model matters more."""
    try:
        yield
    except OSError as error:
        log.warning("Cannot add to %s: %s. It keeps what it had.", reference.folder, error.strerror)

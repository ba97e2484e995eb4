"""What a job has to show at its end, with the boxes before and after for runs that have no gate."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from edge_sfda.data.batching import batched
from edge_sfda.data.frames.collection import Frames
from edge_sfda.engine.context import RunContext
from edge_sfda.engine.loop import History
from edge_sfda.methods.confidence import measured_scale, rescaled, top_score
from edge_sfda.methods.views import PLAIN, input_images, look
from edge_sfda.models.model import Model
from edge_sfda.runs.comparison import Compared
from edge_sfda.runs.record import ConditionRecord, RunRecord, Verdict
from edge_sfda.runs.workspace import REPORT_FILE, model_of
from edge_sfda.structures import size_of

NO_TIME = "The time budget ran out before any other model could be judged. Allow more with --time-budget."
COUNTED_FRAMES = 24


@dataclass(frozen=True)
class Outcome:
    model: Model
    verdict: Verdict
    reasons: list[str]
    history: History = field(default_factory=History)
    findings: dict[str, object] = field(default_factory=dict)
    comparison: list[Compared] = field(default_factory=list)
    conditions: list[ConditionRecord] = field(default_factory=list)


@dataclass(frozen=True)
class Run:
    folder: Path
    record: RunRecord

    @property
    def model(self) -> Path:
        return model_of(self.folder)

    @property
    def report(self) -> Path:
        return self.folder / REPORT_FILE


def predictions(model: Model, frames: Frames, paths: list[Path], context: RunContext) -> Iterator[Compared]:
    detector = model.detector(context.device)
    for group in batched(paths, COUNTED_FRAMES):
        seen = [
            (path, size_of(image), found)
            for path, image in input_images(detector, frames, group)
            for found, _ in look(detector, [image], PLAIN, context.micro_batches)
        ]
        scale = measured_scale(detector, [top_score(found) for *_, found in seen])
        yield from (Compared(path, size, rescaled(found, scale), None) for path, size, found in seen)


def with_after(before: list[Compared], model: Model, frames: Frames, context: RunContext) -> Iterator[Compared]:
    by_path = {each.path: each for each in before}
    for each in predictions(model, frames, list(by_path), context):
        yield Compared(each.path, each.size, by_path[each.path].before, each.before)

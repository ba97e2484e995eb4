"""What a job has to show at its end."""

from dataclasses import dataclass, field
from pathlib import Path

from edge_sfda.engine.loop import History
from edge_sfda.models.model import Model
from edge_sfda.runs.comparison import Compared
from edge_sfda.runs.record import RunRecord, Verdict
from edge_sfda.runs.workspace import REPORT_FILE, model_of

NO_TIME = "The time budget ran out before any other model could be judged. Allow more with --time-budget."


@dataclass(frozen=True)
class Outcome:
    model: Model
    verdict: Verdict
    reasons: list[str]
    history: History = field(default_factory=History)
    findings: dict[str, object] = field(default_factory=dict)
    comparison: list[Compared] = field(default_factory=list)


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

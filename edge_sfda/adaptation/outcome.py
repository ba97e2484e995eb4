"""What a job has to show at its end."""

from dataclasses import dataclass, field

from edge_sfda.adaptation.loop import History
from edge_sfda.detectors.model import Model
from edge_sfda.runs.comparison import Compared
from edge_sfda.runs.record import Verdict

NO_TIME = "The time budget ran out before any other model could be judged. Allow more with --time-budget."


@dataclass(frozen=True)
class Outcome:
    model: Model
    verdict: Verdict
    reasons: list[str]
    history: History = field(default_factory=History)
    findings: dict[str, object] = field(default_factory=dict)
    comparison: list[Compared] = field(default_factory=list)

"""Putting candidates before the gate in every condition, and saying in plain words which one won."""

from dataclasses import asdict, dataclass, replace

import torch

from edge_sfda.engine.context import RunContext
from edge_sfda.engine.loop import History
from edge_sfda.engine.results import Outcome
from edge_sfda.gate import evidence
from edge_sfda.gate.conditions import Condition, names_of
from edge_sfda.gate.evaluator import Entry, Evaluator
from edge_sfda.models.model import Model
from edge_sfda.runs.record import ConditionRecord, ConditionVerdict, Verdict


@dataclass(frozen=True)
class Candidate:
    name: str
    model: Model
    judgement: evidence.Judgement  # in the condition where it did best, with every objection
    best_in: Condition
    verdicts: dict[Condition, ConditionVerdict]


class ModelSelector:
    """The source stays, unless a candidate is clearly better in one of the `new` conditions and worse in none."""

    def __init__(self, source: Model, new: list[Condition], remembered: list[Condition], context: RunContext) -> None:
        self.source, self.new = source, new
        self.evaluators = {each: Evaluator(source, each.frames, each.held_out, context) for each in new + remembered}
        self.names = names_of(new + remembered)
        self._models: dict[str, Model] = {}

    def enter(self, candidates: dict[str, Model], subject: str, self_trained: bool = False) -> None:
        self._models |= candidates
        for condition, evaluator in self.evaluators.items():
            evaluator.enter(candidates, subject + self._where(condition), self_trained)

    def enter_teachers(self, condition: Condition, teachers: dict[str, Model]) -> None:
        self.evaluators[condition].enter(teachers, f"first teachers{self._where(condition)}", only_teaches=True)

    def candidates(self) -> list[Candidate]:
        return [self._over_all_conditions(name, model) for name, model in self._models.items()]

    def winner(self) -> Candidate | None:
        accepted = [each for each in self.candidates() if not each.judgement.objections]
        return max(accepted, key=lambda each: each.judgement.gain, default=None)

    def shows_objects(self, condition: Condition) -> bool:
        """To the model that ships."""
        evaluator = self.evaluators[condition]
        return evidence.shows_objects(
            evaluator.predictions_of(self._entry(condition, self.winner()) or evaluator.source)
        )

    def outcome(self, history: History, remarks: list[str], known: list[Condition]) -> Outcome:
        """`known` are the conditions that the workspace had seen before."""
        candidates, winner = self.candidates(), self.winner()
        count = sum(len(each.baseline) for each in self.evaluators.values())
        reasons = self._praise(winner) if winner else []
        reasons = reasons or [f"Kept the source model: nothing was clearly better on {count} held-out frames."]
        for each in candidates:  # teachers are only in the findings
            if each.judgement.objections:
                reasons.append(f"Refused {each.name}: {'; '.join(each.judgement.objections)}.")
        if candidates and not winner:
            reasons[0] += f" {self._advice(candidates[0])}"
        teachers = {
            entry.name + self._where(condition): entry.judgement
            for condition, evaluator in self.evaluators.items()
            for entry in evaluator.entries
            if entry.only_teaches
        }
        judgements = teachers | {each.name: each.judgement for each in candidates}
        teacher = self.evaluators[self.new[0]].best_teacher
        findings = {
            "held_out_frames": count,
            "candidates": [{"name": name, **asdict(judgement)} for name, judgement in judgements.items()],
            "chosen": winner and winner.name,
            "first_teacher": teacher and teacher.name + self._where(self.new[0]),
        }
        comparison = [frame for own in self.new for frame in self.evaluators[own].compared(self._entry(own, winner))]
        shown = winner or (candidates[0] if candidates else None)
        records = [self._record(condition, shown, condition in known) for condition in self.evaluators]
        verdict: Verdict = "adapted" if winner else "kept-source"
        model = winner.model if winner else self.source
        return Outcome(model, verdict, reasons + remarks, history, findings, comparison, records)

    def _advice(self, refused: Candidate) -> str:
        if "better" in refused.verdicts.values() and "worse" in refused.verdicts.values():
            worse = next(self.names[each] for each, verdict in refused.verdicts.items() if verdict == "worse")
            return f'Training helped in one condition and did harm in "{worse}", so give it more frames of that.'
        if max(len(each.held_out) for each in self.new) < evidence.AMPLE_FRAMES:
            return "The gate is stricter with few frames, so 300 or more of a condition may help."
        return (
            "If the report's boxes look right, there is nothing to repair. "
            "If not, adapt on busier frames, or label some for `edge-sfda train`."
        )

    def _praise(self, winner: Candidate) -> list[str]:
        won, baseline = winner.judgement, self.evaluators[winner.best_in].baseline
        return [
            f"Chose {winner.name}: on {len(baseline)} held-out frames{self._where(winner.best_in)} its evidence of "
            f"real objects is {won.gain:.0%} above the source's.",
            f"Confident boxes went from {evidence.boxes_per_frame(baseline):.1f} to {won.boxes_per_frame:.1f} per "
            f"frame, and {won.stability:.0%} of its score holds when a frame is mirrored or zoomed.",
        ]

    def _over_all_conditions(self, name: str, model: Model) -> Candidate:
        judgements: dict[Condition, evidence.Judgement] = {}
        verdicts: dict[Condition, ConditionVerdict] = {}
        vetoes: dict[Condition, list[str]] = {}
        for condition, evaluator in self.evaluators.items():
            entry = evaluator.entry(name) or Entry(name, model)
            judgement = judgements[condition] = entry.judgement
            if not judgement.measured:
                verdicts[condition], vetoes[condition] = "not-judged", judgement.objections
            elif not judgement.objections:
                verdicts[condition] = "better"
            # It rehearsed the classes of a model that the gate accepted, on more frames than are remembered.
            elif losses := evaluator.shortfalls(entry, may_rename=condition.adapted):
                verdicts[condition], vetoes[condition] = "worse", losses
            else:
                verdicts[condition] = "no-worse"
        best_in = max(self.new, key=lambda each: (verdicts[each] == "better", judgements[each].gain))
        objections = [f"{own}{self._where(best_in)}" for own in judgements[best_in].objections]
        for condition, own in vetoes.items():
            objections += [f"{each}{self._where(condition)}" for each in own if condition is not best_in]
        return Candidate(name, model, replace(judgements[best_in], objections=objections), best_in, verdicts)

    def _record(self, condition: Condition, candidate: Candidate | None, known: bool) -> ConditionRecord:
        """`after` is the candidate's even if it was refused, as that shows why."""
        evaluator, classes = self.evaluators[condition], self.source.spec.classes
        verdict = candidate.verdicts[condition] if candidate else "not-judged"
        entry = self._entry(condition, candidate) if verdict != "not-judged" else None
        sides = [evaluator.predictions_of(each) for each in (evaluator.source, entry or evaluator.source)]
        counts = torch.stack([evidence.boxes_by_class(own, len(classes)) for own in sides], 1)
        return ConditionRecord(
            name=self.names[condition],
            frames=len(condition.paths),
            remembered=known,
            verdict=verdict,
            boxes_per_frame={
                name: {"before": round(before, 3), "after": round(after, 3)}
                for name, (before, after) in zip(classes[1:], counts[1:].tolist(), strict=True)
            },
        )

    def _entry(self, condition: Condition, candidate: Candidate | None) -> Entry | None:
        return self.evaluators[condition].entry(candidate.name) if candidate else None

    def _where(self, condition: Condition) -> str:
        return f" ({self.names[condition]})" if len(self.names) > 1 else ""

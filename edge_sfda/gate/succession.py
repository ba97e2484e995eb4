"""Should a finished run's model take the place of the one in service? docs/gate.md gives the rule and its reasons."""

import math
from dataclasses import dataclass
from pathlib import Path

from edge_sfda.data.frames.appearance import look_alike
from edge_sfda.data.frames.collection import Frames
from edge_sfda.data.frames.pixel_range import PixelRange
from edge_sfda.engine.context import RunContext
from edge_sfda.errors import InputError
from edge_sfda.gate import evidence
from edge_sfda.gate.conditions import HELD_OUT_IN_ALL, Condition, find_conditions, has_moved, names_of
from edge_sfda.gate.evaluator import Evaluator
from edge_sfda.gate.holdout import FEWEST_HELD_OUT
from edge_sfda.gate.reference import ReferenceSet
from edge_sfda.models.model import Model
from edge_sfda.runs import REFERENCE_DAYS
from edge_sfda.runs.workspace import HELD_OUT_FOLDER, SAMPLE_FOLDER, Workspace

# Where each model wins on its own frames, the one in service stays unless it loses by this many times more.
OUTWEIGHING = 1.5


@dataclass(frozen=True)
class Comparison:
    """Of the two models in one condition. Each list holds the ways in which that model is clearly the worse."""

    frames: int = 0
    gain: float = 0.0  # the challenger's evidence over the incumbent's, less one
    against_challenger: tuple[str, ...] = ()
    against_incumbent: tuple[str, ...] = ()
    place: str = "frames"  # follows their number, in a sentence

    @property
    def favours_challenger(self) -> bool:
        return bool(self.against_incumbent) and not self.against_challenger


def compare(
    challenger: Model, incumbent: Model, run: Path, current: Path, context: RunContext
) -> tuple[list[Comparison], list[Comparison]]:
    """In each condition of the challenger's run, and in the earlier ones unless the camera has moved since."""
    new = _held_out(run, challenger.spec.pixel_range)
    old = _held_out(current, incumbent.spec.pixel_range)
    old = [] if has_moved(old, new) else old
    remembered = [
        entry.condition
        for entry in ReferenceSet(Workspace(run.parent)).open(REFERENCE_DAYS)
        if not any(look_alike(entry.condition.appearance, each.appearance) for each in new + old)
    ]
    remembered = [] if has_moved(remembered, new) else remembered

    def on(conditions: list[Condition], origin: str) -> list[Comparison]:
        named = names_of(conditions).items()
        found = (
            _compare(challenger, incumbent, each, f"{origin} ({name})", each in new, context) for each, name in named
        )
        return [each for each in found if each.frames]

    return on(new, "of its own frames"), on(old, "frames of the run in service") + on(remembered, "remembered frames")


def objection(on_new: list[Comparison], on_old: list[Comparison], learnt_nothing: bool) -> str | None:
    """Why the incumbent stays."""
    for lost in on_new + on_old:
        if lost.against_challenger and not any(_outweighs(won, lost) for won in on_new):
            return f"on {lost.frames} {lost.place} it is clearly worse: {'; '.join(lost.against_challenger)}"
    # The gate has already preferred the incumbent to the source, and junk frames say nothing against that.
    if learnt_nothing and not any(each.favours_challenger for each in on_new + on_old):
        return "the frames do not show that to be better"
    return None


def _held_out(run: Path, pixel_range: PixelRange | None) -> list[Condition]:
    """The frames that `run` held out, or else its sample."""
    try:
        frames = Frames(run / (HELD_OUT_FOLDER if (run / HELD_OUT_FOLDER).is_dir() else SAMPLE_FOLDER))
        frames.pixel_range = pixel_range
        conditions = find_conditions(frames, HELD_OUT_IN_ALL, all_held_out=True)
    except InputError:  # its owner may have deleted them, as they can show people
        return []
    return [each for each in conditions if len(each.held_out) >= FEWEST_HELD_OUT]


def _compare(
    challenger: Model, incumbent: Model, condition: Condition, place: str, is_new: bool, context: RunContext
) -> Comparison:
    """On new frames the incumbent is no authority on classes, and the gate has held the challenger to the source's."""
    evaluator = Evaluator(incumbent, condition.frames, condition.held_out, context)
    try:
        evaluator.enter({"the challenger": challenger}, f"both models on {len(condition.held_out)} {place}")
    except InputError:
        return Comparison()
    new, old, classes = evaluator.predictions_of(evaluator.entries[0]), evaluator.baseline, incumbent.spec.classes
    return Comparison(
        len(old),
        evaluator.entries[0].judgement.gain,
        tuple(evidence.shortfalls(new, old, classes, may_rename=is_new)),
        tuple(evidence.shortfalls(old, new, classes)),
        place,
    )


def _outweighs(won: Comparison, lost: Comparison) -> bool:
    """Or else a model that is blind on today's frames could hold its place for ever."""
    return won.favours_challenger and math.log1p(won.gain) > -OUTWEIGHING * math.log1p(min(0.0, lost.gain))

"""Should a finished run's model take the place of the one in service? docs/gate.md gives the rule and its reasons."""

import math
from dataclasses import dataclass
from pathlib import Path

from edge_sfda.data.frames.collection import Frames
from edge_sfda.data.frames.pixel_range import PixelRange
from edge_sfda.data.frames.selection import varied_frames
from edge_sfda.engine.context import RunContext
from edge_sfda.errors import InputError
from edge_sfda.gate import evidence
from edge_sfda.gate.holdout import FEWEST_HELD_OUT, MOST_HELD_OUT
from edge_sfda.gate.selection import ModelSelector
from edge_sfda.models.model import Model
from edge_sfda.runs.workspace import HELD_OUT_FOLDER, SAMPLE_FOLDER

# Where each model wins on its own frames, the one in service stays unless it loses by this many times more.
OUTWEIGHING = 1.5


@dataclass(frozen=True)
class Comparison:
    """Of the two models on one run's frames. Each list holds the ways in which that model is clearly the worse."""

    frames: int = 0
    gain: float = 0.0  # the challenger's evidence over the incumbent's, less one
    against_challenger: tuple[str, ...] = ()
    against_incumbent: tuple[str, ...] = ()

    @property
    def favours_challenger(self) -> bool:
        return bool(self.against_incumbent) and not self.against_challenger


def compare(
    challenger: Model, incumbent: Model, run: Path, pixel_range: PixelRange | None, context: RunContext
) -> Comparison:
    """On the frames that `run` held out, or else on its sample. With too few of them, nothing is found either way."""
    try:
        frames = Frames(run / (HELD_OUT_FOLDER if (run / HELD_OUT_FOLDER).is_dir() else SAMPLE_FOLDER))
        frames.pixel_range = pixel_range
        if len(distinct := varied_frames(frames, MOST_HELD_OUT)) < FEWEST_HELD_OUT:
            return Comparison()
        selector = ModelSelector(incumbent, frames, distinct, context)
        selector.enter({"the challenger": challenger}, f"both models on the frames of {run.name}")
    except InputError:  # its owner may have deleted them, as they can show people
        return Comparison()
    new, old, classes = selector.predictions_of(selector.entries[0]), selector.baseline, incumbent.spec.classes
    return Comparison(
        len(old),
        selector.entries[0].judgement.gain,
        tuple(evidence.shortfalls(new, old, classes)),
        tuple(evidence.shortfalls(old, new, classes)),
    )


def objection(on_new: Comparison, on_old: Comparison, learnt_nothing: bool) -> str | None:
    """Why the incumbent stays, from the frames of the challenger's run and of its own."""
    if on_new.against_challenger and not _outweighs(on_new, on_new):
        return f"on {on_new.frames} of its own frames it is clearly worse: {'; '.join(on_new.against_challenger)}"
    if on_old.against_challenger and not _outweighs(on_new, on_old):
        return (
            f"on {on_old.frames} frames of the run in service it is clearly worse: "
            f"{'; '.join(on_old.against_challenger)}"
        )
    # The gate has already preferred the incumbent to the source, and junk frames say nothing against that.
    if learnt_nothing and not (on_new.favours_challenger or on_old.favours_challenger):
        return "the frames do not show that to be better"
    return None


def _outweighs(won: Comparison, lost: Comparison) -> bool:
    """Or else a model that is blind on today's frames could hold its place for ever."""
    return won.favours_challenger and math.log1p(won.gain) > -OUTWEIGHING * math.log1p(min(0.0, lost.gain))

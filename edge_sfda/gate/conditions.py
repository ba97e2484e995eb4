"""A camera's conditions, such as day and night. Each is selected, held out, trained on and judged by itself."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from edge_sfda.data.frames.appearance import appearance_of, group_by_appearance, look_alike, name_of, preview_of
from edge_sfda.data.frames.collection import Frames, spread
from edge_sfda.data.frames.selection import counted, most_varied, thumbnail_of
from edge_sfda.data.frames.viewpoint import background_of, likeness
from edge_sfda.gate.holdout import FEWEST_HELD_OUT, MOST_HELD_OUT, split_in_time
from edge_sfda.structures import Detections, State

MOST_CONDITIONS = 4  # in one folder
FEWEST_FRAMES = 20  # that make a condition beside another
HELD_OUT_IN_ALL = 128
BACKGROUND_FRAMES = 32
# Likeness of backgrounds. Real views gave 0.8 within a condition, 0.24 across two, and under 0.04 with another view.
SAME_VIEW_WITHIN, SAME_VIEW_ACROSS = 0.25, 0.07


@dataclass(frozen=True, eq=False)
class Condition:
    frames: Frames
    training: list[Path]
    held_out: list[Path]
    appearance: Tensor
    background: Tensor | None  # None unless the camera is fixed
    labels: dict[Path, Detections] | None = None  # of remembered training frames, in shares of the frame
    adapted: bool = False  # those labels are from a model that passed the gate here

    @property
    def paths(self) -> list[Path]:
        return self.training + self.held_out

    def state(self) -> State:
        names = {part: [self.frames.name(path) for path in getattr(self, part)] for part in ("training", "held_out")}
        return names | {"appearance": self.appearance, "background": self.background}

    @staticmethod
    def restored(frames: Frames, state: State) -> "Condition":
        training, held_out = ([frames.folder / name for name in state[part]] for part in ("training", "held_out"))
        background = None if state["background"] is None else state["background"].clone()
        return Condition(frames, training, held_out, state["appearance"].clone(), background)


def find_conditions(
    frames: Frames, most: int, after_each: Callable[[int], None] = lambda done: None, all_held_out: bool = False
) -> list[Condition]:
    """Largest first, without repeated frames, and with `most` frames in all. There is at least one."""
    groups = _varied_groups(frames, most, FEWEST_HELD_OUT if all_held_out else FEWEST_FRAMES, after_each)
    held_out = min(MOST_HELD_OUT, HELD_OUT_IN_ALL // len(groups))
    conditions = []
    for paths, appearance in groups:
        parts = ([], spread(paths, held_out)) if all_held_out else split_in_time(paths, held_out, len(groups) > 1)
        previews = [preview for _, preview in frames.stream(spread(paths, BACKGROUND_FRAMES), preview_of)]
        conditions.append(Condition(frames, *parts, appearance, background_of(previews)))
    return conditions


def has_moved(earlier: Sequence[Condition], now: Sequence[Condition]) -> bool:
    """Whether a fixed camera's view has changed. Where both show the same condition, that decides."""
    pairs = [
        (look_alike(old.appearance, new.appearance), likeness(old.background, new.background))
        for old, new in product(earlier, now)
        if old.background is not None and new.background is not None
    ]
    if within := [value for alike, value in pairs if alike]:
        return max(within) < SAME_VIEW_WITHIN
    return bool(pairs) and max(value for _, value in pairs) < SAME_VIEW_ACROSS


def names_of(conditions: Sequence[Condition]) -> dict[Condition, str]:
    seen: Counter[str] = Counter()
    names = {}
    for condition in conditions:
        seen[name := name_of(condition.appearance)] += 1
        names[condition] = name if seen[name] == 1 else f"{name} ({seen[name]})"
    return names


def _varied_groups(
    frames: Frames, most: int, fewest: int, after_each: Callable[[int], None]
) -> list[tuple[list[Path], Tensor]]:
    """Repeats are dropped within each group, or the faint changes of a night would lose to a day's."""
    thumbnails, looks = [], []
    for path, preview in counted(frames.stream(frames.paths, preview_of), after_each):
        thumbnails.append((path, thumbnail_of(preview)))
        looks.append(appearance_of(preview))
    appearances = torch.stack(looks)

    def varied(rows: Tensor, count: int) -> list[Path]:
        return most_varied((thumbnails[row] for row in rows.tolist()), count)

    # A group of repeats, as from a covered lens, has nothing to judge by or to learn from.
    groups = group_by_appearance(appearances, fewest, MOST_CONDITIONS)
    groups = [rows for rows in groups if len(varied(rows, fewest)) == fewest] or [torch.arange(len(looks))]
    chosen: list[tuple[list[Path], Tensor]] = []
    for rows in reversed(groups):  # what a rare one does not take is left for the others
        share = (most - sum(len(paths) for paths, _ in chosen)) // (len(groups) - len(chosen))
        chosen.append((varied(rows, max(share, min(most, fewest))), appearances[rows].mean(0)))
    return sorted(chosen, key=lambda group: -len(group[0]))

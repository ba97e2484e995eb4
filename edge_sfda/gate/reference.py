"""`runs/reference/`: frames of the conditions that a camera has shown, and their labels.

Each condition is a folder that arrives whole, by a rename, and never changes. Hold the workspace's lock.
"""

import io
import logging
import shutil
import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from edge_sfda.data.frames.appearance import OFFSETS, PREVIEW_SIZE
from edge_sfda.data.frames.collection import Frames, spread
from edge_sfda.data.frames.stills import to_picture
from edge_sfda.errors import InputError
from edge_sfda.files import is_own_folder, make_own_folder, read_json, remove, replacing, sha256, sync
from edge_sfda.gate.conditions import Condition
from edge_sfda.gate.holdout import FEWEST_HELD_OUT
from edge_sfda.runs.workspace import REFERENCE_FOLDER, Workspace
from edge_sfda.structures import Detections, Size, size_of

log = logging.getLogger(__name__)

INDEX_FILE = "condition.json"
NAME_LENGTH = 12
MOST_REMEMBERED = 6
TRAINING_FRAMES, HELD_OUT_FRAMES = 120, 24
CONDITION_BYTES = 8_000_000  # of pictures; with their labels, six are under 64 MB
MOST_BOXES = 100  # in a frame
QUALITIES = (95, 85, 70, 50)
DAY = 86_400
EARLIEST_TRUE_TIME = 1_767_225_600  # the start of 2026


class StoredFrame(BaseModel):
    sha256: str
    held_out: bool
    boxes: list[tuple[float, float, float, float, float, int]] = []  # corners in shares of the frame, score, label


class StoredCondition(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    format_version: Literal[1] = 1
    run: str
    saved: float  # seconds since 1970
    days: float  # after which it expires
    appearance: list[float]
    background: list[int] | None
    source: str | None  # identifies the model that the labels descend from; None without labels
    adapted: bool  # an adapted model labelled it, and not the source
    frames: dict[str, StoredFrame]


@dataclass(frozen=True, eq=False)
class Remembered:
    folder: Path
    stored: StoredCondition
    condition: Condition

    @property
    def age_days(self) -> float:
        """A clock that has reset must not wipe the set, nor one that once ran ahead keep frames for ever."""
        now = time.time()
        return (abs(now - self.stored.saved) if now > EARLIEST_TRUE_TIME else max(0.0, now - self.stored.saved)) / DAY


class ReferenceSet:
    def __init__(self, workspace: Workspace) -> None:
        self.folder = workspace.root / REFERENCE_FOLDER

    def open(self, days: float) -> list[Remembered]:
        """Newest first. Whatever is damaged or older than `days` is deleted."""
        kept = []
        for folder in self._entries():
            try:
                entry = read_condition(folder)
            except InputError as error:
                log.warning("Forgetting a damaged condition. %s", error)
            else:
                if entry.age_days < min(days, entry.stored.days):
                    kept.append(entry)
                    continue
            _delete(folder)
        return sorted(kept, key=lambda entry: entry.stored.saved, reverse=True)

    def update(self, new: Iterable[Path], forgotten: Iterable[Remembered], days: float) -> None:
        """Move in folders from `write_index`. Past the limit, the conditions that were seen longest ago go."""
        for folder in new:
            if self.folder.exists() and not is_own_folder(self.folder) and any(self.folder.iterdir()):
                raise FileExistsError(0, "it holds files that edge-sfda did not write")
            make_own_folder(self.folder)
            folder.rename(self.folder / folder.name)
            sync(self.folder)
        for entry in forgotten:
            _delete(entry.folder)
        for entry in self.open(days)[MOST_REMEMBERED:]:
            _delete(entry.folder)

    def _entries(self) -> list[Path]:
        return list(self.folder.glob("[0-9a-f]" * NAME_LENGTH)) if is_own_folder(self.folder) else []


def write_pictures(
    condition: Condition, parent: Path, input_size: Callable[[Size], Size], before_each: Callable[[], None]
) -> Condition:
    """Evenly spaced frames, no larger than the model needs, in a new folder. Returns the copies."""
    folder = parent / uuid.uuid4().hex[:NAME_LENGTH]
    folder.mkdir(mode=0o700, parents=True)
    parts: list[list[Path]] = [[], []]
    chosen = spread(condition.held_out, HELD_OUT_FRAMES), spread(condition.training, TRAINING_FRAMES)
    allowance, left = CONDITION_BYTES // sum(map(len, chosen)), CONDITION_BYTES
    for part, paths in zip(parts, chosen, strict=True):
        for _, frame in condition.frames.stream(paths):
            before_each()
            if len(jpeg := _encoded(frame, input_size(size_of(frame)), allowance)) <= left:
                part.append(folder / f"{sum(map(len, parts)):03d}.jpg")
                with replacing(part[-1], private=True) as draft:
                    left -= draft.write_bytes(jpeg)
    held_out, training = parts
    _require_enough(folder, held_out, training)
    return Condition(
        Frames(folder, held_out + training), training, held_out, condition.appearance, condition.background
    )


def write_index(copy: Condition, run: Path, saved: float, days: float, source: str, adapted: bool) -> Path:
    """Complete the folder of `write_pictures`, and return it."""
    frames = {path.name: StoredFrame(sha256=sha256(path), held_out=path in copy.held_out) for path in copy.paths}
    for path, found in (copy.labels or {}).items():
        rows = zip(
            found.boxes.double().round(decimals=4).tolist(), found.scores.tolist(), found.labels.tolist(), strict=True
        )
        frames[path.name].boxes = [(*box, round(score, 3), label) for box, score, label in rows][:MOST_BOXES]
    stored = StoredCondition(
        run=run.name,
        saved=saved,
        days=days,
        appearance=copy.appearance.tolist(),
        background=None if copy.background is None else copy.background.flatten().int().tolist(),
        source=None if copy.labels is None else source,
        adapted=adapted,
        frames=frames,
    )
    with replacing(copy.frames.folder / INDEX_FILE, private=True) as draft:
        draft.write_text(stored.model_dump_json())
    return copy.frames.folder


def read_condition(folder: Path) -> Remembered:
    """Its owner may have deleted some of the pictures."""
    stored = read_json(folder / INDEX_FILE, StoredCondition, "a remembered condition")
    whole = {
        path: frame
        for path in sorted(folder.glob("*.jpg"))
        if (frame := stored.frames.get(path.name)) and frame.sha256 == sha256(path)
    }
    held_out = [path for path, frame in whole.items() if frame.held_out]
    labels = {path: _detections(frame) for path, frame in whole.items() if not frame.held_out}
    _require_enough(folder, held_out, list(labels))
    background = None if stored.background is None else torch.tensor(stored.background).float().view(PREVIEW_SIZE)
    frames, appearance = Frames(folder, list(whole)), torch.tensor(stored.appearance).view_as(OFFSETS)
    condition = Condition(frames, list(labels), held_out, appearance, background, labels, stored.adapted)
    return Remembered(folder, stored, condition)


def _require_enough(folder: Path, held_out: list[Path], training: list[Path]) -> None:
    if len(held_out) < FEWEST_HELD_OUT or not training:
        raise InputError(f"Too many pictures in {folder} are missing or changed.")


def _detections(frame: StoredFrame) -> Detections:
    rows = torch.tensor(frame.boxes).view(-1, 6)
    return Detections(rows[:, :4], rows[:, 4], rows[:, 5].long())


def _encoded(frame: Tensor, input_size: Size, allowance: int) -> bytes:
    picture = to_picture(frame)
    scale = max(needed / own for needed, own in zip(input_size, size_of(frame), strict=True))
    picture.thumbnail((round(picture.width * scale), round(picture.height * scale)))
    for quality in QUALITIES:
        picture.save(file := io.BytesIO(), "JPEG", quality=quality)
        if file.tell() <= allowance:
            break
    return file.getvalue()


def _delete(folder: Path) -> None:
    """The index goes first, so that a kill leaves a folder which the next run knows to be damaged."""
    remove(folder / INDEX_FILE)
    shutil.rmtree(folder, ignore_errors=True)

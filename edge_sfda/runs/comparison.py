"""What the source and the shipped model saw in the same frames, reduced to what the report shows."""

import base64
import io
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from edge_sfda.data.frames.collection import Frames, spread
from edge_sfda.data.frames.stills import to_picture
from edge_sfda.errors import InputError
from edge_sfda.structures import Detections, Size, State, size_of

PICTURES, PICTURE_SIDE = 4, 640
CONFIDENT, FAINT, SCORE_BINS = 0.5, 0.1, 9


@dataclass(frozen=True)
class Compared:
    path: Path
    size: Size  # that the boxes are measured in
    before: Detections
    after: Detections | None  # None if the source was kept


def describe(comparison: list[Compared], frames: Frames, classes: Sequence[str]) -> State:
    """Pictures are evenly spaced, not picked to flatter. Without a comparison they are plain frames."""
    sides = {"before": [each.before for each in comparison]}
    sides["after"] = [each.after for each in comparison if each.after is not None]
    sides = {side: found for side, found in sides.items() if found}
    shown = {each.path: each for each in spread(comparison, PICTURES)}
    pictures = []
    with suppress(InputError):  # the model is made, so frames that have gone since must not fail the run
        for path, small in frames.stream(shown or spread(frames.paths, PICTURES), _shrunk):
            boxes = {side: _boxes(getattr(shown[path], side), shown[path].size, classes) for side in sides}
            pictures.append({"name": frames.name(path), "jpeg": _jpeg(small), "boxes": boxes})
    return {
        "frames": len(comparison),
        "pictures": pictures,
        "classes": list(classes),
        "counts": {side: _counts(found, len(classes)) for side, found in sides.items()},
        "scores": {side: _histogram(found) for side, found in sides.items()},
    }


def _boxes(found: Detections, size: Size, classes: Sequence[str]) -> list[State]:
    """In percent of the frame."""
    found = found.above(CONFIDENT)
    corners = 100 * found.boxes / torch.tensor(size[::-1] * 2)
    rows = zip(corners.tolist(), found.scores.tolist(), found.labels.tolist(), strict=True)
    return [{"corners": box, "score": score, "label": label, "name": classes[label]} for box, score, label in rows]


def _counts(found: list[Detections], classes: int) -> list[int]:
    return torch.cat([each.above(CONFIDENT).labels for each in found]).bincount(minlength=classes).tolist()


def _histogram(found: list[Detections]) -> list[int]:
    return torch.cat([each.scores for each in found]).histc(SCORE_BINS, FAINT, 1).int().tolist()


def _shrunk(frame: Tensor) -> Tensor:
    step = max(1, max(size_of(frame)) // (2 * PICTURE_SIDE))
    return frame[:, ::step, ::step].clone()


def _jpeg(frame: Tensor) -> str:
    picture, file = to_picture(frame), io.BytesIO()
    picture.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
    picture.save(file, "JPEG", quality=85)
    return base64.b64encode(file.getvalue()).decode()

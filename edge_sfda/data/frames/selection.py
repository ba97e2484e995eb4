"""Choosing a varied subset of frames, in one pass whose cost does not grow with the folder."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from edge_sfda.data.frames.collection import Frames, stored_bytes
from edge_sfda.data.frames.ordering import in_natural_order
from edge_sfda.structures import Size

T = TypeVar("T")

CANDIDATES = 4000
THUMBNAIL_SIZE = (24, 32)  # cells large enough to average sensor noise away
VISIBLE_CHANGE = 4.0  # grey levels, in any one cell


def candidates(paths: list[Path], count: int) -> list[Path]:
    """The largest file of each stretch of time: it is whole, it shows the most, and in a video it is a key frame."""
    if len(paths) <= count:
        return paths
    edges = [step * len(paths) // count for step in range(count + 1)]
    return [max(paths[start:end], key=stored_bytes) for start, end in pairwise(edges)]


def varied_frames(frames: Frames, most: int, after_each: Callable[[int], None] = lambda done: None) -> list[Path]:
    return most_varied(counted(frames.stream(frames.paths, thumbnail_of), after_each), most)


def counted(items: Iterable[T], after_each: Callable[[int], None]) -> Iterator[T]:
    after_each(0)
    for done, item in enumerate(items, 1):
        after_each(done)
        yield item


def most_varied(shown: Iterable[tuple[Path, Tensor]], most: int) -> list[Path]:
    """Repeats are dropped. Past `most`, a frame takes the place of the least novel one, if it is more so."""
    kept: list[Path] = []
    thumbnails, novelty = torch.empty(most, THUMBNAIL_SIZE[0] * THUMBNAIL_SIZE[1]), torch.empty(most)
    for path, thumbnail in shown:
        change = (thumbnails[: len(kept)] - thumbnail).abs_().amax(1).min() if kept else torch.inf
        if change <= VISIBLE_CHANGE:
            continue
        if (slot := len(kept)) < most:
            kept.append(path)
        elif change > novelty[slot := int(novelty.argmin())]:
            kept[slot] = path
        else:
            continue
        thumbnails[slot], novelty[slot] = thumbnail, change
    return in_natural_order(kept)


def is_blank(thumbnail: Tensor) -> bool:
    """As from a covered lens, or a recorder without a signal."""
    return bool(thumbnail.abs().max() <= VISIBLE_CHANGE)


def thumbnail_of(frame: Tensor) -> Tensor:
    cells = averaged(frame, THUMBNAIL_SIZE).mean(0).flatten()
    return cells - cells.mean()  # exposure drift is no change of scene


def averaged(frame: Tensor, size: Size) -> Tensor:
    step = max(1, min(frame.shape[1:]) // (12 * THUMBNAIL_SIZE[0]))  # a dozen samples a side will do for a cell
    return F.adaptive_avg_pool2d(frame[:, ::step, ::step].float(), size)

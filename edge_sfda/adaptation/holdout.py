"""Setting frames aside for the gate."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from edge_sfda.data.frames import FrameFolder, spread

# Neighbouring frames are near-duplicates, so whole blocks of time are held out: the middle part of each span.
SPANS = 6
SMALL_FOLDER = 100  # frames; below it a third is held out, not a fifth
FEWEST_HELD_OUT, MOST_HELD_OUT = 12, 64
THUMBNAIL_SIZE = (24, 32)  # cells large enough to average sensor noise away
VISIBLE_CHANGE = 4.0  # grey levels, in any one cell


def split_in_time(paths: list[Path], most_training: int) -> tuple[list[Path], list[Path]]:
    """Frames to train on, and frames to judge by. Name order stands for time."""
    parts = 3 if len(paths) < SMALL_FOLDER else 5
    held = [index * SPANS * parts // len(paths) % parts == parts // 2 for index in range(len(paths))]
    training = [path for path, is_held in zip(paths, held, strict=True) if not is_held]
    held_out = [path for path, is_held in zip(paths, held, strict=True) if is_held]
    return spread(training, most_training), spread(held_out, MOST_HELD_OUT)


def distinct_frames(frames: FrameFolder, paths: list[Path]) -> list[Path]:
    """Drop repeats, which would count as evidence again and again."""
    kept: dict[Path, Tensor] = {}
    for path, thumbnail in frames.stream(paths, _thumbnail):
        if all((thumbnail - other).abs().max() > VISIBLE_CHANGE for other in kept.values()):
            kept[path] = thumbnail
    return list(kept)


def _thumbnail(frame: Tensor) -> Tensor:
    cells = torch.cat([F.adaptive_avg_pool2d(channel[None].float(), THUMBNAIL_SIZE) for channel in frame]).mean(0)
    return cells - cells.mean()  # exposure drift is no change of scene

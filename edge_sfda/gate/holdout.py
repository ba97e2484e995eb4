"""Setting frames aside for the gate."""

from pathlib import Path

from edge_sfda.data.frames.collection import spread

# Neighbouring frames are near-duplicates, so whole blocks of time are held out: the middle part of each span.
SPANS = 6
SMALL_FOLDER = 100  # frames; below it a third is held out, not a fifth
FEWEST_HELD_OUT, MOST_HELD_OUT = 12, 64


def split_in_time(paths: list[Path], most: int = MOST_HELD_OUT, rare: bool = False) -> tuple[list[Path], list[Path]]:
    """Frames to train on, and frames to judge by. Name order stands for time."""
    parts = 3 if len(paths) < SMALL_FOLDER else 5
    held = [index * SPANS * parts // len(paths) % parts == parts // 2 for index in range(len(paths))]
    if rare and sum(held) < FEWEST_HELD_OUT:  # it is judged, though that leaves little to train on
        first = (len(paths) - FEWEST_HELD_OUT) // 2
        held = [first <= index < first + FEWEST_HELD_OUT for index in range(len(paths))]
    training = [path for path, is_held in zip(paths, held, strict=True) if not is_held]
    held_out = [path for path, is_held in zip(paths, held, strict=True) if is_held]
    return training, spread(held_out, most)


def too_few(distinct: int) -> str:
    return (
        f"The frames show only {distinct} different picture{'s' * (distinct != 1)}, too few to judge a model by. "
        "Give at least 50 frames, and check that the camera is not stuck or covered."
    )

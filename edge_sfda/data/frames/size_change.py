"""Noticing that a camera's resolution has changed, while its folder still holds the earlier frames."""

from collections import Counter
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from edge_sfda.data.frames.collection import file_of, frame_sizes, spread
from edge_sfda.data.frames.ordering import in_natural_order
from edge_sfda.structures import Size

SPREAD_FRAMES, NEWEST_FRAMES = 256, 16  # whose headers are read
FEWEST_NEW = 3  # fewer are a stray snapshot or thumbnail
COPYING_SECONDS = 60  # files that were all written within this time were copied, and their times say nothing


def since_size_change(paths: list[Path]) -> list[Path]:
    """The frames since the size last changed for good. None if it never did, as where sizes are mixed throughout."""
    ordered = _oldest_first(paths)
    numbers = range(len(ordered))
    probed = sorted({*spread(numbers, SPREAD_FRAMES), *numbers[-NEWEST_FRAMES:]})
    sizes = [(number, size) for number in probed for size in frame_sizes([ordered[number]])]
    first = 0
    while newer := _after_commonest(sizes):
        sizes, first = newer, newer[0][0]
    return in_natural_order(ordered[first:]) if first else []


def _after_commonest(sizes: list[tuple[int, Size]]) -> list[tuple[int, Size]]:
    """Those after the commonest size's last frame, if it has been away for longer than it ever was before."""
    for commonest, _ in Counter(size for _, size in sizes).most_common(1):
        places = [place for place, (_, size) in enumerate(sizes) if size == commonest]
        longest_gap = max((later - earlier - 1 for earlier, later in pairwise(places)), default=0)
        newer = sizes[places[-1] + 1 :]
        if max(Counter(size for _, size in newer).values(), default=0) >= max(FEWEST_NEW, 2 * longest_gap + 1):
            return newer
    return []


def _oldest_first(paths: list[Path]) -> list[Path]:
    """A recorder that restarts writes over its first names, so files' times count for more than their names."""
    times = {}
    for file in set(map(file_of, paths)):
        with suppress(OSError):
            times[file] = file.stat().st_mtime
    if not times or max(times.values()) - min(times.values()) <= COPYING_SECONDS:
        return paths
    return sorted(paths, key=lambda path: times.get(file_of(path), 0.0))

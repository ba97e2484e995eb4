"""The frames that an export is made for, in two halves: one to fit the graph to, and one to check it on."""

import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from edge_sfda.data.frames import Frames, spread
from edge_sfda.errors import InputError
from edge_sfda.structures import Size, size_of

log = logging.getLogger(__name__)

SAMPLED_FRAMES = 128
GOLDEN_RATIO = 0.618  # as a step through time, it keeps the first few frames far apart


class Camera:
    def __init__(self, frames: Frames, calibrating: bool) -> None:
        """Without `calibrating`, every frame may serve the check."""
        self.name, self._frames = str(frames), frames
        outlines = frames.stream(spread(frames.paths, SAMPLED_FRAMES), lambda frame: torch.empty(0, *size_of(frame)))
        sizes = {path: size_of(outline) for path, outline in outlines}
        if not sizes:
            raise InputError(f"None of the frames sampled from {self.name} is readable.")
        counts = Counter(sizes.values())
        self.size: Size = counts.most_common(1)[0][0]
        if len(counts) > 1:
            log.warning(
                "The frames in %s differ in size. Exporting for the commonest, %d×%d.", self.name, *self.size[::-1]
            )
        paths = [path for path, size in sizes.items() if size == self.size]
        self.calibration_paths = _scattered(paths[1::2]) if calibrating else []
        self.check_paths = _scattered(paths[::2] if calibrating else paths)

    def frames(self, paths: list[Path]) -> Iterator[Tensor]:
        return (frame for _, frame in self._frames.stream(paths) if size_of(frame) == self.size)


def _scattered(paths: list[Path]) -> list[Path]:
    return [paths[index] for index in sorted(range(len(paths)), key=lambda index: index * GOLDEN_RATIO % 1)]

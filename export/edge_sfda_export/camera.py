"""The frames that an export is made for, in two halves: one to fit the graph to, and one to check it on."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from edge_sfda.data.frames.collection import Frames, frame_sizes, spread
from edge_sfda.data.frames.selection import is_blank, thumbnail_of
from edge_sfda.data.frames.size_change import FEWEST_NEW, since_size_change
from edge_sfda.errors import InputError
from edge_sfda.runs.record import read_summary
from edge_sfda.runs.workspace import SAMPLE_FOLDER
from edge_sfda.structures import Size, size_of

log = logging.getLogger(__name__)

SAMPLED_FRAMES = 128
GOLDEN_RATIO = 0.618  # as a step through time, it keeps the first few frames far apart


class Camera:
    def __init__(self, frames: Frames, calibrating: bool) -> None:
        """Without `calibrating`, every frame may serve the check."""
        self.name, self._frames = str(frames), frames
        if resized := since_size_change(frames.paths):
            log.warning("The frames in %s changed size, so only the %d since then count.", self.name, len(resized))
        sampled = spread(resized or frames.paths, SAMPLED_FRAMES)
        sizes, blank = {}, set()
        for path, frame in frames.stream(sampled):
            sizes[path] = size_of(frame)
            if is_blank(thumbnail_of(frame)):
                blank.add(path)
        if not sizes:
            raise InputError(f"None of the frames sampled from {self.name} is readable.")
        counts = Counter(sizes.values())
        self.size: Size = counts.most_common(1)[0][0]
        if len(counts) > 1:
            log.warning(
                "The frames in %s differ in size. Exporting for the commonest, %d×%d.", self.name, *self.size[::-1]
            )
        # A model may see things in a blank frame, but its scores tie there and its activations say nothing.
        paths = [path for path, size in sizes.items() if size == self.size and path not in blank]
        self.calibration_paths = _scattered(paths[1::2]) if calibrating else []
        self.check_paths = _scattered(paths[::2] if calibrating else paths)

    def frames(self, paths: list[Path]) -> Iterator[Tensor]:
        return (frame for _, frame in self._frames.stream(paths) if size_of(frame) == self.size)


def _scattered(paths: list[Path]) -> list[Path]:
    return [paths[index] for index in sorted(range(len(paths)), key=lambda index: index * GOLDEN_RATIO % 1)]


def frames_for(run: Path) -> Frames:
    """The run's sample, unless the camera's own folder shows that frames of another size arrive now."""
    sample = Frames(run / SAMPLE_FOLDER)
    with suppress(InputError):  # a folder that has gone says nothing
        if sources := read_summary(run).absolute_paths.get("camera"):
            camera = Frames(sources)
            present = spread(since_size_change(camera.paths) or camera.paths, SAMPLED_FRAMES)
            # Headers give sizes before any rotation, and the sample of a video is upright.
            known = {side for size in frame_sizes(sample.paths) for side in (size, size[::-1])}
            if any(size not in known and count >= FEWEST_NEW for size, count in frame_sizes(present).most_common(1)):
                log.warning("The frames in %s have changed size since %s was made, so it takes those.", camera, run)
                return camera
    return sample

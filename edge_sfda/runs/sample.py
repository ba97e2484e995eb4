"""The few frames that a run keeps for export's checks, because cameras overwrite their folders."""

import shutil
from pathlib import Path

from torch import Tensor

from edge_sfda.data.frames import FrameFolder, spread

SAMPLE_FRAMES = 64
SAMPLE_BYTES = 32_000_000


def keep_sample(frames: FrameFolder, folder: Path) -> None:
    """Copy evenly spaced readable frames. The first is kept whatever its size."""
    folder.mkdir(mode=0o700)
    written = 0
    for number, (path, _) in enumerate(frames.stream(spread(frames.paths, SAMPLE_FRAMES), _nothing)):
        try:
            written += path.stat().st_size
            if number and written > SAMPLE_BYTES:
                break
            shutil.copyfile(path, folder / f"{number:02d}{path.suffix.lower()}")
        except FileNotFoundError:  # the camera has just deleted it
            continue


def _nothing(frame: Tensor) -> Tensor:
    """Decoding only proves that a file is whole, so no pixels need wait in the queue."""
    return frame.new_empty(0)

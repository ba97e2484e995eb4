"""The few frames that a run keeps for export's checks, because cameras overwrite their folders."""

import shutil
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from edge_sfda.data.frames import Frames, file_of, spread, stored_bytes
from edge_sfda.data.stills import to_picture
from edge_sfda.files import replacing

SAMPLE_FRAMES = 64
SAMPLE_BYTES = 32_000_000


def keep_sample(frames: Frames, folder: Path) -> None:
    """Copy evenly spaced readable frames. Of large ones there are fewer."""
    folder.mkdir(mode=0o700)
    largest = max(map(stored_bytes, spread(frames.paths, SAMPLE_FRAMES)))
    written = 0
    for number, path in enumerate(spread(frames.paths, min(SAMPLE_FRAMES, max(2, SAMPLE_BYTES // (largest + 1))))):
        for _, frame in frames.stream([path]):
            copy = folder / f"{number:02d}{path.suffix.lower()}"
            with suppress(FileNotFoundError):  # the camera has just deleted it
                _write(path, frame, copy)
                written += copy.stat().st_size
        if written > SAMPLE_BYTES:
            break


def _write(path: Path, frame: Tensor, copy: Path) -> None:
    with replacing(copy, private=True) as draft:
        if file_of(path) == path:
            shutil.copyfile(path, draft)
        else:
            to_picture(frame).save(draft, "JPEG", quality=95)

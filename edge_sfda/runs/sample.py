"""The frames that a run keeps, because cameras overwrite their folders: some for `export`, and some for `promote`."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from edge_sfda.data.frames.collection import Frames, file_of, has_video, spread, stored_bytes
from edge_sfda.data.frames.stills import to_picture
from edge_sfda.files import replacing
from edge_sfda.structures import Size, size_of

SAMPLE_FRAMES = 64
SAMPLE_BYTES, HELD_OUT_BYTES = 32_000_000, 16_000_000


def keep_sample(frames: Frames, paths: list[Path], folder: Path) -> None:
    """Copy evenly spaced readable frames. Of large ones there are fewer."""
    folder.mkdir(mode=0o700)
    largest = max(map(stored_bytes, spread(paths, SAMPLE_FRAMES)))
    written = 0
    for number, path in enumerate(spread(paths, min(SAMPLE_FRAMES, max(2, SAMPLE_BYTES // (largest + 1))))):
        for _, frame in frames.stream([path]):
            written += _copy(path, folder, number) if file_of(path) == path else _encode(frame, folder, number)
        if written > SAMPLE_BYTES:
            break


def keep_held_out(frames: Frames, paths: list[Path], input_size: Callable[[Size], Size], folder: Path) -> None:
    """A judgement needs many frames but few pixels, so large ones are thinned to about the model's input size."""

    def thinned(frame: Tensor) -> Tensor:
        step = max(1, size_of(frame)[0] // input_size(size_of(frame))[0])
        return frame[:, ::step, ::step].clone()

    folder.mkdir(mode=0o700)
    if has_video(paths) or sum(map(stored_bytes, paths)) > HELD_OUT_BYTES:
        for number, (_, frame) in enumerate(frames.stream(paths, thinned)):
            _encode(frame, folder, number)
    else:
        for number, path in enumerate(paths):
            _copy(path, folder, number)


def _copy(path: Path, folder: Path, number: int) -> int:
    copy = folder / f"{number:02d}{path.suffix.lower()}"
    with suppress(FileNotFoundError):  # the camera has just deleted it
        with replacing(copy, private=True) as draft:
            shutil.copyfile(path, draft)
        return copy.stat().st_size
    return 0


def _encode(frame: Tensor, folder: Path, number: int) -> int:
    with replacing(folder / f"{number:02d}.jpg", private=True) as draft:
        to_picture(frame).save(draft, "JPEG", quality=95)
        return draft.stat().st_size

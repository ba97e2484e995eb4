"""Finding the files that hold frames."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from edge_sfda.data import stills, video
from edge_sfda.errors import InputError
from edge_sfda.files import is_own_folder


def find_files(source: Path, on_error: Callable[[OSError], None]) -> list[Path]:
    """A folder's videos count only if it has no stills, which are usually cut from them."""
    if not source.exists():
        raise InputError(f"{source} does not exist. Check --images.")
    files = list(walk(source, on_error)) if source.is_dir() else [source]
    found = [file for file in files if file.name.lower().endswith(stills.EXTENSIONS)]
    if not (found := found or list(filter(video.is_video, files))):
        endings = ", ".join((*stills.EXTENSIONS, *video.EXTENSIONS))
        raise InputError(f"No frames in {source}: no readable file there ends in {endings}.")
    return found


def walk(folder: Path, on_error: Callable[[OSError], None] | None = None) -> Iterator[Path]:
    """Every file under it, through links but never twice, except hidden ones and those in our own folders."""
    visited: set[Path] = set()
    for name, folders, files in os.walk(folder, onerror=on_error, followlinks=True):
        here = Path(name)
        if here.resolve() in visited or (here != folder and os.access(here, os.X_OK) and is_own_folder(here)):
            folders.clear()
            continue
        visited.add(here.resolve())
        folders[:] = sorted(child for child in folders if not child.startswith("."))
        yield from (here / file for file in files if not file.startswith("."))

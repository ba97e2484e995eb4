"""Finding the files that hold frames, and saying why the others are left out."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from edge_sfda.data.frames import stills, video
from edge_sfda.data.frames.ordering import in_natural_order
from edge_sfda.errors import InputError
from edge_sfda.files import is_own_folder

# Labels, notes and indexes, which nobody takes for frames.
SIDECARS = (
    *(".txt", ".xml", ".json", ".jsonl", ".yaml", ".yml", ".csv", ".tsv", ".names", ".labels", ".data", ".cache"),
    *(".md", ".log", ".ini", ".cfg", ".conf", ".toml", ".db", ".idx", ".xmp", ".aae", ".srt", ".vtt", ".m3u8"),
)
USUAL_SUFFIX = re.compile(r"\.[a-z][a-z0-9]{1,3}")  # others are often counters, with a new one for each file
BESIDE_STILLS = "a folder's videos are not read if it has stills; give them to --images by name"


def find_files(sources: Sequence[Path], on_error: Callable[[OSError], None]) -> tuple[list[Path], dict[Path, str]]:
    """The files to read, and those left out with the cause. Both are in natural order."""
    found: set[Path] = set()
    others: set[Path] = set()
    for source in sources:
        if not source.exists():
            raise InputError(f"{source} does not exist. Check --images.")
        files = list(walk(source, on_error)) if source.is_dir() else [source]
        others.update(file for file in files if file.suffix.lower() not in SIDECARS)
        found.update(_with_frames(source, files))
    return in_natural_order(found), {file: _why_left_out(file) for file in in_natural_order(others - found)}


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


def _with_frames(source: Path, files: list[Path]) -> list[Path]:
    """Stills in a common format are usually cut from the videos beside them. Others are masks or previews."""
    found = [file for file in files if file.suffix.lower() in stills.EXTENSIONS]
    if not any(file.suffix.lower() in stills.COMMON_EXTENSIONS for file in found):
        found += filter(video.is_video, files)
    if not found:
        unread = in_natural_order(file for file in files if file.suffix.lower() not in SIDECARS)
        example = f" Left out: {len(unread):,}, such as {unread[0].name}." if unread else ""
        endings = ", ".join((*stills.EXTENSIONS, *video.EXTENSIONS))
        raise InputError(f"No frames in {source}.{example} No readable file there ends in {endings}.")
    return found


def _why_left_out(file: Path) -> str:
    if video.is_video(file):
        return BESIDE_STILLS
    if USUAL_SUFFIX.fullmatch(suffix := file.suffix.lower()):
        return f"{suffix} is not a format that is read"
    return "its name does not end like that of an image or a video"

"""Folders that a user names with --out."""

from pathlib import Path

from edge_sfda.errors import InputError
from edge_sfda.files import is_own_folder, make_own_folder
from edge_sfda.runs.serving import SERVED
from edge_sfda.runs.workspace import (
    CHECKPOINT_FILE,
    FRAME_FOLDERS,
    LOCK_FILE,
    RECORD_FILE,
    REFERENCE_FOLDER,
    RESERVED_NAMES,
)


def claim_output_folder(folder: Path) -> None:
    """Accept a new folder, an empty one or an earlier output, so that nobody's files are overwritten."""
    if _belongs_to_workspace(folder):
        raise InputError(f"--out {folder} is a run, or a part of one, in a workspace. Choose a new folder.")
    if folder.exists() and not is_own_folder(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"--out {folder} is not empty, and edge-sfda did not make it. Choose a new folder.")
    make_own_folder(folder)


def _belongs_to_workspace(folder: Path) -> bool:
    """What is written there would be shared, taken for frames or cleared away."""
    place = folder.resolve()
    for part in (place, *place.parents):
        if part.name in (*RESERVED_NAMES, REFERENCE_FOLDER) and (part.parent / LOCK_FILE).exists():
            return True
        if is_own_folder(part) and (part / CHECKPOINT_FILE).exists():
            return True
        if is_own_folder(part) and (part / RECORD_FILE).exists():
            inner = place.relative_to(part).parts
            return not inner or any(map(Path(inner[0]).match, (*SERVED, *FRAME_FOLDERS)))
    return False

"""Which frame a label file, or a name in one, stands for, when folders have moved and tools have renamed files."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path, PurePath
from typing import TypeVar
from urllib.parse import unquote

from edge_sfda.data.frames import stills
from edge_sfda.data.labels.class_names import folded
from edge_sfda.errors import InputError

Name = TypeVar("Name", bound=PurePath)
Spelling = Callable[[str], str]

ENDINGS = re.compile(f"({'|'.join(map(re.escape, (*stills.EXTENSIONS, '.txt', '.xml')))})+$", re.IGNORECASE)
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio's
KIND_FOLDERS = {"images", "labels", "annotations", "jpegimages"}  # where the two sides' paths differ by design
FOLDERS_COMPARED = 4


def pair_by_name(names: Sequence[Name], files: Sequence[Path], known: dict[Name, Path]) -> dict[Name, Path]:
    """Extend the `known` pairs. The closest spelling wins, then the most folders in common, and a tie is refused."""
    paired = dict(known)
    # A date can pass for an upload's prefix, so that is never cut from both sides.
    spellings = (str, str), (_stem, _stem), (_loose, _loose), (_original, _loose), (_loose, _original)
    for of_name, of_file in spellings:
        wanted = {of_name(name.name) for name in names if name not in paired}
        taken = set(paired.values())
        free = [file for file in files if file not in taken and of_file(file.name) in wanted]
        rivals = [name for name in names if of_name(name.name) in wanted] if free else []
        for depth in range(FOLDERS_COMPARED, -1, -1):
            by_key, taken = defaultdict(list), set(paired.values())
            for file in free:
                if file not in taken:
                    by_key[_key(file.absolute(), of_file, depth)].append(file)
            keys = {name: _key(name, of_name, depth) for name in rivals}
            names_with = Counter(keys.values())
            for name, key in keys.items():
                if name not in paired and (found := by_key.get(key)):
                    if len(found) > 1 or names_with[key] > 1:
                        raise InputError(
                            f"Cannot tell whether {found[0]} goes with {name}, as several files have that name. "
                            "Give the frames and the labels the same folders."
                        )
                    paired[name] = found[0]
    return paired


def _key(path: PurePath, spelling: Spelling, depth: int) -> tuple[str, ...]:
    folders = [part for part in map(str.lower, path.parts[:-1]) if part not in KIND_FOLDERS]
    return (*folders[::-1][:depth], spelling(path.name))


def _stem(name: str) -> str:
    return ENDINGS.sub("", name)


def _loose(name: str) -> str:
    """An upload turns spaces into underscores, or into %20."""
    return folded(_stem(unquote(name))).replace(" ", "_")


def _original(name: str) -> str:
    return UPLOAD_PREFIX.sub("", _loose(name))

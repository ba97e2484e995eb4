"""Writing files whole or not at all, and reading JSON into checked types."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from edge_sfda.errors import InputError

T = TypeVar("T")

# Marks a folder that edge-sfda made, so that its pictures are never taken for camera frames.
OWN_FOLDER_MARK = ".edge-sfda"
DRAFTS = ".*.partial"


def is_own_folder(folder: Path) -> bool:
    return (folder / OWN_FOLDER_MARK).exists()


def make_own_folder(folder: Path) -> None:
    """Private, because these folders hold camera pixels."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    (folder / OWN_FOLDER_MARK).touch()


@contextmanager
def replacing(path: Path, private: bool = False, folder: bool = False) -> Iterator[Path]:
    """Yield a draft path that becomes `path`, in one step, only if the block succeeds."""
    draft = path.with_name(DRAFTS.replace("*", f"{path.name}.{os.getpid()}"))
    try:
        if folder:
            draft.mkdir(0o700 if private else 0o777)
        else:
            draft.touch(0o600 if private else 0o666)
        yield draft
        for written in (*draft.rglob("*"), draft) if folder else (draft,):
            sync(written)
        if folder:  # a rename cannot replace one
            remove(path)
        draft.replace(path)
        sync(path.parent)
    finally:
        remove(draft)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's names, would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_json(path: Path, content: object, private: bool = False) -> None:
    with replacing(path, private) as draft:
        draft.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n")


def save_tensors(path: Path, content: object) -> None:
    with replacing(path) as draft:
        write_tensors(draft, content)


def write_tensors(path: Path, content: object) -> None:
    import torch  # late: commands that only read JSON need not wait for it

    with path.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # torch hides a full disk behind its failure to close the archive
            raise error.__context__ or error from None


def read_json(path: Path, schema: type[T], what: str) -> T:
    try:
        return TypeAdapter(schema).validate_python(json.loads(path.read_bytes()))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "top level"
        raise InputError(f"{path} is not {what}: {place}: {first['msg']}.") from error
    except ValueError as error:
        raise InputError(f"{path} is not {what}: it is not valid JSON ({error}).") from error


def sha256(path: Path) -> str:
    """Of a file, or of the names and contents of the visible files that lie directly in a folder."""
    if path.is_dir():
        files = sorted(each for each in path.iterdir() if each.is_file() and not each.name.startswith("."))
        return hashlib.sha256(json.dumps([(each.name, sha256(each)) for each in files]).encode()).hexdigest()
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()

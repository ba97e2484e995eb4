"""The `current` link that the camera pipeline reads, the pin that holds it, and the way back from it."""

import logging
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from edge_sfda.errors import CheckFailedError, InputError
from edge_sfda.files import read_json, write_json
from edge_sfda.runs.exports import TRITON_FOLDER, changed_files, frame_sizes
from edge_sfda.runs.workspace import CURRENT, PINNED, RECORD_FILE, SHIPPED, Workspace

log = logging.getLogger(__name__)

HISTORY_FILE = "promoted.json"
# Not the workspace's lock, so that a rollback need not wait for a run to end.
SERVING_LOCK, LOCK_SECONDS = ".serving.lock", 30.0
SERVED = ("model", "model.*", TRITON_FOLDER)


@dataclass(frozen=True)
class Switch:
    changed: bool
    current: Path
    previous: Path | None  # where a rollback would go now
    reason: str
    pruned: tuple[Path, ...] = ()
    pinned: bool = False


def rollback(runs: str | Path = "runs") -> Switch:
    """Point `current` at the run that was current before, or else at the shipped model, and pin it."""
    workspace = Workspace(Path(runs))
    if not workspace.linked(CURRENT):
        raise InputError(f"Nothing in {runs} has been promoted, so there is nothing to roll back.")
    with switching(workspace):
        abandoned = lineage(workspace)[-1]
        if not (target := rollback_target(workspace)):
            raise CheckFailedError(
                f"Nothing that was served before {abandoned} is left, whole and for the same frame size, so it stays "
                "current. `edge-sfda promote RUN` serves any other run, and keeps the source model if it is missing."
            )
        # Only links are written, so this works on a full disk.
        workspace.link(PINNED, target)
        workspace.link(CURRENT, target)
        return standing(workspace, True, f"Rolled back from {abandoned} to {target}, and pinned it.")


@contextmanager
def switching(workspace: Workspace) -> Iterator[None]:
    """Hold this to move `current` or the pin, or to remove anything that they could move to."""
    with workspace.locked(SERVING_LOCK, LOCK_SECONDS):
        yield


def serve(workspace: Workspace, run: Path, pin: bool = False) -> None:
    share_models(run)
    earlier = [each.name for each in lineage(workspace) if each != run]
    write_json(workspace.root / HISTORY_FILE, [*earlier, run.name])
    if pin:  # first, so that no power cut leaves a chosen run unpinned
        workspace.link(PINNED, run)
    workspace.link(CURRENT, run)


def is_pinned(workspace: Workspace) -> bool:
    return (workspace.root / PINNED).is_symlink() and workspace.linked(CURRENT) is not None


def unpin(workspace: Workspace) -> None:
    workspace.unlink(PINNED)


def standing(workspace: Workspace, changed: bool, reason: str) -> Switch:
    return Switch(changed, lineage(workspace)[-1], rollback_target(workspace), reason, pinned=is_pinned(workspace))


def rollback_target(workspace: Workspace) -> Path | None:
    """It passes over runs that the camera pipeline could not use in the current one's place."""
    if not (served := lineage(workspace)):
        return None
    *earlier, current = served
    shipped, sizes = workspace.root / SHIPPED, frame_sizes(current)
    if shipped not in served and (shipped / RECORD_FILE).exists():
        earlier.insert(0, shipped)
    for run in reversed(earlier):
        own_sizes = frame_sizes(run)
        if (not sizes or not own_sizes or own_sizes == sizes) and not changed_files(run):
            return run
    return None


def lineage(workspace: Workspace) -> list[Path]:
    """The promoted runs that still exist, up to the current one. The link has the last word, not the history."""
    if not (current := workspace.linked(CURRENT)):
        return []
    names = _history(workspace)
    if current.name in names:
        names = names[: names.index(current.name)]
    elif current.name == SHIPPED:  # a rollback went past them all
        names = []
    existing = {run.name: run for run in workspace.servable()}
    return [*(existing[name] for name in names if name in existing), current]


def share_models(run: Path) -> None:
    """Let others read the model files, and nothing else: frames and the report may show people."""
    served = {path for pattern in SERVED for path in run.glob(pattern)}
    for path in set(run.iterdir()) - served:
        if not path.is_symlink():
            path.chmod(path.stat().st_mode & stat.S_IRWXU)
    for path in (*served, *(inner for each in served for inner in each.rglob("*")), run):
        if not path.is_symlink():
            path.chmod(0o755 if path.is_dir() else 0o644)


def _history(workspace: Workspace) -> list[str]:
    file = workspace.root / HISTORY_FILE
    try:
        return read_json(file, list[str], "a list of promoted runs") if file.exists() else []
    except InputError as error:
        log.warning("%s A rollback cannot reach the runs that it listed.", error)
        return []

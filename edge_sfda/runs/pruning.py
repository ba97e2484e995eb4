"""Removing old runs."""

import logging
from pathlib import Path

from filelock import FileLock, Timeout

from edge_sfda.files import OWN_FOLDER_MARK
from edge_sfda.runs.ancestry import Ancestry
from edge_sfda.runs.serving import lineage, rollback_target, switching
from edge_sfda.runs.workspace import LATEST, LOCK_FILE, RECORD_FILE, Workspace

log = logging.getLogger(__name__)


def prune(workspace: Workspace, keep: int) -> tuple[Path, ...]:
    """Remove all but the newest adapted runs. It writes no data, so that it can free a full disk.

    A `train` run cannot be made again from frames, so it stays, and so does any run that might be one.
    """
    ancestry, finished = Ancestry(workspace), workspace.finished()
    adapted = [run for run in finished if run in ancestry.summaries and ancestry.summaries[run].command == "adapt"]
    if not (old := adapted[:-keep]):
        return ()
    sources = set(map(ancestry.parent, finished))
    with switching(workspace):
        needed = {*lineage(workspace)[-1:], rollback_target(workspace), workspace.linked(LATEST), *sources}
        return tuple(run for run in old if run not in needed and not _holds_output(run) and _remove(workspace, run))


def warn_of_damaged_records(workspace: Workspace) -> None:
    for run in sorted(set(workspace.finished()) - set(Ancestry(workspace).summaries)):
        log.warning("%s is damaged, so its run is never pruned. Delete %s if it is not needed.", run / RECORD_FILE, run)


def _holds_output(run: Path) -> bool:
    """Such as that of `predict --out runs/latest/pictures`."""
    return any(run.glob(f"*/**/{OWN_FOLDER_MARK}"))


def _remove(workspace: Workspace, run: Path) -> bool:
    lock = run / LOCK_FILE
    try:
        if lock.exists():
            with FileLock(lock, timeout=0):
                workspace.remove(run)
        else:
            workspace.remove(run)
    except Timeout:
        return False
    except OSError as error:
        log.warning("Cannot remove the old run %s: %s.", run, error.strerror)
        return False
    return True

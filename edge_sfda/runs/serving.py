"""The `current` link that the camera pipeline reads, the way back from it, and which old runs may go."""

import stat
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from edge_sfda.errors import CheckFailedError, InputError
from edge_sfda.files import read_json, write_json
from edge_sfda.runs.record import read_summary
from edge_sfda.runs.workspace import CURRENT, LATEST, LOCK_FILE, Workspace

HISTORY_FILE = "promoted.json"
# Not the workspace's lock, so that a rollback need not wait for a run to end.
SERVING_LOCK = ".serving.lock"
SERVED = ("model.*", "triton")


@dataclass(frozen=True)
class Switch:
    changed: bool
    current: Path
    previous: Path | None  # where a rollback would go now
    reason: str
    pruned: tuple[Path, ...] = ()


def rollback(runs: str | Path = "runs") -> Switch:
    """Point `current` at the run that was current before."""
    workspace = Workspace(Path(runs))
    if not workspace.linked(CURRENT):
        raise InputError(f"Nothing in {runs} has been promoted, so there is nothing to roll back.")
    with workspace.locked(SERVING_LOCK):
        *earlier, abandoned = lineage(workspace)
        if not earlier:
            raise CheckFailedError(f"No run that was promoted before {abandoned} is left, so it stays current.")
        workspace.link(CURRENT, earlier[-1])
        return standing(workspace, True, f"Rolled back from {abandoned} to {earlier[-1]}.")


def serve(workspace: Workspace, run: Path) -> None:
    share_models(run)
    earlier = [each.name for each in lineage(workspace) if each != run]
    write_json(workspace.root / HISTORY_FILE, [*earlier, run.name])
    workspace.link(CURRENT, run)


def standing(workspace: Workspace, changed: bool, reason: str) -> Switch:
    *earlier, current = lineage(workspace)
    return Switch(changed, current, earlier[-1] if earlier else None, reason)


def lineage(workspace: Workspace) -> list[Path]:
    """The promoted runs that still exist, up to the current one. The link has the last word, not the history."""
    if not (current := workspace.linked(CURRENT)):
        return []
    file, finished = workspace.root / HISTORY_FILE, workspace.finished()
    names = read_json(file, list[str], "a list of promoted runs") if file.exists() else []
    earlier = [
        workspace.root / name for name in (names[: names.index(current.name)] if current.name in names else names)
    ]
    return [*(run for run in earlier if run in finished), current]


def share_models(run: Path) -> None:
    """Let others read the model files, and nothing else: frames and the report may show people."""
    served = {path for pattern in SERVED for path in run.glob(pattern)}
    for path in set(run.iterdir()) - served:
        if not path.is_symlink():
            path.chmod(path.stat().st_mode & stat.S_IRWXU)
    for path in (*served, *(inner for each in served for inner in each.rglob("*")), run):
        if not path.is_symlink():
            path.chmod(0o755 if path.is_dir() else 0o644)


def prune(workspace: Workspace, keep: int) -> tuple[Path, ...]:
    """Remove all but the newest adapted runs. A `train` run cannot be made again from frames, so it stays."""
    summaries = {run: read_summary(run) for run in workspace.finished()}
    sources = {Path(summary.inputs.get("model", "")).resolve().parent for summary in summaries.values()}
    needed = {*lineage(workspace)[-2:], workspace.linked(LATEST)}
    pruned = []
    for run in [run for run, summary in summaries.items() if summary.command == "adapt"][:-keep]:
        if run not in needed and run.resolve() not in sources:
            try:
                with FileLock(run / LOCK_FILE, timeout=0):
                    workspace.remove(run)
            except Timeout:
                continue
            pruned.append(run)
    return tuple(pruned)

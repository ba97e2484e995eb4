"""The `promote` job: hand a run to the camera pipeline, if it has earned that."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from edge_sfda.errors import InputError, TryLaterError
from edge_sfda.memory.budget import parse_budget
from edge_sfda.progress import Progress, silent
from edge_sfda.runs import KEPT_RUNS, serving
from edge_sfda.runs.pruning import prune, warn_of_damaged_records
from edge_sfda.runs.record import read_summary
from edge_sfda.runs.serving import Switch, serve, standing, switching
from edge_sfda.runs.workspace import CURRENT, Workspace
from edge_sfda_export.promotion.challenge import Decision, challenge
from edge_sfda_export.promotion.readiness import require_ready
from edge_sfda_export.promotion.shipped import keep_shipped_model


def promote(
    runs: str | Path = "runs",
    *,
    run: str | Path | None = None,
    unpin: bool = False,
    force: bool = False,
    keep: int = KEPT_RUNS,
    memory_budget: str | int | None = None,
    device: str = "auto",
    progress: Progress = silent,
) -> Switch:
    """Point `current` at the latest run, unless it is pinned, and remove old runs beyond the newest `keep`.

    Naming a `run` serves that one and pins it. `unpin` lets go of the pin first.
    """
    if keep < 1:
        raise InputError(f"--keep must be at least 1, not {keep}.")
    if run is not None and unpin:
        raise InputError("Give either a run to pin, or --unpin.")
    workspace, budget = Workspace(Path(runs)), parse_budget(memory_budget)
    workspace.require_runs()
    if run is not None:
        switch = _pin(workspace, workspace.run_named(run), force)
        with suppress(TryLaterError), workspace.locked():  # a pin does not wait for a run to end
            keep_shipped_model(workspace, budget, device, progress)
        return standing(workspace, switch.changed, switch.reason)

    with workspace.locked():
        warn_of_damaged_records(workspace)
        pruned = prune(workspace, keep)  # first, because all else may fail on a full disk, or every week
        if unpin:
            with switching(workspace):
                serving.unpin(workspace)
        switch = _held(workspace) or _promote_latest(workspace, force, budget, device, progress)
        pruned += prune(workspace, keep) if switch.changed else ()
        keep_shipped_model(workspace, budget, device, progress)
        return replace(standing(workspace, switch.changed, switch.reason), pruned=tuple(sorted(pruned)))


def _pin(workspace: Workspace, run: Path, force: bool) -> Switch:
    with switching(workspace):
        if changed := run != workspace.linked(CURRENT):
            require_ready(run, force)
        serve(workspace, run, pin=True)
        return standing(workspace, changed, f"Promoted {run}, and pinned it." if changed else f"Pinned {run}.")


def _held(workspace: Workspace) -> Switch | None:
    if not serving.is_pinned(workspace):
        return None
    return standing(workspace, False, f"{workspace.linked(CURRENT)} is pinned, so it stays current.")


def _promote_latest(workspace: Workspace, force: bool, budget: int | None, device: str, progress: Progress) -> Switch:
    run, current = workspace.newest_run(), workspace.linked(CURRENT)
    if run == current:
        return standing(workspace, False, f"{run} is already current.")
    # A week of junk has no export that passes, and is no failure as long as the model in service stays.
    if not current or force or read_summary(run).verdict != "kept-source":
        require_ready(run, force)
    decision = Decision(True, f"Promoted {run}{', by force' if force else ''}.")
    if current and not force:
        decision = challenge(workspace, run, current, budget, device, progress)
    if not decision.replaces:
        return standing(workspace, False, decision.reason)
    with switching(workspace):
        if held := _held(workspace):  # a rollback came while the models were being judged
            return held
        require_ready(run, force)
        serve(workspace, run)
        return standing(workspace, True, decision.reason)

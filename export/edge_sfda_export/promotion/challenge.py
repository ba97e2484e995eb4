"""Setting the latest run against the one in service."""

from dataclasses import dataclass
from pathlib import Path

from edge_sfda.data.batching import MicroBatcher
from edge_sfda.device.memory import PeakMemory
from edge_sfda.device.select import select_device
from edge_sfda.device.threads import sharing_cores_through
from edge_sfda.engine.context import RunContext
from edge_sfda.errors import InputError
from edge_sfda.gate.succession import compare, objection
from edge_sfda.memory.allocator import host_allocator
from edge_sfda.memory.budget import Budget, first_to_die
from edge_sfda.models.model import Model
from edge_sfda.models.registry import load_model
from edge_sfda.progress import Progress
from edge_sfda.runs.ancestry import Ancestry
from edge_sfda.runs.exports import frame_sizes
from edge_sfda.runs.workspace import Workspace, model_of
from edge_sfda_export.promotion.readiness import defects, manifests


@dataclass(frozen=True)
class Decision:
    replaces: bool
    reason: str


def challenge(
    workspace: Workspace, run: Path, current: Path, memory_budget: int | None, device: str, progress: Progress
) -> Decision:
    ancestry = Ancestry(workspace)
    kept_source = {each for each, summary in ancestry.summaries.items() if summary.verdict == "kept-source"}
    if change := _changed_files(run, current) or _changed_source(ancestry, run, current):
        return Decision(True, f"Promoted {run}: {change}.")
    hardware = select_device(device)
    with (
        first_to_die(),
        host_allocator(release="large"),
        PeakMemory() as peak,
        sharing_cores_through(progress) as progress,
    ):
        budget = Budget(memory_budget, hardware, peak, resumable=False)
        try:
            incumbent = load_model(model_of(current)).arranged(hardware, compact=True)
        except InputError as error:
            return Decision(True, f"Promoted {run}, as the model in service is damaged. {error}")
        challenger = load_model(model_of(run)).arranged(hardware, compact=True)
        if change := _changed_description(challenger, incumbent, run in kept_source):
            return Decision(True, f"Promoted {run}: {change}.")
        if {run, current} <= kept_source and ancestry.parent(run) == ancestry.parent(current):
            return _stays(run, current, "that is the model which is being served", kept_source=True)
        context = RunContext(hardware, MicroBatcher(1, budget.check), progress=progress)
        on_new, on_old = compare(challenger, incumbent, run, current, context)
    if why := objection(on_new, on_old, learnt_nothing=run in kept_source):
        return _stays(run, current, why, run in kept_source)
    found = [f"{each.gain:+.0%} on {each.frames} {each.place}" for each in on_new + on_old]
    evidence = f"Its evidence against that of {current} is {' and '.join(found)}."
    return Decision(True, f"Promoted {run}. {evidence if found else 'Too few frames are left to compare the two by.'}")


def _stays(run: Path, current: Path, why: str, kept_source: bool) -> Decision:
    subject = f"{run} kept the source model, and" if kept_source else f"{run} beat the source, but"
    return Decision(False, f"{current} stays current: {subject} {why}.")


def _changed_files(run: Path, current: Path) -> str | None:
    """What makes the files in service useless, however good their model."""
    if broken := defects(current):
        return f"{current} is no longer fit to serve, as {broken[0]}"
    old, new = frame_sizes(current), frame_sizes(run)
    if old and new and old != new:
        (old_height, old_width), (height, width) = min(old), min(new)
        return f"the frames are now {width}×{height}, and {current} takes {old_width}×{old_height}"
    if defects(run):
        return None
    before, now = ({each.platform for each in manifests(folder).values()} - {None} for folder in (current, run))
    if before and now and before != now:
        return f"the engine of {current} was built for {before.pop()}, and this is {now.pop()}"
    return None


def _changed_source(ancestry: Ancestry, run: Path, current: Path) -> str | None:
    old, new = ancestry.source(current), ancestry.source(run)
    return f"it starts from another source model than {current}" if old and new and old != new else None


def _changed_description(challenger: Model, incumbent: Model, kept_source: bool) -> str | None:
    old, new = incumbent.spec.described(), challenger.spec.described()
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    if kept_source and "pixel_range" in changed:  # a covered lens has a range of its own too
        changed.remove("pixel_range")
    return f"it differs from the model in service in its {', '.join(changed)}" if changed else None

"""The `promote` job: hand the latest run to the camera pipeline, if it has earned that."""

from dataclasses import replace
from pathlib import Path

from edge_sfda.adaptation.contest import objections_to
from edge_sfda.data.frames import Frames
from edge_sfda.detectors.model import load_model
from edge_sfda.device.budget import first_to_die
from edge_sfda.device.select import select_device
from edge_sfda.errors import CheckFailedError, InputError
from edge_sfda.files import sha256
from edge_sfda.progress import Progress, silent
from edge_sfda.runs import KEPT_RUNS
from edge_sfda.runs.record import read_summary
from edge_sfda.runs.serving import SERVING_LOCK, Switch, prune, serve, standing
from edge_sfda.runs.workspace import CURRENT, MODEL_FILE, SAMPLE_FOLDER, Workspace
from edge_sfda_export.file_names import FileNames
from edge_sfda_export.manifest import manifest_path, read_manifest, why_stale


def promote(
    runs: str | Path = "runs",
    *,
    force: bool = False,
    keep: int = KEPT_RUNS,
    device: str = "auto",
    progress: Progress = silent,
) -> Switch:
    """Point `current` at the latest run, and remove old runs beyond the newest `keep`."""
    if keep < 1:
        raise InputError(f"--keep must be at least 1, not {keep}.")
    workspace = Workspace(Path(runs))
    with workspace.holding_latest() as run, workspace.locked(SERVING_LOCK):
        current, verdict = workspace.linked(CURRENT), read_summary(run).verdict
        if run == current:
            switch = standing(workspace, False, f"{run} is already current.")
        elif not force and current and verdict == "kept-source" and (why := _why_stay(current, run, device, progress)):
            switch = standing(workspace, False, f"{current} stays current: {run} kept the source model, and {why}.")
        elif not force and (faults := _faults(run, verdict)):
            prune(workspace, keep)  # or a weekly failure would fill the disk
            raise CheckFailedError(f"{run} was not promoted: {'; '.join(faults)}. --force overrides this.")
        else:
            serve(workspace, run)
            switch = standing(workspace, True, f"Promoted {run}{', by force' if force else ''}.")
        return replace(switch, pruned=prune(workspace, keep))


def _why_stay(current: Path, run: Path, device: str, progress: Progress) -> str | None:
    """Frames that taught nothing say nothing against the current model, unless the source clearly beats it on them."""
    sources = [read_summary(each).inputs.get("model_sha256") for each in (current, run)]
    if read_summary(current).verdict == "kept-source" and sources[0] == sources[1] is not None:
        return "that is the model which is being served"
    with first_to_die():
        incumbent, challenger = (load_model(each / MODEL_FILE) for each in (current, run))
        if incumbent.for_range(None).spec != challenger.for_range(None).spec:
            return "the two differ in architecture, classes or input size, so only --force can choose between them"
        frames = Frames(run / SAMPLE_FOLDER)
        frames.pixel_range = incumbent.spec.pixel_range or challenger.spec.pixel_range
        objections = objections_to(challenger, incumbent, frames, select_device(device), progress)
    return f"its frames do not show that to be better: {'; '.join(objections)}" if objections else None


def _faults(run: Path, verdict: str) -> list[str]:
    faults = ["no gate has judged its model"] if verdict == "ungated" else []
    files, model_sha256 = FileNames(run).existing(), sha256(run / MODEL_FILE)
    if not files:
        faults.append("it has no exported file, so run `edge-sfda export` first")
    for file in files:
        if not manifest_path(file).exists():
            faults.append(f"{file.name} has no manifest")
        elif cause := why_stale(file, manifest := read_manifest(file)):
            faults.append(f"{file.name} is stale, as {cause}")
        elif manifest.model_sha256 not in (None, model_sha256):
            faults.append(f"{file.name} was exported from another model")
        elif manifest.parity.status != "passed":
            faults.append(f"the parity of {file.name} is {manifest.parity.status} ({manifest.parity.detail})")
    return faults

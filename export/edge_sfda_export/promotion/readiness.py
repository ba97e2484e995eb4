"""Whether a run's files may be served."""

from pathlib import Path

from edge_sfda.errors import CheckFailedError, InputError
from edge_sfda.files import sha256
from edge_sfda.runs.record import read_summary
from edge_sfda.runs.workspace import model_of
from edge_sfda_export.file_names import FileNames
from edge_sfda_export.layouts.triton import repository_fault
from edge_sfda_export.manifest import Manifest, manifest_path, read_manifest, why_stale


def require_ready(run: Path, force: bool) -> None:
    if broken := defects(run):
        raise CheckFailedError(
            f"{run} was not promoted: {'; '.join(broken)}. Export it again, or delete those files. "
            "--force does not override this."
        )
    if not force and (unchecked := _doubts(run)):
        raise CheckFailedError(f"{run} was not promoted: {'; '.join(unchecked)}. --force overrides this.")


def defects(run: Path) -> list[str]:
    """What is known to be stale or broken."""
    if not model_of(run).exists():
        return ["its model is missing"]
    found, sound, model_sha256 = [], {}, sha256(model_of(run))
    for file in FileNames(run).existing():
        if defect := _defect(file, model_sha256):
            found.append(defect)
        else:
            sound[file] = read_manifest(file)
    sizes = {f"{each.frame_width}×{each.frame_height}": file.name for file, each in sound.items()}
    if len(sizes) > 1:
        found.append("some file is stale, as " + " and ".join(f"{name} takes {size}" for size, name in sizes.items()))
    return found + [fault for fault in [repository_fault(run, list(sound.values()))] if fault]


def manifests(run: Path) -> dict[Path, Manifest]:
    return {file: read_manifest(file) for file in FileNames(run).existing()}


def _defect(file: Path, model_sha256: str) -> str | None:
    if not manifest_path(file).exists():
        return f"{file.name} has no manifest"
    try:
        manifest = read_manifest(file)
    except InputError:
        return f"the manifest of {file.name} is damaged"
    if cause := why_stale(file, manifest):
        return f"{file.name} is stale, as {cause}"
    if manifest.model_sha256 not in (None, model_sha256):
        return f"{file.name} was exported from another model"
    if manifest.parity.status == "failed":
        return f"{file.name} failed its check ({manifest.parity.detail})"
    return None


def _doubts(run: Path) -> list[str]:
    """What nothing has checked."""
    try:
        found = ["no gate has judged its model"] * (read_summary(run).verdict == "ungated")
    except InputError:
        found = ["its run.json is damaged, so its verdict is unknown"]
    if not (exported := manifests(run)):
        found.append("it has no exported file, so run `edge-sfda export` first")
    return found + [
        f"the parity of {file.name} is {manifest.parity.status} ({manifest.parity.detail})"
        for file, manifest in exported.items()
        if manifest.parity.status != "passed"
    ]

"""`runs/shipped`: the source model, exported like the run in service, so that a first promotion can be undone."""

import logging
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from edge_sfda.data.augment.geometry import resize
from edge_sfda.data.frames.collection import Frames
from edge_sfda.data.frames.stills import to_picture
from edge_sfda.errors import EdgeSfdaError, InputError
from edge_sfda.files import make_own_folder, replacing, sha256, sync, write_json
from edge_sfda.memory.allocator import host_allocator
from edge_sfda.models.registry import load_model
from edge_sfda.models.spec import ModelOptions, read_common_description
from edge_sfda.progress import Progress
from edge_sfda.runs.ancestry import Ancestry
from edge_sfda.runs.exports import changed_files, frame_sizes, triton_copies
from edge_sfda.runs.record import FORMAT_VERSION, Summary
from edge_sfda.runs.serving import share_models, switching
from edge_sfda.runs.workspace import (
    CURRENT,
    DESCRIPTION_FILE,
    MODEL_STEM,
    RECORD_FILE,
    SAMPLE_FOLDER,
    SHIPPED,
    Workspace,
    model_of,
)
from edge_sfda_export.camera import Camera
from edge_sfda_export.exporting import export
from edge_sfda_export.file_names import TIMING_CACHE_FILE, FileNames
from edge_sfda_export.manifest import Manifest
from edge_sfda_export.promotion.readiness import manifests

log = logging.getLogger(__name__)


def keep_shipped_model(workspace: Workspace, memory_budget: int | None, device: str, progress: Progress) -> None:
    """Hold the workspace's lock. A failure costs only that rollback, so it warns, and the next call tries again."""
    current, ancestry, shipped = workspace.linked(CURRENT), Ancestry(workspace), workspace.root / SHIPPED
    if not current or current not in ancestry.summaries or _stands_in_for(shipped, current, ancestry):
        return
    if ancestry.summaries[current].command != "adapt" or ancestry.summaries[current].verdict == "kept-source":
        return
    first, draft = ancestry.first_adaptation(current), workspace.root / f".{SHIPPED}.partial"
    try:
        if shipped.exists() and shipped not in workspace.servable():
            raise InputError(f"edge-sfda did not make {shipped}. Move it away.")
        source = _find_source(ancestry.parent(first), ancestry.summaries[first], workspace)
        shutil.rmtree(draft, ignore_errors=True)
        make_own_folder(draft)
        _copy_source(source, current, draft)
        _export_like(current, draft, memory_budget, device, progress)
        record = {"command": "promote", "verdict": "kept-source", "inputs": ancestry.summaries[first].inputs}
        write_json(draft / RECORD_FILE, {"format_version": FORMAT_VERSION, **record})
        share_models(draft)
        with switching(workspace):
            if workspace.linked(CURRENT) != shipped:
                if shipped.exists():
                    workspace.remove(shipped)
                draft.rename(shipped)
                sync(workspace.root)
    except (EdgeSfdaError, OSError) as error:
        log.warning("A rollback cannot return to the source model, which could not be kept. %s", error)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _stands_in_for(shipped: Path, current: Path, ancestry: Ancestry) -> bool:
    def served(run: Path) -> set[Path]:
        return {file.relative_to(run) for file in (*FileNames(run).existing(), *triton_copies(run))}

    if shipped not in ancestry.summaries or ancestry.source(shipped) != ancestry.source(current):
        return False
    descriptions = {file.read_bytes() for run in (shipped, current) if (file := run / DESCRIPTION_FILE).exists()}
    same_input = len(descriptions) == 1 and frame_sizes(shipped) >= frame_sizes(current)
    return same_input and served(shipped) >= served(current) and not changed_files(shipped)


def _find_source(parent: Path | None, adapted: Summary, workspace: Workspace) -> Path | str:
    """The file that a run was adapted from, or the name of a published model."""
    given: str = adapted.inputs.get("model", "")
    if given and "model_sha256" not in adapted.inputs:
        return given
    places = [model_of(parent)] if parent else []
    places += map(Path, adapted.absolute_paths.get("model", []))
    for file in (*places, Path(given), workspace.root.parent / given):  # a record may have only a relative path
        if file.exists() and sha256(file) == adapted.inputs.get("model_sha256"):
            return file
    raise InputError(f"{given} has changed or gone since it was adapted.")


def _copy_source(source: Path | str, like: Path, folder: Path) -> None:
    """Under the description of the run in service, which holds the options that the source was given."""
    with host_allocator(release="all"), TemporaryDirectory(dir=folder) as scratch:
        if isinstance(source, Path):
            link = Path(scratch, MODEL_STEM).with_suffix(source.suffix if source.is_file() else "")
            link.symlink_to(source.absolute())
            shutil.copyfile(like / DESCRIPTION_FILE, Path(scratch, DESCRIPTION_FILE))
            model = load_model(link)
        else:
            model = load_model(source, read_common_description(model_of(like)).as_options())
        model.save(folder / f"{MODEL_STEM}{model.suffix}")
    with replacing(folder / DESCRIPTION_FILE) as description:
        shutil.copyfile(like / DESCRIPTION_FILE, description)


def _export_like(run: Path, folder: Path, memory_budget: int | None, device: str, progress: Progress) -> None:
    """The camera pipeline must find the same files. Each keeps all its proposals, as the source would."""
    exported, timings = list(manifests(run).values()), folder.parent / TIMING_CACHE_FILE
    if not exported:
        return
    log.info("Exporting the source model too, for a rollback.")
    if timings.exists():
        shutil.copyfile(timings, folder / TIMING_CACHE_FILE)
    in_triton = set(map(sha256, triton_copies(run)))
    with_engine = {each.precision for each in exported if each.platform}
    with TemporaryDirectory(dir=folder) as scratch:
        frames = _sample_for(exported[0], run, Path(scratch))
        for manifest in exported:
            layout = "triton" if manifest.sha256 in in_triton else "plain"
            if manifest.platform or layout == "triton" or manifest.precision not in with_engine:
                export(
                    model_of(folder),
                    frames,
                    folder,
                    trt=manifest.platform is not None,
                    precision=manifest.precision,
                    layout=layout,
                    memory_budget=memory_budget,
                    options=ModelOptions(pixel_range=manifest.pixel_range),
                    device=device,
                    progress=progress,
                )
    (folder / TIMING_CACHE_FILE).unlink(missing_ok=True)


def _sample_for(manifest: Manifest, run: Path, scratch: Path) -> Path:
    """The run may have been exported for other frames than its own."""
    sample, size = Frames(run / SAMPLE_FOLDER), (manifest.frame_height, manifest.frame_width)
    sample.pixel_range = manifest.pixel_range
    if Camera(sample, calibrating=False).size == size:
        return run / SAMPLE_FOLDER
    for path, frame in sample.stream(sample.paths, lambda frame: resize(frame, size)):
        to_picture(frame).save(scratch / f"{path.stem}.jpg", quality=95)
    return scratch

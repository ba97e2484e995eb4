"""Putting checked drafts in their places."""

import logging
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from edge_sfda.errors import CheckFailedError
from edge_sfda.files import is_own_folder, replacing, sha256
from edge_sfda.runs.exports import triton_copies
from edge_sfda.runs.report import add_to_report
from edge_sfda.runs.serving import share_models
from edge_sfda.runs.workspace import CURRENT, RECORD_FILE
from edge_sfda_export.artifacts import Artifact
from edge_sfda_export.layouts.triton import write_repository
from edge_sfda_export.manifest import write_manifest
from edge_sfda_export.promotion.readiness import defects

log = logging.getLogger(__name__)


def publish(artifacts: list[Artifact], layout: str) -> Path | None:
    """Returns the Triton repository, if there is one."""
    folder = artifacts[0].path.parent.resolve()
    in_service = (folder.parent / CURRENT).resolve() == folder and is_own_folder(folder)
    for artifact in artifacts:
        if in_service and artifact.manifest.parity.status != "passed":
            raise CheckFailedError(f"{artifact.path} would be served at once, but {artifact.manifest.parity.detail}.")
    copied = _source_of_repository(artifacts, layout)
    with ExitStack() as stack:  # all are written before any is renamed, in case the disk fills
        for artifact in artifacts:
            stack.enter_context(replacing(artifact.path)).write_bytes(artifact.content)
    for artifact in artifacts:
        write_manifest(artifact.path, artifact.manifest)
    repository = write_repository(copied.path.parent, copied.content, copied.manifest) if copied else None
    checks = {
        each.path.name: {"precision": each.manifest.precision, **asdict(each.manifest.parity)} for each in artifacts
    }
    add_to_report(folder, {"exports": checks, "latency": dict.fromkeys(checks)})  # earlier timings were of other files
    if in_service:
        share_models(folder)
    if (folder / RECORD_FILE).exists() and (stale := defects(folder)):
        log.warning("%s is not fit to serve: %s. Export those again too, or delete them.", folder, "; ".join(stale))
    return repository


def _source_of_repository(artifacts: list[Artifact], layout: str) -> Artifact | None:
    """A repository that is already there follows the file that it was copied from."""
    if layout == "triton":
        return artifacts[-1]
    copies = set(map(sha256, triton_copies(artifacts[0].path.parent)))
    return next((each for each in artifacts if copies and each.path.exists() and sha256(each.path) in copies), None)

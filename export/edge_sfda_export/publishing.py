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
from edge_sfda_export.drafts import Draft
from edge_sfda_export.manifest import write_manifest
from edge_sfda_export.readiness import defects
from edge_sfda_export.triton import write_repository

log = logging.getLogger(__name__)


def publish(drafts: list[Draft], layout: str) -> Path | None:
    """Returns the Triton repository, if there is one."""
    folder = drafts[0].path.parent.resolve()
    in_service = (folder.parent / CURRENT).resolve() == folder and is_own_folder(folder)
    for draft in drafts:
        if in_service and draft.manifest.parity.status != "passed":
            raise CheckFailedError(f"{draft.path} would be served at once, but {draft.manifest.parity.detail}.")
    copied = _source_of_repository(drafts, layout)
    with ExitStack() as stack:  # all are written before any is renamed, in case the disk fills
        for draft in drafts:
            stack.enter_context(replacing(draft.path)).write_bytes(draft.content)
    for draft in drafts:
        write_manifest(draft.path, draft.manifest)
    repository = write_repository(copied.path.parent, copied.content, copied.manifest) if copied else None
    checks = {each.path.name: {"precision": each.manifest.precision, **asdict(each.manifest.parity)} for each in drafts}
    add_to_report(folder, {"exports": checks, "latency": dict.fromkeys(checks)})  # earlier timings were of other files
    if in_service:
        share_models(folder)
    if (folder / RECORD_FILE).exists() and (stale := defects(folder)):
        log.warning("%s is not fit to serve: %s. Export those again too, or delete them.", folder, "; ".join(stale))
    return repository


def _source_of_repository(drafts: list[Draft], layout: str) -> Draft | None:
    """A repository that is already there follows the file that it was copied from."""
    if layout == "triton":
        return drafts[-1]
    copies = set(map(sha256, triton_copies(drafts[0].path.parent)))
    return next((each for each in drafts if copies and each.path.exists() and sha256(each.path) in copies), None)

"""Putting checked drafts in their places."""

from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from edge_sfda.errors import CheckFailedError
from edge_sfda.files import is_own_folder, replacing
from edge_sfda.runs.report import add_to_report
from edge_sfda.runs.serving import share_models
from edge_sfda.runs.workspace import CURRENT
from edge_sfda_export.drafts import Draft
from edge_sfda_export.manifest import write_manifest
from edge_sfda_export.triton import write_repository


def publish(drafts: list[Draft], layout: str) -> Path | None:
    """Returns the Triton repository, if there is one."""
    folder = drafts[0].path.parent.resolve()
    in_service = (folder.parent / CURRENT).resolve() == folder and is_own_folder(folder)
    for draft in drafts:
        if in_service and draft.manifest.parity.status != "passed":
            raise CheckFailedError(f"{draft.path} would be served at once, but {draft.manifest.parity.detail}.")
    with ExitStack() as stack:  # all are written before any is renamed, in case the disk fills
        for draft in drafts:
            stack.enter_context(replacing(draft.path)).write_bytes(draft.content)
    for draft in drafts:
        write_manifest(draft.path, draft.manifest)
    last = drafts[-1]
    repository = write_repository(last.path.parent, last.content, last.manifest) if layout == "triton" else None
    checks = {each.path.name: {"precision": each.manifest.precision, **asdict(each.manifest.parity)} for each in drafts}
    add_to_report(folder, {"exports": checks, "latency": dict.fromkeys(checks)})  # earlier timings were of other files
    if in_service:
        share_models(folder)
    return repository

"""The content of `run.json`."""

import platform
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from edge_sfda.files import read_json
from edge_sfda.runs.workspace import RECORD_FILE

FORMAT_VERSION = 1

Verdict = Literal["adapted", "kept-source", "ungated"]


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    format_version: int = FORMAT_VERSION
    command: str
    verdict: Verdict
    reasons: list[str]
    frames: int
    frames_used: int
    images_trained: int
    resumed_from_step: int
    skipped_files: dict[str, str]  # name -> cause
    seconds: float
    paused_seconds: float
    peak_memory_bytes: int
    peak_cuda_bytes: int
    memory_plan: dict[str, Any] | None
    bytes_written: int
    settings: dict[str, object]
    inputs: dict[str, str]
    absolute_paths: dict[str, list[str]]  # of the inputs, for later commands that run in another folder
    versions: dict[str, str]
    epoch_losses: list[dict[str, float]]
    findings: dict[str, object]


@dataclass(frozen=True)
class Summary:
    """The part that later commands read. Releases before 0.2.0 wrote no absolute paths."""

    command: str
    verdict: Verdict
    inputs: dict[str, Any]
    absolute_paths: dict[str, list[str]] = field(default_factory=dict)


def read_summary(run: Path) -> Summary:
    return read_json(run / RECORD_FILE, Summary, "a run's record")


def versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("edge-sfda", "torch", "torchvision")}
    return {"python": platform.python_version(), **packages}

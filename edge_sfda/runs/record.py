"""The content of `run.json`."""

import platform
from dataclasses import dataclass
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
    versions: dict[str, str]
    epoch_losses: list[dict[str, float]]
    findings: dict[str, object]


@dataclass(frozen=True)
class Summary:
    """The part that later commands read, and that every release has written."""

    command: str
    verdict: Verdict
    inputs: dict[str, Any]


def read_summary(run: Path) -> Summary:
    return read_json(run / RECORD_FILE, Summary, "a run's record")


def versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("edge-sfda", "torch", "torchvision")}
    return {"python": platform.python_version(), **packages}

"""The content of `run.json`."""

import platform
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Literal

FORMAT_VERSION = 1

Verdict = Literal["adapted", "kept-source", "ungated"]


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    format_version: int = FORMAT_VERSION
    command: str
    verdict: Verdict
    reasons: list[str]
    frames: int
    images_trained: int
    resumed_from_step: int
    skipped_files: dict[str, str]  # name -> cause
    seconds: float
    peak_memory_bytes: int
    peak_cuda_bytes: int
    memory_plan: dict[str, Any] | None
    bytes_written: int
    settings: dict[str, object]
    inputs: dict[str, str]
    versions: dict[str, str]
    epoch_losses: list[dict[str, float]]
    findings: dict[str, object]


def versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("edge-sfda", "torch", "torchvision")}
    return {"python": platform.python_version(), **packages}

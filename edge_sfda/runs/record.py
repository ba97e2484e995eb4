"""The content of `run.json`."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from edge_sfda.files import read_json
from edge_sfda.runs.workspace import RECORD_FILE

FORMAT_VERSION = 1

Verdict = Literal["adapted", "kept-source", "ungated"]
GatingKey = Literal["teacher_norm_depths", "pull_back", "rehearsal", "anchoring"]
ConditionVerdict = Literal["better", "no-worse", "worse", "not-judged"]


class ScheduleRecord(BaseModel):
    epochs: int
    batch_size: int
    optimizer: str
    rate: float
    relative: bool
    weight_decay: float
    warm_up: float
    cool_down: float
    clip: float


class LabellingRecord(BaseModel):
    threshold: float
    unsure_above: float
    regions: int | None
    nodes: int
    views: tuple[dict[Literal["zoom", "mirrored"], bool | float], ...]
    first_views: int
    votes: int


class Settings(BaseModel):
    """docs/files.md lists these keys. A field that a recipe gains reaches the file only when it is added here."""

    device: str
    seed: int
    schedule: ScheduleRecord
    frozen: tuple[str, ...]
    sampling: dict[Literal["regions", "candidates"], int | None]
    mosaic: dict[Literal["zoom", "around_objects"], float | tuple[float, float]] | None
    # Of `adapt`:
    recipe: str | None = None
    labelling: LabellingRecord | None = None
    averaging: dict[Literal["per_epoch", "per_run"], float] | None = None
    disturbance: str | None = None
    graph: dict[Literal["distillation", "contrast", "narrowing"], int | float] | None = None
    gating: dict[GatingKey, float | tuple[int | None, ...]] | None = None
    batches_ahead: int | None = None
    most_frames: int | None = None
    full_rate_weights: int | None = None
    # Of `train`:
    method: str | None = None
    live_norms: bool | None = None
    sigma: dict[str, str | float] | None = None  # the public SigmaSettings
    images_together: int | None = None


class LayoutRecord(BaseModel):
    pixels_per_pass: int
    recompute: bool
    release: Literal["none", "large", "all"]
    park_teacher: bool


class PlanRecord(BaseModel):
    budget_bytes: int
    expected_bytes: int
    layout: LayoutRecord
    compromises: tuple[str, ...]


class ConditionRecord(BaseModel):
    name: str
    frames: int
    remembered: bool
    verdict: ConditionVerdict
    boxes_per_frame: dict[str, dict[Literal["before", "after"], float]]  # by class


def as_stored(schema: type[BaseModel], fields: Mapping[str, Any]) -> dict[str, Any]:
    return schema.model_validate(fields).model_dump(exclude_unset=True)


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
    memory_plan: dict[str, Any] | None  # a PlanRecord
    bytes_written: int
    settings: dict[str, object]  # a Settings
    inputs: dict[str, str]
    absolute_paths: dict[str, list[str]]  # of the inputs, for later commands that run in another folder
    versions: dict[str, str]
    epoch_losses: list[dict[str, float]]
    findings: dict[str, object]
    conditions: list[dict[str, Any]] = field(default_factory=list)  # each a ConditionRecord


@dataclass(frozen=True)
class Summary:
    """The part that later commands read. Releases before 0.2.0 wrote no absolute paths, and no conditions."""

    command: str
    verdict: Verdict
    inputs: dict[str, Any]
    absolute_paths: dict[str, list[str]] = field(default_factory=dict)
    conditions: list[object] | None = None


def read_summary(run: Path) -> Summary:
    return read_json(run / RECORD_FILE, Summary, "a run's record")


def versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("edge-sfda", "torch", "torchvision")}
    return {"python": platform.python_version(), **packages}

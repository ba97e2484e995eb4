"""What `adapt` and `train` share: a locked run folder, measurements, and the files that a run leaves."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from edge_sfda.adaptation.loop import History
from edge_sfda.data.frames import FrameFolder
from edge_sfda.detectors.model import PUBLISHED_PREFIX, Model
from edge_sfda.device.memory import PeakMemory
from edge_sfda.errors import InputError, MemoryFellError, OverBudgetError
from edge_sfda.files import sha256, write_json
from edge_sfda.runs.checkpoint import Checkpoint
from edge_sfda.runs.record import FORMAT_VERSION, RunRecord, Verdict, versions
from edge_sfda.runs.sample import keep_sample
from edge_sfda.runs.workspace import MODEL_FILE, RECORD_FILE, SAMPLE_FOLDER, Workspace
from edge_sfda.structures import State

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    model: Model
    verdict: Verdict
    reasons: list[str]
    history: History
    findings: dict[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Run:
    folder: Path
    record: RunRecord

    @property
    def model(self) -> Path:
        return self.folder / MODEL_FILE


class Job:
    def __init__(
        self,
        command: str,
        settings: State,
        frames: FrameFolder,
        inputs: dict[str, str],
        folder: Path,
        device: torch.device,
        peak: PeakMemory,
    ) -> None:
        self.command, self.settings, self.frames, self.inputs = command, settings, frames, inputs
        self.folder, self.device, self.peak = folder, device, peak
        self.started = time.perf_counter()
        self.checkpoint = Checkpoint(folder)
        self.earlier = self.checkpoint.read("job") or {}  # from before the run was stopped
        self.memory_plan: State | None = self.earlier.get("memory_plan")
        self.bytes_replaced: int = self.earlier.get("bytes_replaced", 0)
        self.resumed_from_step = self._steps_saved()
        self.facts: State = {}
        # A file is known by its hash, so it may move.
        self.require_same(settings | {key: value for key, value in inputs.items() if f"{key}_sha256" not in inputs})
        if self.earlier:
            frames.paths = [frames.folder / name for name in self.earlier["frames"]]
            frames.skipped = self.earlier["skipped_files"]
        inputs["frame_names_sha256"] = frames.listing_hash()

    def require_same(self, facts: Mapping[str, object]) -> None:
        """Note what defines the work. A resumed run is refused if it began with anything else."""
        self.facts |= facts
        if self.earlier and (changed := [key for key in facts if self.earlier["facts"].get(key) != facts[key]]):
            raise InputError(
                f"Cannot resume {self.folder}: these differ from when it began: {', '.join(changed)}. "
                "Give what it had then, or run without --resume to start again."
            )

    def begin(self) -> None:
        """Call once the job is known to fit."""
        if not self.earlier:
            keep_sample(self.frames, self.folder / SAMPLE_FOLDER)
        torch.manual_seed(self.settings["seed"])

    def count_written(self, size: int) -> None:
        self.bytes_replaced += size

    def suspend(self) -> None:
        header = {
            "format_version": FORMAT_VERSION,
            "facts": self.facts,
            "frames": [self.frames.name(path) for path in self.frames.paths],
            "skipped_files": self.frames.skipped,
            "memory_plan": self.memory_plan,
            "seconds": self._seconds(),
            "bytes_replaced": self.bytes_replaced + self.checkpoint.size(),
        }
        self.checkpoint.track("job", lambda: header)
        self.checkpoint.write()

    def finish(self, outcome: Outcome) -> Run:
        outcome.model.save(self.folder / MODEL_FILE)
        on_disk = sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())
        record = RunRecord(
            command=self.command,
            verdict=outcome.verdict,
            reasons=outcome.reasons,
            frames=len(self.frames.paths) - len(self.frames.skipped),
            images_trained=outcome.history.images_trained,
            resumed_from_step=self.resumed_from_step,
            skipped_files=self.frames.skipped,
            seconds=self._seconds(),
            peak_memory_bytes=self.peak.bytes,
            peak_cuda_bytes=torch.cuda.max_memory_reserved() if self.device.type == "cuda" else 0,
            memory_plan=self.memory_plan,
            bytes_written=on_disk + self.bytes_replaced,
            settings=self.settings,
            inputs=self.inputs,
            versions=versions(),
            epoch_losses=outcome.history.epoch_losses,
            findings=outcome.findings,
        )
        write_json(self.folder / RECORD_FILE, asdict(record))  # last: it marks the run as finished
        return Run(self.folder, record)

    def _seconds(self) -> float:
        return self.earlier.get("seconds", 0.0) + time.perf_counter() - self.started

    def _steps_saved(self) -> int:
        history = self.checkpoint.read("history") or (self.checkpoint.read("loop") or {}).get("history")
        return history["steps"] if history else 0


@contextmanager
def open_job(
    command: str,
    settings: Mapping[str, object],
    frames: FrameFolder,
    files: dict[str, str | Path | None],
    runs: Path,
    device: torch.device,
    seed: int,
    resume: bool = False,
) -> Iterator[Job]:
    """`files` are the other inputs by name, to be hashed."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with Workspace(runs).new_run(lambda run: resume and _frames_remain(run)) as folder, PeakMemory() as peak:
        inputs = {"images": str(frames.folder)}
        for name, file in files.items():
            if file is not None:
                inputs[name] = str(file)
                if not str(file).startswith(PUBLISHED_PREFIX) and Path(file).is_file():
                    inputs[f"{name}_sha256"] = sha256(Path(file))
        job = Job(command, {**settings, "device": device.type, "seed": seed}, frames, inputs, folder, device, peak)
        try:
            yield job
        except (MemoryFellError, OverBudgetError):
            job.suspend()
            raise


def _frames_remain(run: Path) -> bool:
    """A run whose frames are gone can never finish, and must not block a timer that always passes --resume."""
    earlier = Checkpoint(run).read("job") or {}
    names, folder = earlier["frames"], Path(earlier["facts"]["images"])
    remain = 2 * sum((folder / name).exists() for name in names) >= len(names)
    if not remain:
        log.warning("Most of the frames of the stopped run %s are gone, so a new run starts.", run)
    return remain

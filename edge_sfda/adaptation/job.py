"""What `adapt` and `train` share: a locked run folder, measurements, and the files that a run leaves."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from edge_sfda.adaptation.outcome import Outcome
from edge_sfda.data.frames import Frames, file_of
from edge_sfda.detectors.model import PUBLISHED_PREFIX
from edge_sfda.device.crew import ALONE, Crew
from edge_sfda.device.memory import PeakMemory
from edge_sfda.errors import CannotResumeError, InputError
from edge_sfda.files import sha256, write_json
from edge_sfda.runs.checkpoint import Checkpoint
from edge_sfda.runs.comparison import describe
from edge_sfda.runs.record import RunRecord, versions
from edge_sfda.runs.report import write_report
from edge_sfda.runs.sample import keep_sample
from edge_sfda.runs.workspace import MODEL_FILE, RECORD_FILE, REPORT_FILE, SAMPLE_FOLDER, Workspace
from edge_sfda.structures import State

log = logging.getLogger(__name__)

FACT_NAMES = {
    "model_sha256": "the model file",
    "labels_sha256": "the label file",
    "backbone_sha256": "the backbone file",
    "gating": "the recipe's gating",
    "schedule": "the recipe's schedule",
}


@dataclass(frozen=True)
class Run:
    folder: Path
    record: RunRecord

    @property
    def model(self) -> Path:
        return self.folder / MODEL_FILE

    @property
    def report(self) -> Path:
        return self.folder / REPORT_FILE


class Job:
    """Each process of a crew has one, and only the leader's writes."""

    def __init__(
        self,
        command: str,
        settings: State,
        frames: Frames,
        inputs: dict[str, str],
        folder: Path,
        device: torch.device,
        peak: PeakMemory,
        crew: Crew,
    ) -> None:
        self.command, self.settings, self.frames, self.inputs = command, settings, frames, inputs
        self.folder, self.device, self.peak, self.crew = folder, device, peak, crew
        self.started, self.begun = time.perf_counter(), False
        self.checkpoint = Checkpoint(folder, crew)
        self.earlier = self.checkpoint.read("job") or {}  # from before the run was stopped
        self.memory_plan: State | None = self.earlier.get("memory_plan")
        self.bytes_replaced: int = self.earlier.get("bytes_replaced", 0)
        self.frames_found: int = self.earlier.get("frames_found", len(frames.paths))
        self.resumed_from_step = self._steps_saved()
        self.facts: State = {}
        self.resized_frames: list[Path] = []  # since the camera's resolution changed; the sample shows only these
        self.absolute_paths = {"camera": [str(source.absolute()) for source in frames.sources]}
        self.dead_end = InputError  # a failure that resuming would only meet again
        # A file is known by its hash, so it may move.
        self.require_same(settings | {key: value for key, value in inputs.items() if f"{key}_sha256" not in inputs})
        if self.earlier:
            frames.use([frames.folder / name for name in self.earlier["frames"]])
            frames.skipped, frames.pixel_range = self.earlier["skipped_files"], self.earlier["pixel_range"]

    def require_same(self, facts: Mapping[str, object]) -> None:
        """Note what defines the work. A resumed run is refused if it began with anything else."""
        self.facts |= facts
        if self.earlier and (changed := [key for key in facts if self.earlier["facts"].get(key) != facts[key]]):
            named = (FACT_NAMES.get(key, key) for key in changed)
            raise CannotResumeError(self.folder, f"these differ from when it began: {', '.join(named)}")

    def begin(self) -> None:
        """Call once the job is known to fit and its frames are chosen."""
        if not (self.earlier or self.begun):
            paths = self.resized_frames or self.frames.paths
            self.crew.by_leader(lambda: keep_sample(self.frames, paths, self.folder / SAMPLE_FOLDER))
        self.begun = self.crew.leads

    def count_written(self, size: int) -> None:
        self.bytes_replaced += size

    def save(self) -> None:
        if not self.begun or (self.earlier and not self.checkpoint.tracks_anything):  # there is nothing new to keep
            return
        replaced = self.bytes_replaced + self.checkpoint.size()
        header = {
            "facts": self.facts,
            "folder": str(self.frames.folder),
            "frames": [self.frames.name(path) for path in self.frames.paths],
            "frames_found": self.frames_found,
            "skipped_files": self.frames.skipped,
            "pixel_range": self.frames.pixel_range,
            "memory_plan": self.memory_plan,
            "seconds": self._seconds(),
            "bytes_replaced": replaced,
        }
        self.checkpoint.write({"job": header})
        self.bytes_replaced = replaced

    def finish(self, outcome: Outcome, paused_seconds: float = 0.0) -> Run:
        return self.crew.by_leader(lambda: self._write(outcome, paused_seconds))

    def _write(self, outcome: Outcome, paused_seconds: float) -> Run:
        frames = self.frames
        outcome.model.save(self.folder / MODEL_FILE)
        seen = describe(outcome.comparison, frames, outcome.model.spec.classes)
        on_disk = sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())
        record = RunRecord(
            command=self.command,
            verdict=outcome.verdict,
            reasons=outcome.reasons,
            frames=max(0, self.frames_found - len(frames.skipped)),
            frames_used=sum(frames.name(path) not in frames.skipped for path in frames.paths),
            images_trained=outcome.history.images_trained,
            resumed_from_step=self.resumed_from_step,
            skipped_files=frames.skipped_files,
            seconds=self._seconds(),
            paused_seconds=paused_seconds,
            peak_memory_bytes=self.peak.bytes,
            peak_cuda_bytes=torch.cuda.max_memory_reserved() if self.device.type == "cuda" else 0,
            memory_plan=self.memory_plan,
            bytes_written=on_disk + self.bytes_replaced,
            settings=self.settings,
            inputs=self.inputs | {"frame_names_sha256": frames.listing_hash()},
            absolute_paths=self.absolute_paths,
            versions=versions(),
            epoch_losses=outcome.history.epoch_losses,
            findings=outcome.findings,
        )
        write_report(self.folder, {"record": asdict(record), "seen": seen, "relations": outcome.history.relations})
        write_json(self.folder / RECORD_FILE, asdict(record))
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
    frames: Frames,
    files: Mapping[str, str | Path | None],
    runs: Path,
    device: torch.device,
    seed: int,
    resume: bool = False,
    crew: Crew = ALONE,
    frames_name: str = "images",
) -> Iterator[Job]:
    """`files` are the other inputs by name, to be hashed."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with ExitStack() as stack:
        new_run = Workspace(runs).new_run(lambda run: resume and _can_go_on(run))
        folder, peak = crew.by_leader(lambda: stack.enter_context(new_run)), stack.enter_context(PeakMemory())
        inputs = {frames_name: str(frames)}
        for name, file in files.items():
            if file is not None:
                inputs[name] = str(file)
                if not str(file).startswith(PUBLISHED_PREFIX) and Path(file).is_file():
                    inputs[f"{name}_sha256"] = sha256(Path(file))
        job = Job(
            command, {**settings, "device": device.type, "seed": seed}, frames, inputs, folder, device, peak, crew
        )
        if "model_sha256" in inputs:
            job.absolute_paths["model"] = [str(Path(inputs["model"]).resolve())]
        torch.manual_seed(seed)
        try:
            yield job
        except job.dead_end:
            if job.begun:
                job.checkpoint.discard()
            raise


def _can_go_on(run: Path) -> bool:
    """A run that can never finish must not block a timer that always passes --resume."""
    try:
        earlier = Checkpoint(run).read("job") or {}
    except CannotResumeError:
        raise
    except InputError as error:
        log.warning("%s A new run starts.", error)
        return False
    names, folder = earlier["frames"], Path(earlier["folder"])
    remain = 2 * sum(file_of(folder / name).exists() for name in names) >= len(names)
    if not remain:
        log.warning("Most of the frames of the stopped run %s are gone, so a new run starts.", run)
    return remain

"""What `adapt` and `train` share: a locked run folder, measurements, and the files that a run leaves."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path

import torch

from edge_sfda.data.batching import MicroBatcher
from edge_sfda.data.frames.collection import Frames, file_of
from edge_sfda.device.distributed import SINGLE_PROCESS, DistributedContext
from edge_sfda.device.memory import PeakMemory
from edge_sfda.device.pacing import Pacing
from edge_sfda.device.threads import sharing_cores
from edge_sfda.engine.checkpoint import Checkpoint
from edge_sfda.engine.context import RunContext
from edge_sfda.engine.deadline import Deadline
from edge_sfda.engine.results import Outcome, Run
from edge_sfda.engine.supervisor import Supervisor
from edge_sfda.errors import CannotResumeError, InputError
from edge_sfda.files import sha256, write_json
from edge_sfda.memory.allocator import cuda_cap, host_allocator
from edge_sfda.memory.budget import Budget, first_to_die
from edge_sfda.memory.plan import choose_plan
from edge_sfda.memory.workload import AnyRecipe, Workload
from edge_sfda.progress import Progress, silent
from edge_sfda.runs.comparison import describe
from edge_sfda.runs.record import PlanRecord, RunRecord, Settings, as_stored, versions
from edge_sfda.runs.report import write_report
from edge_sfda.runs.sample import keep_sample
from edge_sfda.runs.workspace import (
    MODEL_STEM,
    RECORD_FILE,
    SAMPLE_FOLDER,
    TEACHER_FILE,
    Workspace,
)
from edge_sfda.structures import State

log = logging.getLogger(__name__)

FACT_NAMES = {
    "model_sha256": "the model file",
    "labels_sha256": "the label file",
    "backbone_sha256": "the backbone file",
    "gating": "the recipe's gating",
    "schedule": "the recipe's schedule",
    "reference": "the remembered frames",
}


class Job:
    """Each process of a process group has one, and only the leader's writes."""

    def __init__(
        self,
        command: str,
        settings: State,
        frames: Frames,
        inputs: dict[str, str],
        folder: Path,
        device: torch.device,
        budget: Budget,
        world: DistributedContext,
    ) -> None:
        self.command, self.settings, self.frames, self.inputs = command, settings, frames, inputs
        self.folder, self.device, self.budget, self.world = folder, device, budget, world
        self.started, self.begun = time.perf_counter(), False
        self.checkpoint = Checkpoint(folder, world)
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

    @contextmanager
    def running(
        self,
        workload: Workload[AnyRecipe],
        deadline: Deadline,
        pacing: Pacing,
        save_every: float | None,
        progress: Progress,
    ) -> Iterator[tuple[AnyRecipe, RunContext]]:
        """Choose a memory plan and put it into effect. Yields the recipe, with any compromises."""
        with host_allocator(release="large"):
            plan = self.world.by_leader(lambda: choose_plan(workload, self.budget, self.memory_plan))
        log.info("%s", plan)
        self.memory_plan, layout = asdict(plan), plan.layout
        self.budget.hold_to(plan.expected_bytes)
        supervisor = Supervisor(self.budget, deadline, pacing, self.save, save_every, self.world)
        with (
            supervisor.saving_when_stopped(),
            host_allocator(layout.release),
            cuda_cap(self.device, self.budget.left() - workload.runtime_bytes - workload.decoding_bytes),
            sharing_cores() as follow_load,
        ):

            def between_passes() -> None:
                follow_load()
                supervisor.between_passes()

            context = RunContext(
                self.device,
                MicroBatcher(layout.pixels_per_pass * self.world.size, between_passes),
                layout.recompute,
                self.folder / TEACHER_FILE if layout.park_teacher else None,
                self.count_written,
                progress if self.world.leads else silent,
                self.checkpoint,
                deadline,
                self.world,
            )
            yield workload.variants[plan.compromises], context

    def begin(self) -> None:
        """Call once the job is known to fit and its frames are chosen."""
        if not (self.earlier or self.begun):
            paths = self.resized_frames or self.frames.paths
            self.world.by_leader(lambda: keep_sample(self.frames, paths, self.folder / SAMPLE_FOLDER))
        self.begun = self.world.leads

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
        with host_allocator(release="all"):
            return self.world.by_leader(lambda: self._write(outcome, paused_seconds))

    def _write(self, outcome: Outcome, paused_seconds: float) -> Run:
        frames = self.frames
        outcome.model.save(self.folder / f"{MODEL_STEM}{outcome.model.suffix}")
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
            peak_memory_bytes=self.budget.peak.bytes,
            peak_cuda_bytes=torch.cuda.max_memory_reserved() if self.device.type == "cuda" else 0,
            memory_plan=self.memory_plan and as_stored(PlanRecord, self.memory_plan),
            bytes_written=on_disk + self.bytes_replaced,
            settings=as_stored(Settings, self.settings),
            inputs=self.inputs | {"frame_names_sha256": frames.listing_hash()},
            absolute_paths=self.absolute_paths,
            versions=versions(),
            epoch_losses=outcome.history.epoch_losses,
            findings=outcome.findings,
            conditions=[each.model_dump() for each in outcome.conditions],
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
    memory_budget: int | None,
    resume: bool = False,
    world: DistributedContext = SINGLE_PROCESS,
    frames_name: str = "images",
) -> Iterator[Job]:
    """`files` are the other inputs by name, to be hashed."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with ExitStack() as stack:
        stack.enter_context(first_to_die())
        new_run = Workspace(runs).new_run(lambda run: resume and _can_go_on(run))
        folder, peak = world.by_leader(lambda: stack.enter_context(new_run)), stack.enter_context(PeakMemory())
        inputs = {frames_name: str(frames)}
        for name, file in files.items():
            if file is not None:
                inputs[name] = str(file)
                if Path(file).is_file() or (name == "model" and Path(file).is_dir()):
                    inputs[f"{name}_sha256"] = sha256(Path(file))
        budget = Budget(memory_budget, device, peak)
        job = Job(
            command, {**settings, "device": device.type, "seed": seed}, frames, inputs, folder, device, budget, world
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

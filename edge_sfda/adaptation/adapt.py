"""The main job: adapt a detector to unlabelled frames."""

import logging
import math
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from edge_sfda.adaptation.gated import adapt_gated
from edge_sfda.adaptation.recipes import Recipe, find_recipe
from edge_sfda.adaptation.replay import Replay, require_valid_days
from edge_sfda.adaptation.ungated import adapt_ungated
from edge_sfda.adaptation.workload import AdaptingWorkload
from edge_sfda.data.frames import selection
from edge_sfda.data.frames.collection import Frames, Sources
from edge_sfda.data.frames.ordering import in_natural_order
from edge_sfda.data.frames.size_change import since_size_change
from edge_sfda.device.pacing import Pacing
from edge_sfda.device.select import select_device
from edge_sfda.device.sensors import HOTTEST
from edge_sfda.durations import parse_duration
from edge_sfda.engine.context import RunContext
from edge_sfda.engine.deadline import Deadline, OutOfTimeError
from edge_sfda.engine.job import Job, open_job
from edge_sfda.engine.results import NO_TIME, Outcome, Run
from edge_sfda.engine.supervisor import parse_interval
from edge_sfda.errors import CannotResumeError
from edge_sfda.gate.conditions import Condition, find_conditions
from edge_sfda.gate.holdout import FEWEST_HELD_OUT
from edge_sfda.memory.allocator import host_allocator, release_unused
from edge_sfda.memory.budget import parse_budget
from edge_sfda.memory.probe import META
from edge_sfda.models.model import Model
from edge_sfda.models.registry import load_model
from edge_sfda.models.spec import NO_OPTIONS, ModelOptions, read_common_description
from edge_sfda.progress import Progress, silent
from edge_sfda.runs import REFERENCE_DAYS
from edge_sfda.runs.sample import keep_held_out
from edge_sfda.runs.workspace import HELD_OUT_FOLDER, Workspace, model_of

log = logging.getLogger(__name__)

SECONDS_PER_CANDIDATE, FEWEST_CANDIDATES = 0.2, 300  # of a time budget; decoding one takes about a tenth of that
FRAMES_PER_CHECK = 16


def adapt(
    model: str | Path,
    images: Sources,
    *,
    runs: str | Path = "runs",
    recipe: str | Recipe = "default",
    epochs: int | None = None,
    memory_budget: str | int | None = None,
    time_budget: str | float | None = None,
    duty_cycle: float = 1.0,
    max_temperature: float = HOTTEST,
    resume: bool = False,
    checkpoint_every: str | float | None = None,
    reference_days: float = REFERENCE_DAYS,
    options: ModelOptions = NO_OPTIONS,
    device: str = "auto",
    seed: int = 0,
    progress: Progress = silent,
) -> Run:
    """Adapt `model` to the frames in `images`, in a new run folder of the workspace `runs`.

    `memory_budget` is a number of bytes or a size such as "1.5GB". It covers the whole process.
    `time_budget` and `checkpoint_every` are seconds, or text such as "10m".
    The workspace remembers frames of each condition for `reference_days`. Zero deletes them, and keeps no more.
    """
    deadline = Deadline(math.inf if time_budget is None else parse_duration(time_budget, "--time-budget"))
    chosen, pacing = find_recipe(recipe, epochs), Pacing(duty_cycle, max_temperature)
    asked, save_every = parse_budget(memory_budget), parse_interval(checkpoint_every)
    require_valid_days(reference_days)
    hardware = select_device(device)
    settings = {"recipe": recipe if isinstance(recipe, str) else "custom", **asdict(chosen)}

    def attempt(resume: bool, remarks: list[str]) -> Run:
        frames = Frames(images)
        with open_job("adapt", settings, frames, {"model": model}, Path(runs), hardware, seed, asked, resume) as job:
            with host_allocator(release="all"):
                source = load_model(model, options)
                job.budget.count_libraries(source.nbytes)
                source = _for_this_camera(source, job)
                if not job.earlier:
                    job.resized_frames = since_size_change(frames.paths)
                    affordable = deadline.affords(SECONDS_PER_CANDIDATE, selection.CANDIDATES)
                    frames.use(selection.candidates(frames.paths, max(FEWEST_CANDIDATES, affordable)))
                replay = Replay(job.folder, source, job.inputs.get("model_sha256", str(model)), reference_days)
                remembered = replay.paths if chosen.gating else []
                job.require_same({"reference": [path.parts[-2:] for path in remembered] or None})
                workload = AdaptingWorkload(source, frames.paths + remembered, chosen, hardware)
            with job.running(workload, deadline, pacing, save_every, progress) as (fitting, context):
                source = source.arranged(hardware, fitting.compact)
                release_unused()
                outcome = _run(source, fitting, job, replay, context)
            run = job.finish(replace(outcome, reasons=outcome.reasons + remarks), pacing.paused_seconds)
            replay.commit()
            return run

    try:
        return attempt(resume, [])
    except CannotResumeError as error:  # a timer always passes --resume, and must never be stuck on it
        remark = f"Started afresh, because the stopped run {error.run} cannot be resumed: {error.cause}."
    log.warning("%s", remark)
    return attempt(False, [remark])


def _for_this_camera(source: Model, job: Job) -> Model:
    """Deep frames keep the range of the workspace's earlier runs, which the camera pipeline is set up for."""
    job.require_same({"model_description": source.spec.described()})
    if job.earlier:
        return source.with_spec(pixel_range=job.frames.pixel_range)
    earlier = (read_common_description(model_of(run)).pixel_range for run in Workspace(job.folder.parent).by_standing())
    return source.with_spec(pixel_range=job.frames.fix_range(source.spec.pixel_range, filter(None, earlier)))


def _run(source: Model, recipe: Recipe, job: Job, replay: Replay, context: RunContext) -> Outcome:
    frames = job.frames

    def examined(done: int) -> None:
        context.progress("Choosing frames", done, len(frames.paths))
        if done % FRAMES_PER_CHECK == 0:
            context.micro_batches.before_each()

    try:
        if recipe.gating:
            conditions = _begin_with_conditions(source, recipe, job, examined)
            return adapt_gated(source, conditions, replay, recipe, recipe.gating, context)
        if not job.earlier and len(frames.paths) > recipe.most_frames:
            frames.use(selection.varied_frames(frames, recipe.most_frames, examined))
        job.begin()
        job.save()
        return adapt_ungated(source, frames, recipe, context)
    except OutOfTimeError:
        job.begin()
        return Outcome(source, "kept-source", [NO_TIME])


def _begin_with_conditions(source: Model, recipe: Recipe, job: Job, examined: Callable[[int], None]) -> list[Condition]:
    frames = job.frames
    if stored := job.checkpoint.read("conditions"):
        job.begin()
        return [Condition.restored(frames, state) for state in stored["all"]]
    conditions = find_conditions(frames, recipe.most_frames, examined)
    frames.use(in_natural_order([path for each in conditions for path in each.paths]))
    job.checkpoint.track("conditions", lambda: {"all": [each.state() for each in conditions]})
    job.begin()
    held_out = [path for each in conditions for path in each.held_out]
    if not job.earlier and len(held_out) >= FEWEST_HELD_OUT:
        keep_held_out(frames, held_out, source.detector(META).input_size, job.folder / HELD_OUT_FOLDER)
    job.save()
    return conditions

"""The main job: adapt a detector to unlabelled frames."""

import logging
from dataclasses import asdict
from pathlib import Path

from edge_sfda.adaptation.gated import adapt_gated
from edge_sfda.adaptation.job import Run, open_job
from edge_sfda.adaptation.memory_need import Workload
from edge_sfda.adaptation.memory_plan import choose_plan
from edge_sfda.adaptation.recipes import Recipe, find_recipe
from edge_sfda.adaptation.ungated import adapt_ungated
from edge_sfda.adaptation.workbench import Workbench
from edge_sfda.data.batching import Passes
from edge_sfda.data.frames import FrameFolder
from edge_sfda.detectors.model import load_model
from edge_sfda.detectors.spec import NO_OPTIONS, ModelOptions
from edge_sfda.device.allocator import cuda_cap, host_allocator
from edge_sfda.device.budget import Budget, first_to_die, parse_budget
from edge_sfda.device.select import select_device
from edge_sfda.progress import Progress, silent
from edge_sfda.runs.workspace import TEACHER_FILE

log = logging.getLogger(__name__)


def adapt(
    model: str | Path,
    images: str | Path,
    *,
    runs: str | Path = "runs",
    recipe: str | Recipe = "default",
    epochs: int | None = None,
    memory_budget: str | int | None = None,
    resume: bool = False,
    options: ModelOptions = NO_OPTIONS,
    device: str = "auto",
    seed: int = 0,
    progress: Progress = silent,
) -> Run:
    """Adapt `model` to the frames under `images`, in a new run folder of the workspace `runs`.

    `memory_budget` is a number of bytes or a size such as "1.5GB". It covers the whole process.
    """
    chosen = find_recipe(recipe, epochs)
    asked = None if memory_budget is None else parse_budget(memory_budget)
    frames = FrameFolder(Path(images))
    hardware = select_device(device)
    settings = {"recipe": recipe if isinstance(recipe, str) else "custom", **asdict(chosen)}

    with (
        first_to_die(),
        open_job("adapt", settings, frames, {"model": model}, Path(runs), hardware, seed, resume) as job,
    ):
        budget = Budget(asked, hardware, job.peak)
        with host_allocator(release="all"):
            source = load_model(model, options)
            job.require_same({"model_description": asdict(source.spec)})
            workload = Workload(source, frames.paths, chosen, hardware)
            plan = choose_plan(workload, chosen, budget, job.memory_plan)
            job.memory_plan, chosen = asdict(plan), plan.applied_to(chosen)
            log.info("%s", plan)
            job.begin()
            source = source.arranged(hardware, chosen.compact)

        passes = Passes(plan.layout.pixels_per_pass, budget.check)
        teacher_file = job.folder / TEACHER_FILE if plan.layout.park_teacher else None
        bench = Workbench(
            hardware, passes, plan.layout.recompute, teacher_file, job.count_written, progress, job.checkpoint
        )
        for_gpu = budget.left() - workload.runtime_bytes - workload.decoding_bytes
        with host_allocator(plan.layout.release), cuda_cap(hardware, for_gpu):
            if chosen.gating:
                outcome = adapt_gated(source, frames, chosen, chosen.gating, bench)
            else:
                outcome = adapt_ungated(source, frames, chosen, bench)
        with host_allocator(release="all"):
            return job.finish(outcome)

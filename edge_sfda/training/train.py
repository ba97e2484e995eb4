"""The `train` job: fit a model to labelled frames, alone or aligned with unlabelled ones."""

import math
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

from edge_sfda.data.batching import MicroBatcher
from edge_sfda.data.frames.collection import Frames, Sources, spread
from edge_sfda.data.frames.pixel_range import PixelRange
from edge_sfda.data.labels.annotations import Labels
from edge_sfda.data.labels.formats import read_labels
from edge_sfda.device.distributed import joined_world
from edge_sfda.device.pacing import Pacing
from edge_sfda.device.select import select_device
from edge_sfda.engine.context import RunContext
from edge_sfda.engine.deadline import Deadline
from edge_sfda.engine.job import Job, open_job
from edge_sfda.engine.results import COUNTED_FRAMES, Outcome, Run, predictions, with_after
from edge_sfda.engine.supervisor import parse_interval
from edge_sfda.errors import DivergedError, InputError
from edge_sfda.memory.allocator import host_allocator, release_unused
from edge_sfda.memory.budget import parse_budget
from edge_sfda.methods.sigma.settings import SigmaSettings
from edge_sfda.models.interface import SiteDetector
from edge_sfda.models.model import Model
from edge_sfda.models.spec import NO_OPTIONS, ModelOptions
from edge_sfda.progress import Progress, silent
from edge_sfda.training.fit_check import check_fit
from edge_sfda.training.graph_matching import GraphMatching
from edge_sfda.training.recipes import ALIGNING, FINE_TUNING, FROM_BACKBONE, FROM_SCRATCH, Training
from edge_sfda.training.starting_model import starting_model
from edge_sfda.training.supervised import Supervised
from edge_sfda.training.workload import TrainingWorkload

METHODS = ("supervised", "sigma")


def train(
    images: str | Path,
    labels: str | Path,
    *,
    model: str | Path | None = None,
    backbone: str | Path | None = None,
    method: str = "supervised",
    target_images: Sources | None = None,
    sigma: SigmaSettings | None = None,
    runs: str | Path = "runs",
    recipe: Training | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    memory_budget: str | int | None = None,
    resume: bool = False,
    checkpoint_every: str | float | None = None,
    options: ModelOptions = NO_OPTIONS,
    device: str = "auto",
    seed: int = 0,
    progress: Progress = silent,
) -> Run:
    """Train on frames with COCO, Pascal VOC or YOLO labels, from `model`, from `backbone` or from random weights.

    `backbone` is "imagenet" or a checkpoint file. The method "sigma" also reads the unlabelled `target_images`.
    Under torchrun every process calls this, and all get the same run.
    """
    if model and backbone:
        raise InputError("Give either --model or --backbone: a model has its own backbone.")
    from_model = ALIGNING if target_images else FINE_TUNING
    recipe = recipe or (from_model if model else FROM_BACKBONE if backbone else FROM_SCRATCH)
    recipe = _adjusted(recipe, _alignment(method, target_images, sigma), epochs, batch_size)
    asked, save_every = parse_budget(memory_budget), parse_interval(checkpoint_every)
    truth = read_labels(Path(labels), Path(images))
    labelled = Frames(Path(images), [frame.path for frame in truth.frames])
    # The run's sample and report show the frames that the model is meant for.
    frames = Frames(target_images) if target_images else labelled
    hardware = select_device(device)
    files = {"images": images, "model": model, "backbone": backbone, "labels": labels}

    with ExitStack() as stack:
        world = stack.enter_context(joined_world(hardware))
        if world.size > recipe.schedule.batch_size:
            raise InputError(
                f"{world.size} processes cannot share a batch of {recipe.schedule.batch_size}. Raise --batch-size."
            )
        settings, name = {"method": method, **asdict(recipe)}, "target_images" if target_images else "images"
        job = stack.enter_context(
            open_job("train", settings, frames, files, Path(runs), hardware, seed, asked, resume, world, name)
        )
        job.dead_end = DivergedError  # a bad frame can be mended, and must not cost days of training
        with host_allocator(release="all"):
            start = starting_model(truth, model, backbone, options)
            job.budget.count_libraries(start.nbytes)
            job.require_same({"model_description": start.spec.described(), "labelled_frames": truth.content_hash()})
            source_range = _fix_ranges(labelled, job, start.spec.pixel_range)
            start = start.with_spec(pixel_range=frames.pixel_range or source_range).arranged(hardware)
            workload = TrainingWorkload(
                start, truth, frames.paths if target_images else [], recipe, hardware, world.size
            )

        # A factory machine may run hot for days, and no camera waits for its turn.
        pacing = Pacing(max_temperature=math.inf)
        with job.running(workload, Deadline(), pacing, save_every, progress) as (recipe, context):
            context = replace(context, micro_batches=replace(context.micro_batches, images=recipe.fixed_pass))
            job.begin()
            outcome = _run(start, truth, source_range, frames, recipe, context, compared=bool(model and target_images))
        return job.finish(outcome)


def _alignment(method: str, target_images: Sources | None, settings: SigmaSettings | None) -> SigmaSettings | None:
    if method not in METHODS:
        raise InputError(f"Unknown method {method!r}. Choose from {', '.join(METHODS)}.")
    if method == "sigma" and not target_images:
        raise InputError("--method sigma needs --target-images: unlabelled frames from the new camera.")
    if method != "sigma" and (target_images or settings):
        raise InputError("--target-images and SIGMA's settings need --method sigma.")
    return (settings or SigmaSettings()) if method == "sigma" else None


def _adjusted(recipe: Training, sigma: SigmaSettings | None, epochs: int | None, batch_size: int | None) -> Training:
    given = {"epochs": epochs, "batch_size": batch_size}
    changes: dict = {name: value for name, value in given.items() if value is not None}
    return replace(recipe, schedule=replace(recipe.schedule, **changes), sigma=sigma)


def _fix_ranges(labelled: Frames, job: Job, given: PixelRange | None) -> PixelRange | None:
    """The labelled frames' range. Deep target frames share it if it suits them."""
    if not (job.earlier and labelled is job.frames):
        labelled.fix_range(given)
    if not (job.earlier or labelled is job.frames):
        job.frames.fix_range(given, filter(None, [labelled.pixel_range]))
    return labelled.pixel_range


def _run(
    start: Model,
    labels: Labels,
    pixel_range: PixelRange | None,
    frames: Frames,
    recipe: Training,
    context: RunContext,
    compared: bool,
) -> Outcome:
    detector = start.detector(context.device, recipe.live_norms).trainable_copy(recipe.frozen, context.recompute)
    if recipe.sigma:
        assert isinstance(detector, SiteDetector)
        objective: Supervised = GraphMatching(detector, labels, pixel_range, frames, recipe, context)
        reason = f"Trained from labels, and aligned by SIGMA with the unlabelled frames in {frames}."
    else:
        objective, reason = Supervised(detector, labels, pixel_range, recipe, context), "Trained from labels."
    history, class_of = objective.train(), objective.class_of
    del objective
    release_unused()
    trained, comparison, alone = start.changed(detector.weights()), [], RunContext(context.device, MicroBatcher(1))
    remarks = context.world.by_leader(lambda: check_fit(start, trained, labels, class_of, pixel_range, alone))
    if compared and context.world.leads:
        before = list(predictions(start, frames, spread(frames.paths, COUNTED_FRAMES), alone))
        comparison = list(with_after(before, trained, frames, alone))
    reasons = [f"{reason} Score it on other frames with `edge-sfda eval`.", *remarks]
    return Outcome(trained, "ungated", reasons, history, comparison=comparison)

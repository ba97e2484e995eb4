"""The `train` job: fit a source model to labelled frames."""

import logging
from dataclasses import asdict, replace
from pathlib import Path

from edge_sfda.adaptation.job import Run, open_job
from edge_sfda.adaptation.loop import Schedule, fit
from edge_sfda.adaptation.outcome import Outcome
from edge_sfda.adaptation.supervised import Supervised
from edge_sfda.adaptation.workbench import Workbench
from edge_sfda.data.batching import PIXELS_PER_PASS, Passes
from edge_sfda.data.frames import Frames
from edge_sfda.data.label_formats import read_labels
from edge_sfda.data.labels import Labels
from edge_sfda.detectors.model import Model, load_model, untrained_model
from edge_sfda.detectors.spec import BACKGROUND, NO_OPTIONS, ModelOptions, is_background
from edge_sfda.device.select import select_device
from edge_sfda.errors import InputError
from edge_sfda.progress import Progress, silent

log = logging.getLogger(__name__)

SMALLEST_ARCH = "fasterrcnn_mobilenet_v3_large_320_fpn"
FINE_TUNING = Schedule(epochs=10, batch_size=4, optimizer="adamw", rate=1e-4, warm_up=0.1, cool_down=0.6)
FROM_SCRATCH = replace(FINE_TUNING, epochs=30, batch_size=8, rate=0.045, relative=True)
LIVE_NORM_ROOM = 4  # times the usual pixels in one pass, because live norms need several images at once


def train(
    images: str | Path,
    labels: str | Path,
    *,
    model: str | Path | None = None,
    runs: str | Path = "runs",
    epochs: int | None = None,
    options: ModelOptions = NO_OPTIONS,
    device: str = "auto",
    seed: int = 0,
    progress: Progress = silent,
) -> Run:
    """Fine-tune `model`, or train from random weights, on frames with COCO, Pascal VOC or YOLO labels."""
    schedule = FINE_TUNING if model else FROM_SCRATCH
    schedule = schedule if epochs is None else replace(schedule, epochs=epochs)
    truth = read_labels(Path(labels), Path(images))
    frames = Frames(Path(images), [frame.path for frame in truth.frames])
    hardware = select_device(device)
    settings = {"schedule": asdict(schedule)}

    with open_job("train", settings, frames, {"model": model, "labels": labels}, Path(runs), hardware, seed) as job:
        start = _fitted_to(truth, load_model(model, options)) if model else _untrained(truth, options)
        start = start.for_range(frames.fix_range(start.spec.pixel_range))
        job.begin()
        # A trained model keeps its norms and stem: a few small batches would only disturb them.
        detector = start.detector(hardware, live_norms=not model).trainable_copy(("stem",) if model else ())
        passes = Passes(PIXELS_PER_PASS[hardware.type] * (1 if model else LIVE_NORM_ROOM))
        bench = Workbench(hardware, passes, progress=progress)
        history = fit(Supervised(detector, truth, schedule.batch_size), schedule, bench)
        reasons = ["Trained from labels. Score it on other frames with `edge-sfda eval`."]
        return job.finish(Outcome(Model(start.spec, detector.weights()), "ungated", reasons, history))


def _untrained(labels: Labels, options: ModelOptions) -> Model:
    classes = _class_list(labels)
    if options.classes:
        classes = (BACKGROUND, *(name for name in options.classes if not is_background(name)))
        if not labels.used_categories() & labels.class_of_category(classes).keys():
            raise InputError(f"No box in {labels.source} is of a class named by --classes.")
    return untrained_model(options.arch or SMALLEST_ARCH, classes, options)


def _fitted_to(labels: Labels, model: Model) -> Model:
    """Keep the model's classes, and so their indices, if they cover the labels."""
    if labels.used_categories() <= labels.class_of_category(model.spec.classes).keys():
        return model
    classes = _class_list(labels)
    log.warning("The labels have classes that the model lacks. Its classes become: %s.", ", ".join(classes[1:]))
    return model.with_classes(classes)


def _class_list(labels: Labels) -> tuple[str, ...]:
    # Some tools add a category 0 that no box uses, as a background or as a parent of the others.
    used = labels.used_categories()
    return (
        BACKGROUND,
        *(name for category, name in sorted(labels.categories.items()) if category or 0 in used),
    )

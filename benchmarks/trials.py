"""Running recipes on shifts and scoring the results. Trials are logged, so a stopped benchmark goes on."""

import argparse
import json
import multiprocessing
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from unittest import mock

import torch

import shifts
from edge_sfda import adapt
from edge_sfda.data.batching import PIXELS_PER_PASS, MicroBatcher
from edge_sfda.data.frames.collection import Frames
from edge_sfda.data.labels.coco import read_coco
from edge_sfda.device.select import select_device
from edge_sfda.evaluation.average_precision import Truth, average_precision
from edge_sfda.gate.selection import ModelSelector
from edge_sfda.methods.views import PLAIN, input_images, look
from edge_sfda.models.model import Model
from edge_sfda.structures import rescale_boxes
from edge_sfda_export import evaluate
from variants import VARIANTS, ruined_models

REAL_SHIFTS = ["street/fog", "street/night", "thermal/day"]


@dataclass(frozen=True)
class Trial:
    shift: str
    variant: str
    seed: int = 0
    audit: bool = False  # also score every candidate that the gate saw, and some ruined ones


def argument_parser(description: str | None, default_shifts: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="laid out as docs/benchmarks.md describes")
    parser.add_argument("--work", type=Path, default=Path("runs/benchmarks"), help="for generated frames and the log")
    parser.add_argument("--shifts", nargs="+", default=default_shifts)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--jobs", type=int, default=1, help="trials at once, one thread each; times need 1")
    return parser


def run_trials(trials: list[Trial], args: argparse.Namespace) -> list[dict]:
    args.work.mkdir(parents=True, exist_ok=True)
    done = _logged(args.work)
    missing = [trial for trial in trials if not (row := done.get(_key(vars(trial)))) or trial.audit > row["audit"]]
    if missing:
        with multiprocessing.get_context("spawn").Pool(args.jobs, torch.set_num_threads, [1]) as pool:
            pool.starmap(
                shifts.prepare, [(name, args.data, args.work) for name in {trial.shift for trial in missing}], 1
            )
            pool.starmap(_run, [(trial, args) for trial in missing], 1)
    done = _logged(args.work)
    return [done[_key(vars(trial))] for trial in trials]


def _key(row: dict) -> tuple:
    return row["shift"], row["variant"], row["seed"]


def _logged(work: Path) -> dict[tuple, dict]:
    log = work / "trials.jsonl"
    return {_key(row): row for row in map(json.loads, log.read_text().splitlines())} if log.exists() else {}


def _run(trial: Trial, args: argparse.Namespace) -> None:
    shift = shifts.prepare(trial.shift, args.data, args.work)
    row, model = dict(vars(trial)), shift.model
    with tempfile.TemporaryDirectory() as runs:
        if trial.variant != "source":
            with mock.patch.object(ModelSelector, "enter", autospec=True, side_effect=ModelSelector.enter) as entered:
                run = adapt(
                    model, shift.adapt, runs=runs, recipe=VARIANTS[trial.variant], device=args.device, seed=trial.seed
                )
            record, model = run.record, run.model
            row |= {"verdict": record.verdict, "reasons": record.reasons, "seconds": record.seconds}
            row["peak_memory_bytes"] = record.peak_memory_bytes
        row["mAP50"] = evaluate(model, shift.test, shift.labels, device="cpu").mAP50
    if trial.audit and entered.called:
        row["candidates"] = _audit(entered.call_args.args[0], shift, args.device)
    with (args.work / "trials.jsonl").open("a") as log:
        log.write(json.dumps(row) + "\n")


def _audit(selector: ModelSelector, shift: shifts.Shift, device: str) -> list[dict]:
    source = selector.source
    selector.enter(ruined_models(source), "ruined models")
    base = _quick_score(source, shift, device)
    teachers = [entry for own in selector.evaluators.values() for entry in own.entries if entry.only_teaches]
    return [
        {"name": entry.name, **vars(entry.judgement), "true_gain": _quick_score(entry.model, shift, device) - base}
        for entry in teachers + selector.candidates()
    ]


def _quick_score(model: Model, shift: shifts.Shift, device: str) -> float:
    """mAP50 from batched inference, for the many models that are never saved."""
    labels, detector = read_coco(shift.labels, shift.test), model.detector(select_device(device))
    images = input_images(detector, Frames(shift.test), [frame.path for frame in labels.frames])
    passes = MicroBatcher(PIXELS_PER_PASS[detector.device.type])
    found = [each for each, _ in look(detector, (image for _, image in images), PLAIN, passes)]
    class_of = labels.class_of_category(model.spec.classes)
    truths = [
        Truth(
            rescale_boxes(frame.boxes, frame.size, detector.input_size(frame.size)),
            frame.classes(class_of),
            frame.crowd,
        )
        for frame in labels.frames
    ]
    return fmean(curve[0] for curve in average_precision(truths, found).values())

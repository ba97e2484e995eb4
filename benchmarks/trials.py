"""Running recipes on shifts and scoring the results. Trials are logged, so a stopped benchmark goes on."""

import argparse
import json
import multiprocessing
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

import shifts
from edge_sfda import adapt
from edge_sfda_export import evaluate
from variants import VARIANTS

REAL_SHIFTS = ["street/fog", "street/night", "thermal/day"]


@dataclass(frozen=True)
class Trial:
    shift: str
    variant: str
    seed: int = 0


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
    missing = [trial for trial in trials if _key(vars(trial)) not in done]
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
            recipe = VARIANTS[trial.variant]
            run = adapt(model, shift.adapt, runs=runs, recipe=recipe, device=args.device, seed=trial.seed)
            record, model = run.record, run.model
            row |= {"verdict": record.verdict, "reasons": record.reasons, "seconds": record.seconds}
            row["peak_memory_bytes"] = record.peak_memory_bytes
        row["mAP50"] = evaluate(model, shift.test, shift.labels, device="cpu").mAP50
    with (args.work / "trials.jsonl").open("a") as log:
        log.write(json.dumps(row) + "\n")

"""How well the gate's label-free judgement tracks true mAP50, over real candidates and ruined ones.

Each candidate is logged under --work, so a stopped audit goes on, and the totals cover every model audited there.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

import shifts
from edge_sfda.adaptation.gated import with_new_norms
from edge_sfda.adaptation.mean_teacher import TrainingSet, self_train
from edge_sfda.adaptation.recipes import DEFAULT
from edge_sfda.adaptation.snapshot import Snapshot
from edge_sfda.data.batching import PIXELS_PER_PASS, MicroBatcher
from edge_sfda.data.frames.collection import Frames
from edge_sfda.data.labels.coco import read_coco
from edge_sfda.device.select import select_device
from edge_sfda.engine.context import RunContext
from edge_sfda.evaluation.average_precision import Truth, average_precision
from edge_sfda.gate.evaluator import Evaluator
from edge_sfda.gate.holdout import split_in_time
from edge_sfda.methods.views import PLAIN, input_images, look
from edge_sfda.models.model import Model
from edge_sfda.models.registry import load_model
from edge_sfda.structures import rescale_boxes

LOSS, GAIN = 1.5, 3.0  # mAP50


def true_score(model: Model, shift: shifts.Shift, context: RunContext) -> float:
    """From batched inference, as most candidates are never saved."""
    labels, detector = read_coco(shift.labels, shift.test), model.detector(context.device)
    images = input_images(detector, Frames(shift.test), [frame.path for frame in labels.frames])
    found = [each for each, _ in look(detector, (image for _, image in images), PLAIN, context.micro_batches)]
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


def with_noise(source: Model) -> Model:
    rng = torch.Generator().manual_seed(0)
    kernels = {key: value.float() for key, value in source.tensors().items() if value.dim() == 4}
    return source.changed(
        {key: own * (1 + 0.1 * torch.randn(own.shape, generator=rng)).to(own.device) for key, own in kernels.items()}
    )


def candidates(
    source: Model, frames: Frames, training: list[Path], args: argparse.Namespace, context: RunContext
) -> Iterator[tuple[str, Model, bool]]:
    """With their names, and whether they are self-trained."""
    for name, model in with_new_norms(source, frames, training, DEFAULT.gating.teacher_norm_depths, context).items():
        yield name, model, False
    yield "noisy weights", with_noise(source), False
    for path in args.adapted:
        yield str(path), load_model(path), True
    if args.train:
        torch.manual_seed(0)
        halfway = Snapshot(source)
        last, _ = self_train(source, [TrainingSet(frames, training, len(training))], DEFAULT, context, halfway)
        for name, teacher in (("self-trained", last), ("halfway", halfway.model())):
            yield name, teacher.moved_toward(source, DEFAULT.gating.pull_back), True


def audit(name: str, args: argparse.Namespace, log: Path) -> None:
    device, shift = select_device(args.device), shifts.prepare(name, args.data, args.work)
    context, frames = RunContext(device, MicroBatcher(PIXELS_PER_PASS[device.type])), Frames(shift.adapt)
    source, (training, held_out) = load_model(args.model).arranged(device), split_in_time(frames.paths)
    done = {row["name"] for row in logged(log) if (row["model"], row["shift"]) == (args.model.name, name)}
    evaluator, base = Evaluator(source, frames, held_out, context), true_score(source, shift, context)
    for title, model, self_trained in candidates(source, frames, training, args, context):
        if title not in done:
            evaluator.enter({title: model}, title, self_trained)
            row = {"model": args.model.name, "shift": name, "name": title, **vars(evaluator.entries.pop().judgement)}
            with log.open("a") as file:
                file.write(json.dumps(row | {"true_gain": true_score(model, shift, context) - base}) + "\n")


def logged(log: Path) -> list[dict]:
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def summarise(rows: list[dict]) -> None:
    ranks = [np.argsort(np.argsort([each[key] for each in rows])) for key in ("gain", "true_gain")]
    print(f"{len(rows)} candidates. Rank correlation: {np.corrcoef(*ranks)[0, 1]:.2f}")
    worse, better = [row for row in rows if row["true_gain"] < -LOSS], [row for row in rows if row["true_gain"] > GAIN]
    for title, group, mistakes in (
        ("Worse but accepted", worse, [row for row in worse if not row["objections"]]),
        ("Better but refused", better, [row for row in better if row["objections"]]),
    ):
        print(f"{title}: {len(mistakes)} of {len(group)}")
        for row in mistakes:
            print(f"  {row['model']}, {row['shift']}, {row['name']}: {row['true_gain']:+.1f}.", *row["objections"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True, help="laid out as docs/benchmarks.md describes")
    parser.add_argument("--work", type=Path, default=Path("runs/audit"), help="for generated frames and the log")
    parser.add_argument("--shifts", nargs="*", default=["lane/night", "lane/infrared"])
    parser.add_argument("--adapted", nargs="*", type=Path, default=[], help="models that `adapt` made from --model")
    parser.add_argument("--train", action="store_true", help="also self-train on each shift")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    for name in args.shifts:
        audit(name, args, args.work / "candidates.jsonl")
    summarise(logged(args.work / "candidates.jsonl"))


if __name__ == "__main__":
    main()

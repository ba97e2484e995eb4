"""mAP50 of SIGMA against as many source-only steps, and of `adapt` after it.

Finished runs are kept and a stopped one is resumed, so the same command goes on where it was.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

from edge_sfda import adapt, train
from edge_sfda.runs.record import read_summary
from edge_sfda.training.recipes import ALIGNING
from edge_sfda_export import evaluate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds source/, source.json and each shift's folder")
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--shifts", nargs="+", default=["fog", "night"])
    parser.add_argument("--epochs", type=int, default=ALIGNING.schedule.epochs)
    parser.add_argument("--adapt", action="store_true", help="also adapt SIGMA's result")
    parser.add_argument("--work", type=Path, default=Path("runs/sigma"), help="use a new one for other settings")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()

    def result(name: str, job: Callable[..., object]) -> Path:
        if not (model := args.work / name / "latest/model.pth").exists():
            job(runs=args.work / name, resume=True, device=args.device)
        return model

    fit = partial(train, args.data / "source", args.data / "source.json", model=args.model, epochs=args.epochs)
    print("| Shift | Model | mAP50 |\n|---|---|---|")
    for shift in args.shifts:
        frames, test = args.data / shift / "adapt", args.data / shift / "test"
        models = {"Start": args.model, "Source only": result("source-only", fit)}
        models["SIGMA"] = result(f"sigma-{shift}", partial(fit, method="sigma", target_images=frames))
        if args.adapt:
            adapted = result(f"adapted-{shift}", partial(adapt, models["SIGMA"], frames))
            models[f"SIGMA, then `adapt` ({read_summary(adapted.parent).verdict})"] = adapted
        for name, model in models.items():
            score = evaluate(model, test, test.with_suffix(".json"), device=args.device).mAP50
            print(f"| {shift} | {name} | {score:.1f} |", flush=True)


if __name__ == "__main__":
    main()

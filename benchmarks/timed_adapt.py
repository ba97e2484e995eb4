"""One timed `adapt` for training_cost.py. Like the baselines, it ends by printing a line of JSON."""

import argparse
import json
import tempfile
import time
from dataclasses import replace

from edge_sfda import adapt
from edge_sfda.adaptation.recipes import RECIPES
from edge_sfda.errors import DoesNotFitError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "images", "recipe", "device"):
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--memory-budget", type=int)
    args = parser.parse_args()
    # The gate needs 50 frames, and its cost does not grow with them. accuracy.py times whole runs.
    recipe = replace(RECIPES[args.recipe], gating=None)
    # `paper` repeats one epoch, so the second stands for all. Each of `default`'s labels another view.
    epochs, untimed = (2, 1) if args.recipe == "paper" else (recipe.schedule.epochs, 0)
    ticks = []
    try:
        with tempfile.TemporaryDirectory() as runs:
            record = adapt(
                args.model,
                args.images,
                runs=runs,
                recipe=recipe,
                epochs=epochs,
                memory_budget=args.memory_budget,
                device=args.device,
                progress=lambda stage, *_: stage == "Training" and ticks.append(time.perf_counter()),
            ).record
    except DoesNotFitError as error:
        print(json.dumps({"refused": str(error)}))
        return
    seconds = ticks[-1] - ticks[(len(ticks) - 1) * untimed // epochs]
    result = {"seconds_per_image": seconds / (record.frames * (epochs - untimed)), "plan": record.memory_plan}
    print(json.dumps(result | {"peak_cuda_mb": record.peak_cuda_bytes / 1e6}))


if __name__ == "__main__":
    main()

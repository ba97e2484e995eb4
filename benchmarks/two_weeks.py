"""What the model in service knows after one condition, after a week of each of two, and after a folder that mixes them.

Each row is logged under --work, so a stopped benchmark goes on, and processes with different --pairs can share it.
"""

import argparse
import json
import shutil
from pathlib import Path

from camera_gain import edge_sfda
from edge_sfda.data.frames.collection import Frames, spread
from edge_sfda.runs.workspace import model_of
from edge_sfda_export import evaluate

PAIRS = ["highway/day,highway/night", "lane/night,lane/infrared", "street/fog,street/night"]
ELSEWHERE = ["street/clear", "street/fog", "street/night"]
CASES = ["source", "alone", "weeks", "mixed"]
MIXES = [(150, 150), (240, 60)]
EVERY_FRAME = 10**9


class Bench:
    def __init__(self, model: Path, data: Path, work: Path) -> None:
        self.model, self.data, self.work = model, data, work
        work.mkdir(parents=True, exist_ok=True)

    def scores(self, model: Path, cameras: list[str]) -> dict[str, str]:
        """mAP50, with mAP50-95 in brackets."""
        tests = {name: self.data / name / "test" for name in cameras}
        results = {name: evaluate(model, test, test.with_suffix(".json")) for name, test in tests.items()}
        return {name: f"{own.mAP50:.1f} ({own.mAP50_95:.1f})" for name, own in results.items()}

    def week(self, counts: dict[str, int], scored: list[str], after: Path | None = None) -> Path:
        """Adapt, export and promote, on frames that are then deleted. Returns the workspace."""
        name = " + ".join(
            camera if count == EVERY_FRAME else f"{count} of {camera}" for camera, count in counts.items()
        )
        name = f"{after.parent.name}, then {name}" if after else name
        folder = self.work / name.replace("/", "-")
        runs, frames, log = folder / "runs", folder / "frames", folder / "row.json"
        if not log.exists():
            shutil.rmtree(folder, ignore_errors=True)
            frames.mkdir(parents=True)
            if after:
                shutil.copytree(after, runs, symlinks=True)
            for number, (camera, count) in enumerate(counts.items()):
                for path in spread(Frames(self.data / camera / "adapt").paths, count):
                    shutil.copyfile(path, frames / f"{number}-{path.name}")
            run = edge_sfda("adapt", "--model", self.model, "--images", frames, "--runs", runs)
            edge_sfda("export", "--runs", runs)
            edge_sfda("promote", "--runs", runs)
            shutil.rmtree(frames)
            served = (runs / "current").resolve()
            row = {"verdict": run["verdict"], "in service": served.name, "seconds": round(run["seconds"])}
            row["peak GB"] = round(run["peak_memory_bytes"] / 1e9, 2)
            log.write_text(json.dumps(row | self.scores(model_of(served), scored)))
        print(name, log.read_text(), flush=True)
        return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True, help="holds CAMERA/{adapt,test,test.json}")
    parser.add_argument("--work", type=Path, required=True, help="for the workspaces of this model")
    parser.add_argument("--pairs", nargs="+", default=PAIRS, help="FIRST,SECOND")
    parser.add_argument("--elsewhere", nargs="*", default=ELSEWHERE, help="to score single conditions' models on")
    parser.add_argument("--cases", nargs="+", default=CASES, choices=CASES)
    args = parser.parse_args()

    bench = Bench(args.model, args.data, args.work)
    for pair in (each.split(",") for each in args.pairs):
        everywhere = [*pair, *args.elsewhere]
        if "source" in args.cases:
            print("source", json.dumps(bench.scores(args.model, everywhere)), flush=True)
        for first, second in (pair, pair[::-1]) if {"alone", "weeks"} & set(args.cases) else ():
            runs = bench.week({first: EVERY_FRAME}, everywhere)
            if "weeks" in args.cases:
                bench.week({second: EVERY_FRAME}, pair, after=runs)
        for counts in MIXES if "mixed" in args.cases else ():
            bench.week(dict(zip(pair, counts, strict=True)), pair)


if __name__ == "__main__":
    main()

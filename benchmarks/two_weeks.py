"""What the model in service knows after one week of each of two conditions, and after one folder that mixes them."""

import argparse
import shutil
from pathlib import Path

from camera_gain import edge_sfda
from edge_sfda.data.frames.collection import Frames, spread

PAIRS = ["highway/day,highway/night", "lane/night,lane/infrared", "street/fog,street/night"]


def mix(folders: list[Path], counts: list[int], out: Path) -> Path:
    out.mkdir(parents=True)
    for number, (folder, count) in enumerate(zip(folders, counts, strict=True)):
        for path in spread(Frames(folder).paths, count):
            shutil.copyfile(path, out / f"{number}-{path.name}")
    return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, required=True, help="holds CAMERA/{adapt,test,test.json}")
    parser.add_argument("--work", type=Path, required=True, help="a new folder for the workspaces")
    parser.add_argument("--pairs", nargs="+", default=PAIRS, help="FIRST,SECOND")
    parser.add_argument("--mixes", nargs="*", default=["150:150", "240:60"], help="frames of each")
    args = parser.parse_args()

    print("| Conditions | Run | Verdict | First | Second | Seconds | Peak GB |\n" + "|---" * 7 + "|")
    for pair in args.pairs:
        cameras, work = [args.data / name for name in pair.split(",")], args.work / pair.replace("/", "-")
        folders = [camera / "adapt" for camera in cameras]
        weeks = {"Week 1": (folders[0], work / "weeks"), "Week 2": (folders[1], work / "weeks")}
        for number, counts in enumerate(args.mixes):
            mixed = mix(folders, [int(count) for count in counts.split(":")], work / f"frames-{number}")
            weeks[f"Mixed {counts}"] = (mixed, work / f"mixed-{number}")
        for name, (images, runs) in weeks.items():
            run = edge_sfda("adapt", "--model", args.model, "--images", images, "--runs", runs)
            edge_sfda("export", "--runs", runs)
            served = Path(edge_sfda("promote", "--runs", runs)["current"], "model.onnx")
            tests = [("--images", camera / "test", "--labels", camera / "test.json") for camera in cameras]
            scores = " | ".join(f"{edge_sfda('eval', '--model', served, *test)['mAP50']:.1f}" for test in tests)
            cost = f"{run['seconds']:.0f} | {run['peak_memory_bytes'] / 1e9:.2f}"
            print(f"| {pair} | {name} | {run['verdict']} | {scores} | {cost} |", flush=True)


if __name__ == "__main__":
    main()

"""The `eval` and `predict` jobs, for any kind of model file."""

from dataclasses import dataclass
from pathlib import Path

from edge_sfda.data.coco import coco_results
from edge_sfda.data.frames import Frames, Sources
from edge_sfda.data.label_formats import read_labels
from edge_sfda.detectors.spec import NO_OPTIONS, ModelOptions
from edge_sfda.errors import InputError
from edge_sfda.evaluation.drawing import draw
from edge_sfda.evaluation.scoring import Scores, score
from edge_sfda.files import claim_output_folder, write_json
from edge_sfda.progress import Progress, silent, tracked
from edge_sfda_export.runners import open_runner

DETECTIONS_FILE = "detections.json"


@dataclass(frozen=True)
class Predictions:
    out: Path
    detections_file: Path
    images: int
    detections: int
    skipped_files: dict[str, str]


def evaluate(
    model: str | Path,
    images: str | Path,
    labels: str | Path,
    *,
    options: ModelOptions = NO_OPTIONS,
    device: str = "auto",
    progress: Progress = silent,
) -> Scores:
    """Average precision of `model` on frames with COCO, Pascal VOC or YOLO labels."""
    truth = read_labels(Path(labels), Path(images))
    with open_runner(model, options, device) as runner:
        return score(runner, truth, progress)


def predict(
    model: str | Path,
    images: Sources,
    out: str | Path,
    *,
    draw_above: float = 0.5,
    options: ModelOptions = NO_OPTIONS,
    device: str = "auto",
    progress: Progress = silent,
) -> Predictions:
    """Write every detection to `out/detections.json`, and a picture of each frame with the confident ones."""
    frames, out = Frames(images), Path(out)
    if any(source.resolve().is_relative_to(out.resolve()) for source in frames.sources):
        raise InputError(f"--out {out} holds the frames themselves. Choose another folder.")
    results: list[dict[str, object]] = []
    read = 0
    with open_runner(model, options, device) as runner:
        claim_output_folder(out)
        frames.fix_range(runner.pixel_range)
        image_ids = {path: number for number, path in enumerate(frames.paths, 1)}
        for path, frame in tracked(frames.stream(frames.paths), len(frames.paths), "Predicting", progress):
            found, name, read = runner.detect(frame, path), frames.name(path), read + 1
            results += [
                {"file_name": name, **row, "category_name": runner.classes[label]}
                for row, label in zip(coco_results(found, image_ids[path]), found.labels.tolist(), strict=True)
            ]
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            draw(frame, found.above(draw_above), runner.classes).save(out / name, quality=90)
    write_json(out / DETECTIONS_FILE, results)
    return Predictions(out, out / DETECTIONS_FILE, read, len(results), frames.skipped)

"""The `eval` and `predict` jobs, for any kind of model file."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TextIO

from edge_sfda.data.frames.collection import Frames, Sources, read_ahead
from edge_sfda.data.labels.coco import coco_results
from edge_sfda.data.labels.formats import read_labels
from edge_sfda.device.threads import sharing_cores_through
from edge_sfda.errors import InputError
from edge_sfda.evaluation.drawing import draw, encoded
from edge_sfda.evaluation.runner import Runner
from edge_sfda.evaluation.scoring import Scores, score
from edge_sfda.files import replacing
from edge_sfda.models.spec import NO_OPTIONS, ModelOptions
from edge_sfda.progress import Progress, silent, tracked
from edge_sfda.runs.outputs import claim_output_folder
from edge_sfda_export.runners.opening import open_runner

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
    with sharing_cores_through(progress) as progress, open_runner(model, options, device) as runner:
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
    with sharing_cores_through(progress) as progress, open_runner(model, options, device) as runner:
        claim_output_folder(out)
        frames.fix_range(runner.pixel_range)
        with replacing(out / DETECTIONS_FILE, private=True) as draft, draft.open("w") as file:
            rows = _JsonList(file)
            pictures = _detect_and_draw(runner, frames, draw_above, rows, progress)
            # On another thread, so that waiting for the disk overlaps the next frame's detection.
            written = sum(1 for _ in read_ahead(lambda named: _write(out / named[0], named[1]), pictures))
            rows.end()
    return Predictions(out, out / DETECTIONS_FILE, written, rows.count, frames.skipped_files)


class _JsonList:
    """Written as it grows, because a long video's detections would fill the memory."""

    def __init__(self, file: TextIO) -> None:
        self._file, self.count = file, 0
        file.write("[")

    def append(self, row: object) -> None:
        self._file.write(f"{',' if self.count else ''}\n  {json.dumps(row, allow_nan=False)}")
        self.count += 1

    def end(self) -> None:
        self._file.write("\n]\n")


def _detect_and_draw(
    runner: Runner, frames: Frames, draw_above: float, rows: _JsonList, progress: Progress
) -> Iterator[tuple[str, bytes]]:
    """Yield each frame's name and its encoded picture, and add its detections to `rows`."""
    image_ids = {path: number for number, path in enumerate(frames.paths, 1)}
    for path, frame in tracked(frames.stream(frames.paths), len(frames.paths), "Predicting", progress):
        found, name = runner.detect(frame, path), frames.name(path)
        with_own_ids = replace(found, labels=found.labels - runner.first_label)
        for row, label in zip(coco_results(with_own_ids, image_ids[path]), found.labels.tolist(), strict=True):
            rows.append({"file_name": name, **row, "category_name": runner.classes[label]})
        yield name, encoded(draw(frame, found.above(draw_above), runner.classes), path.suffix)


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with replacing(path, private=True) as draft:
        draft.write_bytes(content)

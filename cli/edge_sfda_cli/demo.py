"""The whole path on generated frames: train, fog the camera, adapt, export, score and time."""

import logging
import time
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from edge_sfda import ModelOptions, adapt, optional, train
from edge_sfda.data.augment.geometry import resize
from edge_sfda.data.frames.collection import Frames, spread
from edge_sfda.evaluation.drawing import draw
from edge_sfda.progress import Progress, silent
from edge_sfda.runs.outputs import claim_output_folder
from edge_sfda_cli.scenes import HEIGHT, WIDTH, write_scenes
from edge_sfda_export import bench, evaluate, export
from edge_sfda_export.latency import Latency
from edge_sfda_export.runners.opening import open_runner

log = logging.getLogger(__name__)

PICTURE_FRAMES, PICTURE_ZOOM, CAPTION_HEIGHT, GAP = 3, 2, 30, 4
DRAWN_ABOVE = 0.5
SOURCE_FRAMES, SOURCE_EPOCHS, CAMERA_FRAMES, TEST_FRAMES = 480, 5, 120, 100


@dataclass(frozen=True)
class Demo:
    mAP50_clear: float
    mAP50_before: float
    mAP50_after: float
    verdict: str
    latency: list[Latency]
    picture: Path
    seconds: float


def run_demo(out: Path, *, device: str = "auto", seed: int = 0, progress: Progress = silent) -> Demo:
    start = time.perf_counter()
    optional.onnxruntime()  # fail now, not after the training
    claim_output_folder(out)
    labelled, camera, clear, fog = (out / name for name in ("source", "camera", "test-clear", "test-fog"))
    log.info("1/4 Drawing street scenes in %s.", out)
    write_scenes(labelled, SOURCE_FRAMES, 3 * seed)
    write_scenes(camera, CAMERA_FRAMES, 3 * seed + 1, fog=True, labelled=False)
    write_scenes(clear, TEST_FRAMES, 3 * seed + 2)
    write_scenes(fog, TEST_FRAMES, 3 * seed + 2, fog=True)

    log.info("2/4 Training a source model on clear weather.")
    source = train(
        labelled,
        labelled.with_suffix(".json"),
        runs=out / "factory",
        epochs=SOURCE_EPOCHS,
        options=ModelOptions(min_size=HEIGHT, max_size=WIDTH),
        device=device,
        seed=seed,
        progress=progress,
    )
    log.info("3/4 Adapting it to fog, without labels.")
    adapted = adapt(source.model, camera, runs=out / "runs", device=device, seed=seed, progress=progress)

    log.info("4/4 Exporting, scoring and timing.")
    [onnx] = export(runs=out / "runs", device=device, progress=progress).files
    scores = [
        evaluate(model, frames, frames.with_suffix(".json"), device=device, progress=progress).mAP50
        for model, frames in ((source.model, clear), (source.model, fog), (onnx.path, fog))
    ]
    latency = bench(runs=out / "runs", device=device, progress=progress)
    picture = out / "before-after.png"
    rows = {f"Before: {scores[1]:.1f} mAP50": source.model, f"After: {scores[2]:.1f} mAP50": onnx.path}
    _comparison(rows, Frames(fog), device).save(picture)
    return Demo(scores[0], scores[1], scores[2], adapted.record.verdict, latency, picture, time.perf_counter() - start)


def _comparison(rows: dict[str, Path], frames: Frames, device: str) -> Image.Image:
    width, height = WIDTH * PICTURE_ZOOM, HEIGHT * PICTURE_ZOOM
    sheet = Image.new("RGB", (PICTURE_FRAMES * (width + GAP) - GAP, len(rows) * (CAPTION_HEIGHT + height)), "white")
    for row, (caption, model) in enumerate(rows.items()):
        top = row * (CAPTION_HEIGHT + height)
        ImageDraw.Draw(sheet).text((6, top + 4), caption, "black", ImageFont.load_default(18))
        with open_runner(model, device=device) as runner:
            for column, (_, frame) in enumerate(frames.stream(spread(frames.paths, PICTURE_FRAMES))):
                found = runner.infer(frame).above(DRAWN_ABOVE)
                enlarged = resize(frame, (height, width)), replace(found, boxes=found.boxes * PICTURE_ZOOM)
                sheet.paste(draw(*enlarged, runner.classes), (column * (width + GAP), top + CAPTION_HEIGHT))
    return sheet

"""The whole path on generated frames: train, fog the camera, adapt, export, score and time."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from edge_sfda import ModelOptions, adapt, train
from edge_sfda.data.frames import FrameFolder, spread
from edge_sfda.evaluation.drawing import draw
from edge_sfda.files import claim_output_folder
from edge_sfda.progress import Progress, silent
from edge_sfda_cli.scenes import HEIGHT, WIDTH, write_scenes
from edge_sfda_export import bench, evaluate, export, optional
from edge_sfda_export.latency import Latency
from edge_sfda_export.runners import open_runner

log = logging.getLogger(__name__)

PICTURE_FRAMES, PICTURE_ZOOM, CAPTION_HEIGHT = 3, 2, 30


@dataclass(frozen=True)
class DemoSize:
    source_frames: int = 480
    source_epochs: int = 5
    camera_frames: int = 120
    test_frames: int = 100


@dataclass(frozen=True)
class Demo:
    mAP50_clear: float
    mAP50_before: float
    mAP50_after: float
    verdict: str
    latency: list[Latency]
    picture: Path
    seconds: float


def run_demo(
    out: Path,
    *,
    size: DemoSize | None = None,
    device: str = "auto",
    seed: int = 0,
    progress: Progress = silent,
) -> Demo:
    start, size = time.perf_counter(), size or DemoSize()
    optional.onnxruntime()  # fail now, not after the training
    claim_output_folder(out)
    labelled, camera, clear, fog = (out / name for name in ("source", "camera", "test-clear", "test-fog"))
    log.info("1/4 Drawing street scenes in %s.", out)
    write_scenes(labelled, size.source_frames, 3 * seed)
    write_scenes(camera, size.camera_frames, 3 * seed + 1, fog=True, labelled=False)
    write_scenes(clear, size.test_frames, 3 * seed + 2)
    write_scenes(fog, size.test_frames, 3 * seed + 2, fog=True)

    log.info("2/4 Training a source model on clear weather.")
    source = train(
        labelled,
        labelled.with_suffix(".json"),
        runs=out / "factory",
        epochs=size.source_epochs,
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
    _comparison(rows, FrameFolder(fog), device).save(picture)
    return Demo(scores[0], scores[1], scores[2], adapted.record.verdict, latency, picture, time.perf_counter() - start)


def _comparison(rows: dict[str, Path], frames: FrameFolder, device: str) -> Image.Image:
    width, height = WIDTH * PICTURE_ZOOM, HEIGHT * PICTURE_ZOOM
    sheet = Image.new("RGB", (PICTURE_FRAMES * width, len(rows) * (CAPTION_HEIGHT + height)), "white")
    for row, (caption, model) in enumerate(rows.items()):
        top = row * (CAPTION_HEIGHT + height)
        ImageDraw.Draw(sheet).text((6, top + 4), caption, "black", ImageFont.load_default(18))
        with open_runner(model, device=device) as runner:
            for column, (_, frame) in enumerate(frames.stream(spread(frames.paths, PICTURE_FRAMES))):
                drawn = draw(frame, runner.infer(frame).above(0.5), runner.classes)
                sheet.paste(drawn.resize((width - 4, height)), (column * width + 2, top + CAPTION_HEIGHT))
    return sheet

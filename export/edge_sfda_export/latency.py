"""The `bench` job: time from a frame in memory to boxes in memory, at batch 1."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from torch import Tensor

from edge_sfda.data.frames import FrameFolder, spread
from edge_sfda.data.geometry import resize
from edge_sfda.detectors.spec import NO_OPTIONS, ModelOptions
from edge_sfda.errors import InputError
from edge_sfda.evaluation.runner import Runner
from edge_sfda.progress import Progress, silent, tracked
from edge_sfda.runs.workspace import MODEL_FILE, SAMPLE_FOLDER, Workspace
from edge_sfda.structures import size_of
from edge_sfda_export.exporting import ENGINE_FILE, ONNX_FILE
from edge_sfda_export.runners import open_runner

DISTINCT_FRAMES = 16
WARM_UP_CALLS = 5


@dataclass(frozen=True)
class Latency:
    model: str
    provider: str
    frame_width: int
    frame_height: int
    calls: int
    median_ms: float
    p95_ms: float
    p99_ms: float
    fps: float


def bench(
    models: Sequence[str | Path] = (),
    images: str | Path | None = None,
    *,
    runs: str | Path = "runs",
    calls: int = 100,
    options: ModelOptions = NO_OPTIONS,
    device: str = "auto",
    progress: Progress = silent,
) -> list[Latency]:
    """Time each model, by default the latest run's files, on the same frames."""
    if calls < 1:
        raise InputError(f"--calls must be at least 1, not {calls}.")
    if not models:
        run = Workspace(Path(runs)).latest_run()
        models = [run / name for name in (MODEL_FILE, ONNX_FILE, ENGINE_FILE) if (run / name).exists()]
    frames = FrameFolder(Path(images) if images else _sample_folder(models, Path(runs)))
    pixels = [frame for _, frame in frames.stream(spread(frames.paths, DISTINCT_FRAMES))]
    if not pixels:
        raise InputError(f"None of the frames sampled from {frames.folder} is readable.")
    results = []
    for model in models:
        with open_runner(model, options, device) as runner:
            results.append(_time(str(model), runner, pixels, calls, progress))
    return results


def _sample_folder(models: Sequence[str | Path], runs: Path) -> Path:
    for folder in (*(Path(model).parent for model in models), runs / "latest"):
        if (folder / SAMPLE_FOLDER).is_dir():
            return folder / SAMPLE_FOLDER
    raise InputError("Give --images: latency depends on what a frame shows, and these models belong to no run.")


def _time(name: str, runner: Runner, frames: list[Tensor], calls: int, progress: Progress) -> Latency:
    size = runner.frame_size or size_of(frames[0])
    endless = cycle([resize(frame, size) for frame in frames])
    for frame in islice(endless, WARM_UP_CALLS):
        runner.infer(frame)
    milliseconds = []
    for frame in tracked(islice(endless, calls), calls, f"Timing {Path(name).name}", progress):
        start = time.perf_counter()
        runner.infer(frame)
        milliseconds.append(1000 * (time.perf_counter() - start))
    median, p95, p99 = np.percentile(milliseconds, [50, 95, 99]).tolist()
    return Latency(name, runner.provider, size[1], size[0], calls, median, p95, p99, 1000 * calls / sum(milliseconds))

"""The `bench` job: time from a frame in memory to boxes in memory, at batch 1."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from edge_sfda.data.augment.geometry import resize
from edge_sfda.data.frames.collection import Frames, Sources, spread
from edge_sfda.device import sensors
from edge_sfda.device.memory import PeakMemory
from edge_sfda.device.threads import sharing_cores
from edge_sfda.errors import InputError
from edge_sfda.evaluation.runner import TorchRunner
from edge_sfda.memory.allocator import release_unused
from edge_sfda.models.spec import NO_OPTIONS, ModelOptions
from edge_sfda.progress import Progress, silent, tracked
from edge_sfda.runs.report import add_to_report
from edge_sfda.runs.workspace import SAMPLE_FOLDER, Workspace, model_of
from edge_sfda.structures import size_of
from edge_sfda_export.file_names import FileNames
from edge_sfda_export.runners.opening import open_runner

DISTINCT_FRAMES = 16
WARM_UP_CALLS = 5
POWER_READINGS = 10


@dataclass(frozen=True)
class Latency:
    model: str
    provider: str
    frame_width: int
    frame_height: int
    threads: int
    calls: int
    median_ms: float
    p95_ms: float
    p99_ms: float
    fps: float
    load_seconds: float  # up to the first result
    peak_memory_bytes: int  # above what the process held before
    gpu_memory_bytes: int | None  # None where the library does not count it
    power_mode: str | None
    celsius: float | None
    watts: float | None
    speed_up: float | None = None  # over the first checkpoint in the table


def bench(
    models: Sequence[str | Path] = (),
    images: Sources | None = None,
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
        models = [model_of(run), *FileNames(run).existing()]
    frames = Frames(images or _sample_folder(models, Path(runs)))
    frames.fix_range(options.pixel_range)
    pixels = [frame for _, frame in frames.stream(spread(frames.paths, DISTINCT_FRAMES))]
    if not pixels:
        raise InputError(f"None of the frames sampled from {frames} is readable.")
    with sharing_cores():  # the count is chosen once, so that the rows compare
        rows = [_measure(model, pixels, calls, options, device, progress) for model in models]
    if pytorch := next((row for row in rows if row.provider.startswith(TorchRunner.PROVIDER)), None):
        rows = [replace(row, speed_up=pytorch.median_ms / row.median_ms) for row in rows]
    for row in rows:
        file = Path(row.model).resolve()
        add_to_report(file.parent, {"latency": {file.name: asdict(row)}})
    return rows


def _sample_folder(models: Sequence[str | Path], runs: Path) -> Path:
    for folder in (*(Path(model).parent for model in models), runs / "latest"):
        if (folder / SAMPLE_FOLDER).is_dir():
            return folder / SAMPLE_FOLDER
    raise InputError("Give --images: latency depends on what a frame shows, and these models belong to no run.")


def _measure(
    model: str | Path, frames: list[Tensor], calls: int, options: ModelOptions, device: str, progress: Progress
) -> Latency:
    release_unused()
    memory = PeakMemory()
    held_before, started = memory.bytes, time.perf_counter()
    with memory:  # closed before the timing, which its thread would disturb
        runner = open_runner(model, options, device)
        size = runner.frame_size or size_of(frames[0])
        endless = (resize(frame, size) for frame in cycle(frames))
        runner.infer(next(endless))
        load_seconds = time.perf_counter() - started
        for frame in islice(endless, WARM_UP_CALLS):
            runner.infer(frame)
    milliseconds, watts = [], []
    with runner:
        for call, frame in enumerate(tracked(islice(endless, calls), calls, f"Timing {Path(model).name}", progress)):
            start = time.perf_counter()
            runner.infer(frame)
            milliseconds.append(1000 * (time.perf_counter() - start))
            if call % max(1, calls // POWER_READINGS) == 0 and (reading := sensors.watts()) is not None:
                watts.append(reading)
        gpu_bytes = runner.gpu_bytes()
    median, p95, p99 = np.percentile(milliseconds, [50, 95, 99]).tolist()
    return Latency(
        model=str(model),
        provider=runner.provider,
        frame_width=size[1],
        frame_height=size[0],
        threads=torch.get_num_threads(),
        calls=calls,
        median_ms=median,
        p95_ms=p95,
        p99_ms=p99,
        fps=1000 * calls / sum(milliseconds),
        load_seconds=load_seconds,
        peak_memory_bytes=memory.bytes - held_before,
        gpu_memory_bytes=gpu_bytes,
        power_mode=sensors.power_mode(),
        celsius=sensors.celsius(),
        watts=fmean(watts) if watts else None,
    )

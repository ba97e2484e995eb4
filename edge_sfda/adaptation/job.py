"""What `adapt` and `train` share: a locked run folder, measurements, and the files that a run leaves."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from edge_sfda.adaptation.loop import History
from edge_sfda.data.frames import FrameFolder
from edge_sfda.detectors.model import PUBLISHED_PREFIX, Model
from edge_sfda.device.memory import PeakMemory
from edge_sfda.files import sha256, write_json
from edge_sfda.runs.record import RunRecord, Verdict, versions
from edge_sfda.runs.sample import keep_sample
from edge_sfda.runs.workspace import MODEL_FILE, RECORD_FILE, SAMPLE_FOLDER, Workspace


@dataclass(frozen=True)
class Outcome:
    model: Model
    verdict: Verdict
    reasons: list[str]
    history: History
    findings: dict[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Run:
    folder: Path
    record: RunRecord

    @property
    def model(self) -> Path:
        return self.folder / MODEL_FILE


def run_job(
    command: str,
    work: Callable[[], Outcome],
    settings: dict[str, object],
    frames: FrameFolder,
    files: dict[str, str | Path | None],
    runs: Path,
    device: torch.device,
    seed: int,
) -> Run:
    """`files` are the other inputs by name, to be hashed."""
    start = time.perf_counter()
    on_cuda = device.type == "cuda"
    if on_cuda:
        torch.cuda.reset_peak_memory_stats()
    with Workspace(runs).new_run() as folder, PeakMemory() as memory:
        inputs = {"images": str(frames.folder), "frame_names_sha256": frames.listing_hash()}
        for name, file in files.items():
            if file is not None:
                inputs[name] = str(file)
                if not str(file).startswith(PUBLISHED_PREFIX) and Path(file).is_file():
                    inputs[f"{name}_sha256"] = sha256(Path(file))
        keep_sample(frames, folder / SAMPLE_FOLDER)
        torch.manual_seed(seed)
        outcome = work()
        outcome.model.save(folder / MODEL_FILE)
        record = RunRecord(
            command=command,
            verdict=outcome.verdict,
            reasons=outcome.reasons,
            frames=len(frames.paths) - len(frames.skipped),
            images_trained=outcome.history.images_trained,
            skipped_files=frames.skipped,
            seconds=time.perf_counter() - start,
            peak_memory_bytes=memory.bytes,
            peak_cuda_bytes=torch.cuda.max_memory_reserved() if on_cuda else 0,
            settings={**settings, "device": device.type, "seed": seed},
            inputs=inputs,
            versions=versions(),
            epoch_losses=outcome.history.epoch_losses,
            findings=outcome.findings,
        )
        write_json(folder / RECORD_FILE, asdict(record))  # last: it marks the run as finished
    return Run(folder, record)

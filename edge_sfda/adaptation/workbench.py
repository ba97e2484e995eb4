"""Where and how a job computes, as opposed to what."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from edge_sfda.adaptation.deadline import Deadline
from edge_sfda.data.batching import Passes
from edge_sfda.device.crew import ALONE, Crew
from edge_sfda.progress import Progress, silent
from edge_sfda.runs.checkpoint import Checkpoint


@dataclass(frozen=True)
class Workbench:
    device: torch.device
    passes: Passes
    recompute: bool = False
    teacher_file: Path | None = None  # where the teacher waits between uses
    count_written: Callable[[int], None] = lambda size: None  # bytes of a file that will not last
    progress: Progress = silent
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    deadline: Deadline = field(default_factory=Deadline)
    crew: Crew = ALONE

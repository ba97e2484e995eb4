"""Where and how a job computes, as opposed to what."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from edge_sfda.data.batching import MicroBatcher
from edge_sfda.device.distributed import SINGLE_PROCESS, DistributedContext
from edge_sfda.engine.checkpoint import Checkpoint
from edge_sfda.engine.deadline import Deadline
from edge_sfda.progress import Progress, silent


@dataclass(frozen=True)
class RunContext:
    device: torch.device
    micro_batches: MicroBatcher
    recompute: bool = False
    teacher_file: Path | None = None  # where the teacher waits between uses
    count_written: Callable[[int], None] = lambda size: None  # bytes of a file that will not last
    progress: Progress = silent
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    deadline: Deadline = field(default_factory=Deadline)
    world: DistributedContext = SINGLE_PROCESS

"""Putting a memory plan into effect."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from edge_sfda.adaptation.job import Job
from edge_sfda.adaptation.memory_plan import MemoryPlan
from edge_sfda.adaptation.supervisor import Supervisor
from edge_sfda.adaptation.workbench import Workbench
from edge_sfda.adaptation.workload import Workload
from edge_sfda.data.batching import Passes
from edge_sfda.device.allocator import cuda_cap, host_allocator
from edge_sfda.device.threads import sharing_cores
from edge_sfda.progress import Progress
from edge_sfda.runs.workspace import TEACHER_FILE

log = logging.getLogger(__name__)


@contextmanager
def open_bench(
    job: Job, plan: MemoryPlan, workload: Workload[Any], supervisor: Supervisor, progress: Progress
) -> Iterator[Workbench]:
    log.info("%s", plan)
    job.memory_plan, layout = asdict(plan), plan.layout
    supervisor.budget.hold_to(plan.expected_bytes)
    for_gpu = supervisor.budget.left() - workload.runtime_bytes - workload.decoding_bytes
    with (
        supervisor.saving_when_stopped(),
        host_allocator(layout.release),
        cuda_cap(job.device, for_gpu),
        sharing_cores() as follow_load,
    ):

        def between_passes() -> None:
            follow_load()
            supervisor.between_passes()

        yield Workbench(
            job.device,
            Passes(layout.pixels_per_pass * job.crew.size, between_passes),
            layout.recompute,
            job.folder / TEACHER_FILE if layout.park_teacher else None,
            job.count_written,
            progress,
            job.checkpoint,
            supervisor.deadline,
            job.crew,
        )

"""Using only the cores that other programs leave free.

An operator ends when its slowest thread does. A thread that shares its core is often not running, and the others
spin while they wait for it, so beside a camera pipeline two threads can be five times slower than one.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import psutil
import torch

from edge_sfda.progress import Progress

FIRST_LOOK, LATER_LOOKS = 0.15, 1.0  # seconds
TOLERATED_LOAD = 0.35  # of a core that still counts as free


class _Usage(NamedTuple):
    clock: float
    by_others: float  # seconds, on the cores that we may use


@contextmanager
def sharing_cores() -> Iterator[Callable[[], None]]:
    """Sets torch's thread count, which ONNX Runtime is given too. Call what it yields now and then, to follow the load.

    The count never passes the one that was set before, and OMP_NUM_THREADS fixes it.
    """
    most = torch.get_num_threads()
    if most == 1 or os.environ.get("OMP_NUM_THREADS"):
        yield lambda: None
        return
    before = _usage()
    time.sleep(FIRST_LOOK)
    wanted = _free_cores(before, before := _usage(), most)

    def follow_load() -> None:
        nonlocal before, wanted
        if time.monotonic() - before.clock >= LATER_LOOKS:
            earlier, wanted = wanted, _free_cores(before, before := _usage(), most)
            if (wanted - torch.get_num_threads()) * (earlier - torch.get_num_threads()) > 0:  # twice, so not a blip
                _use(wanted)

    try:
        _use(wanted)
        yield follow_load
    finally:
        _use(most)


@contextmanager
def sharing_cores_through(progress: Progress) -> Iterator[Progress]:
    """The same, for a job that reports each piece of its work."""
    with sharing_cores() as follow_load:

        def report(stage: str, done: int, total: int) -> None:
            follow_load()
            progress(stage, done, total)

        yield report


def _use(count: int) -> None:
    if count != torch.get_num_threads():  # setting it empties oneDNN's cache
        torch.set_num_threads(count)


def _free_cores(start: _Usage, end: _Usage, most: int) -> int:
    load = (end.by_others - start.by_others) / (end.clock - start.clock)
    return max(1, min(most, int(len(os.sched_getaffinity(0)) - load + TOLERATED_LOAD)))


def _usage() -> _Usage:
    ours = os.sched_getaffinity(0)
    cores = (times for number, times in enumerate(psutil.cpu_times(percpu=True)) if number in ours)
    busy = sum(each.user + each.nice + each.system + each.irq + each.softirq for each in cores)
    return _Usage(time.monotonic(), busy - time.process_time())

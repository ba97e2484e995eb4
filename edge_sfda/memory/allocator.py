"""Telling the allocators how much to hold on to."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

from edge_sfda.device.memory import resident_bytes

_GLIBC = ctypes.CDLL("libc.so.6")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
USUAL_MMAP_MAX = 65536
TRIM_MARGIN = 50_000_000  # more than a process can touch between two samples of its memory
WORTH_TRIMMING = 8_000_000

Release = Literal["none", "large", "all"]
"""Which freed tensors go back to the system at once. That keeps the peak exact, and costs page faults."""

SETTINGS = {
    "none": {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: 2**31 - 1},
    "large": {M_MMAP_MAX: USUAL_MMAP_MAX, M_MMAP_THRESHOLD: 4 << 20, M_TRIM_THRESHOLD: 128 << 20},
    "all": {M_MMAP_MAX: USUAL_MMAP_MAX, M_MMAP_THRESHOLD: 256 << 10, M_TRIM_THRESHOLD: 4 << 20},
}
# glibc adjusts its own thresholds until one is set, and they end here in a process that uses large tensors.
SETTLED = {M_MMAP_MAX: USUAL_MMAP_MAX, M_MMAP_THRESHOLD: 32 << 20, M_TRIM_THRESHOLD: 64 << 20}


@contextmanager
def host_allocator(release: Release) -> Iterator[None]:
    _configure(SETTINGS[release])
    try:
        yield
    finally:
        _configure(SETTLED)
        release_unused()


def release_unused() -> None:
    gc.collect()  # an objective and its sampler refer to each other
    return_free_pages()


def return_free_pages() -> None:
    _GLIBC.malloc_trim(0)


class Trimmer:
    """Returns the heap's free pages whenever resident memory nears a ceiling, even in the middle of a pass.

    glibc seldom reuses the hole that an aligned tensor leaves, so a heap that keeps its pages grows without a bound.
    """

    def __init__(self, ceiling: int) -> None:
        self.ceiling, self._in_use = ceiling, 0

    def __call__(self, resident: int) -> None:
        self._in_use = min(self._in_use, resident)
        if resident > max(self.ceiling - TRIM_MARGIN, self._in_use + WORTH_TRIMMING):
            return_free_pages()
            self._in_use = resident_bytes()


@contextmanager
def cuda_cap(device: torch.device, limit: int) -> Iterator[None]:
    """Past the limit torch frees its cache, and then fails, instead of taking the camera pipeline's memory."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.set_per_process_memory_fraction(min(1.0, max(0, limit) / torch.cuda.mem_get_info()[1]))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        torch.cuda.empty_cache()


def _configure(settings: dict[int, int]) -> None:
    for parameter, value in settings.items():
        _GLIBC.mallopt(parameter, value)

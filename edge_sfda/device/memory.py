"""Peak memory of a process."""

import threading
from collections.abc import Callable
from contextlib import suppress

import psutil

SAMPLE_SECONDS = 0.005


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


class PeakMemory:
    """Samples resident memory while open. The kernel's own peak would include whatever ran before."""

    def __init__(self, pid: int | None = None) -> None:
        self._process = psutil.Process(pid)
        self.bytes: int = self._process.memory_info().rss
        self.on_sample: Callable[[int], None] = lambda resident: None  # on the sampling thread
        self._closed = threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)

    def __enter__(self) -> "PeakMemory":
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._sampler.join()

    def _sample(self) -> None:
        with suppress(psutil.NoSuchProcess):
            while not self._closed.wait(SAMPLE_SECONDS):
                resident = self._process.memory_info().rss
                self.bytes = max(self.bytes, resident)
                self.on_sample(resident)

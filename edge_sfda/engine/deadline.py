"""The clock behind `--time-budget`."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

FINISHING_SECONDS, FINISHING_SHARE = 4.0, 0.02  # for writing the model and the report, and for ending the process


class OutOfTimeError(Exception):
    """Never reaches a user: a run that is out of time ships the best model so far."""


class Deadline:
    def __init__(self, seconds: float = math.inf) -> None:
        self._end = time.monotonic() + seconds * (1 - FINISHING_SHARE) - FINISHING_SECONDS
        self._kept = self._longest_wait = 0.0
        self._checked: float | None = None

    def left(self) -> float:
        """Work can stop only at a check, so the longest wait for one is held back too."""
        return self._end - time.monotonic() - self._kept - self._longest_wait

    def affords(self, seconds_each: float, wanted: int) -> int:
        return int(max(0, min(wanted, self.left() / max(seconds_each, 1e-9))))

    def check(self) -> None:
        now = time.monotonic()
        self._longest_wait, self._checked = max(self._longest_wait, now - (self._checked or now)), now
        if self.left() <= 0:
            raise OutOfTimeError

    @contextmanager
    def keeping(self, seconds: float) -> Iterator[None]:
        """End the block's time that much earlier, for the sake of what follows it."""
        self._kept, before = self._kept + seconds, self._kept
        try:
            yield
        finally:
            self._kept = before

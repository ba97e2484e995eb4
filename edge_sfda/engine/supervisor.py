"""What happens between passes, the only moments at which a run may be saved, paused or stopped."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from edge_sfda.device.distributed import SINGLE_PROCESS, DistributedContext
from edge_sfda.device.pacing import Pacing
from edge_sfda.durations import parse_duration
from edge_sfda.engine.deadline import Deadline
from edge_sfda.errors import SuspendedError
from edge_sfda.memory.budget import Budget

# By default each save comes after as long again as all the work before it. That bounds the loss, and spares the flash.
FIRST_SAVE, LONGEST_UNSAVED = 20.0, 600.0  # seconds


def parse_interval(interval: str | float | None) -> float | None:
    return None if interval is None else parse_duration(interval, "--checkpoint-every")


class Supervisor:
    def __init__(
        self,
        budget: Budget,
        deadline: Deadline,
        pacing: Pacing,
        save: Callable[[], None],
        save_every: float | None,
        world: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        self.budget, self.deadline, self.pacing = budget, deadline, pacing
        self._save, self._save_every, self._world = save, save_every, world
        self._started = self._saved = time.monotonic()
        self._signal: signal.Signals | None = None

    def between_passes(self) -> None:
        """If one process of a process group must stop, all do."""
        self._world.together(self._pause)

    @contextmanager
    def saving_when_stopped(self) -> Iterator[None]:
        """A first SIGINT or SIGTERM waits until the run is saved, and then reaches its usual handler."""
        usual: dict[int, Any] = {}

        def restore() -> None:
            while usual:
                signal.signal(*usual.popitem())

        def defer(number: int, _frame: object) -> None:
            self._signal = signal.Signals(number)
            restore()

        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    usual[number] = signal.signal(number, defer)
        try:
            yield
        except SuspendedError:
            self._save()
            self._pass_signal_on()
            raise
        finally:
            restore()
        self._pass_signal_on()

    def _pause(self) -> None:
        self._stop_if_due()
        worked = self._saved - self._started
        if time.monotonic() - self._saved >= (self._save_every or min(max(FIRST_SAVE, worked), LONGEST_UNSAVED)):
            self._save()
            self._saved = time.monotonic()
        self.pacing.rest(self._stop_if_due)

    def _pass_signal_on(self) -> None:
        if self._signal:
            signal.raise_signal(self._signal)

    def _stop_if_due(self) -> None:
        if self._signal:
            raise SuspendedError(f"Stopped by {self._signal.name}. Run the same command with --resume to go on.")
        self.budget.check()
        self.deadline.check()

"""Pausing work: while the device is hot, and to leave the camera pipeline its share of the time."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from edge_sfda.device import sensors
from edge_sfda.errors import InputError, SuspendedError

log = logging.getLogger(__name__)

COOLING = 10.0  # degrees, before work goes on
LONGEST_COOLING = 1800.0  # seconds
NAP = 0.25


@dataclass
class Pacing:
    duty_cycle: float = 1.0
    max_temperature: float = sensors.HOTTEST
    paused_seconds: float = 0.0
    _working_since: float | None = None

    def __post_init__(self) -> None:
        if not 0 < self.duty_cycle <= 1:
            raise InputError(f"--duty-cycle must be above 0 and at most 1, not {self.duty_cycle}.")
        if not self.max_temperature >= 30:
            raise InputError(f"--max-temperature must be at least 30 °C, not {self.max_temperature}.")

    def rest(self, meanwhile: Callable[[], None]) -> None:
        """Call between pieces of work. `meanwhile` may end a pause by raising."""
        if self.duty_cycle < 1 and torch.cuda.is_initialized():
            torch.cuda.synchronize()  # or the pause would overlap work that is still queued
        start = time.monotonic()
        until = start + (start - (self._working_since or start)) * (1 / self.duty_cycle - 1)
        if hot := (celsius := sensors.celsius() or 0) >= self.max_temperature:
            log.warning("Pausing: the device is at %.0f °C.", celsius)
        try:
            while hot or time.monotonic() < until:
                meanwhile()
                time.sleep(NAP if hot else min(NAP, max(0, until - time.monotonic())))
                if hot and not (hot := (celsius := sensors.celsius() or 0) > self.max_temperature - COOLING):
                    log.info("Going on at %.0f °C.", celsius)
                if hot and time.monotonic() - start > LONGEST_COOLING:
                    raise SuspendedError(
                        f"Stopped because the device stays at {celsius:.0f} °C. Use --resume when it is cooler."
                    )
        finally:
            self._working_since = time.monotonic()
            self.paused_seconds += self._working_since - start

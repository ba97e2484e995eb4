"""Progress and log lines, always on standard error."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from edge_sfda.progress import Progress

SECONDS_BETWEEN_LINES = 30


def is_follower() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK", "0") != "0"


@contextmanager
def terminal() -> Iterator[Progress]:
    with _bar() if sys.stderr.isatty() and not is_follower() else _lines() as progress:
        handler = logging.StreamHandler()  # made now, because the bar swaps sys.stderr to stay below other lines
        loggers = [logging.getLogger(name) for name in ("edge_sfda", "edge_sfda_export", "edge_sfda_cli")]
        for logger in loggers:
            logger.setLevel(logging.ERROR if is_follower() else logging.INFO)
            logger.addHandler(handler)
        try:
            yield progress
        finally:
            for logger in loggers:
                logger.removeHandler(handler)


@contextmanager
def _bar() -> Iterator[Progress]:
    from rich import progress as rich
    from rich.console import Console

    columns = (
        rich.SpinnerColumn(),
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.MofNCompleteColumn(),
        rich.TimeRemainingColumn(),
        rich.TextColumn("left"),
    )
    with rich.Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
        speed_estimate_period=300,
    ) as bar:
        task = bar.add_task("Starting", total=None)

        def show(stage: str, done: int, total: int) -> None:
            if done == 0:
                bar.reset(task, total=total)
            bar.update(task, description=stage, completed=done, total=total)

        yield show


@contextmanager
def _lines() -> Iterator[Progress]:
    """For log files: a line when a stage starts, and then now and again."""
    started: dict[str, float] = {}
    printed = 0.0

    def show(stage: str, done: int, total: int) -> None:
        nonlocal printed
        now = time.monotonic()
        if done == 0 or stage not in started:
            started[stage] = printed = now
            print(f"{stage} ...", file=sys.stderr)
        elif now - printed >= SECONDS_BETWEEN_LINES:
            printed = now
            left = timedelta(seconds=round((now - started[stage]) * (total - done) / done))
            print(f"{stage}: {done}/{total}, {left} left", file=sys.stderr)

    yield show

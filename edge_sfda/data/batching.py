"""Cutting streams into batches, and batches into passes that fit in memory."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from typing import TypeVar

from torch import Tensor

from edge_sfda.structures import size_of

T = TypeVar("T")

# Activations grow with pixels. A CPU gains nothing from larger passes; a GPU saves launches.
PIXELS_PER_PASS = {"cpu": 300_000, "cuda": 1_200_000}


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


@dataclass(frozen=True)
class MicroBatcher:
    pixels: int  # at most, unless one image has more
    before_each: Callable[[], None] = lambda: None  # where a job may be stopped
    images: int | None = None  # where a method needs that many together, whatever their sizes

    def __call__(self, items: Iterable[T], image_of: Callable[[T], Tensor]) -> Iterator[list[T]]:
        """Runs of items, in order, whose images share a size: padding would change what a network sees."""
        by_size = (
            part
            for (height, width), run in groupby(items, lambda item: size_of(image_of(item)))
            for part in batched(run, max(1, self.pixels // (height * width)))
        )
        for part in batched(items, self.images) if self.images else by_size:
            self.before_each()
            yield part

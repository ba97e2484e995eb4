"""The processes that train one model together under torchrun. Alone, each method here does the plain thing.

All of them must call the same methods in the same order.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from edge_sfda.errors import EdgeSfdaError

T = TypeVar("T")


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Only the leader touches the workspace."""
        return self.rank == 0

    def share(self, items: Sequence[T]) -> list[T]:
        """This process's part. The parts follow one another in the order of the ranks, and may be empty."""
        return list(items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size])

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def total(self, values: Tensor) -> Tensor:
        """Summed over the processes, without a gradient."""
        values = values.detach()
        if self.size > 1:
            distributed.all_reduce(values := values.clone())
        return values

    def together(self, work: Callable[[], T]) -> list[T]:
        """Every process's result. A failure that a user can act on is raised in all, or the others would wait."""
        if self.size == 1:
            return [work()]
        outcome: T | EdgeSfdaError | OSError
        try:
            outcome = work()
        except (EdgeSfdaError, OSError) as error:
            outcome = error
        results = []
        for each in self.gather(outcome):
            if isinstance(each, EdgeSfdaError | OSError):
                raise each
            results.append(each)
        return results

    def by_leader(self, work: Callable[[], T]) -> T:
        results: list[Any] = self.together(lambda: work() if self.leads else None)
        return results[0]


SINGLE_PROCESS = DistributedContext()


@contextmanager
def joined_world(device: torch.device) -> Iterator[DistributedContext]:
    """Each process takes the GPU of its local rank."""
    if not (distributed.is_available() and distributed.is_torchelastic_launched()):
        yield SINGLE_PROCESS
        return
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if ours := not distributed.is_initialized():
        distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield DistributedContext(distributed.get_rank(), distributed.get_world_size())
    finally:
        if ours:
            distributed.destroy_process_group()

"""Keeping weights in a file between their uses."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from edge_sfda.files import save_tensors


class DiskOffload:
    """Suits a teacher that labels now and then, and moves once an epoch. Without a file it does nothing."""

    def __init__(self, tensors: Sequence[Tensor], file: Path | None, on_write: Callable[[int], None]) -> None:
        self.tensors, self.file, self.on_write = tensors, file, on_write

    def park(self, changed: bool) -> None:
        if not self.file:
            return
        if changed:
            save_tensors(self.file, [tensor.detach() for tensor in self.tensors])
            self.on_write(self.file.stat().st_size)
        for tensor in self.tensors:
            tensor.data = tensor.new_empty(0)

    def fetch(self) -> None:
        if self.file:
            for tensor, value in zip(self.tensors, self._stored(), strict=True):
                tensor.data = value.to(tensor.device)

    def values(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Those tensors, with any that are parked now mapped from the file."""
        if not self.file or all(tensor.numel() for tensor in self.tensors):
            return list(tensors)
        stored = dict(zip(self.tensors, self._stored(), strict=True))
        return [stored.get(tensor, tensor) for tensor in tensors]

    def _stored(self) -> list[Tensor]:
        assert self.file
        return torch.load(self.file, map_location="cpu", weights_only=True, mmap=True)

    @contextmanager
    def parked(self) -> Iterator[None]:
        """The weights are back when it ends, however it ends."""
        self.park(changed=True)
        try:
            yield
        finally:
            self.fetch()
            if self.file:
                self.file.unlink()

    @contextmanager
    def borrowed(self, to_change: bool = False) -> Iterator[None]:
        self.fetch()
        yield
        self.park(to_change)

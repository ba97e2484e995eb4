"""The state from which a stopped or killed run goes on."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from edge_sfda.device.distributed import SINGLE_PROCESS, DistributedContext
from edge_sfda.errors import CannotResumeError, InputError
from edge_sfda.files import save_tensors
from edge_sfda.runs.workspace import CHECKPOINT_FILE
from edge_sfda.structures import State

FORMAT_VERSION = 1


class Checkpoint:
    """Named sections of plain containers and tensors. Each part of a job says how to get its own."""

    def __init__(self, folder: Path | None = None, world: DistributedContext = SINGLE_PROCESS) -> None:
        self.path, self._world = folder / CHECKPOINT_FILE if folder else None, world
        self._sources: dict[str, Callable[[], State | None]] = {}

    def read(self, section: str) -> State | None:
        """Mapped from the file, so only what is touched takes memory, and only while it is held."""
        return self._world.by_leader(lambda: self._stored().get(section))

    def track(self, section: str, source: Callable[[], State | None]) -> None:
        self._sources[section] = source

    @torch.no_grad()
    def keep_tensors(
        self, section: str, tensors: Sequence[Tensor], values: Callable[[], list[Tensor]] | None = None
    ) -> None:
        """Fill them with their saved values, if there are any, and track them. `values` is for those kept elsewhere."""
        if saved := self.read(section):
            for own, value in zip(tensors, saved["tensors"], strict=True):
                own.copy_(value)
        self.track(section, lambda: {"tensors": [own.detach() for own in (values() if values else tensors)]})

    def drop(self, *sections: str) -> None:
        self._sources |= dict.fromkeys(sections, lambda: None)

    def size(self) -> int:
        return self.path.stat().st_size if self.path and self.path.exists() else 0

    @property
    def tracks_anything(self) -> bool:
        return bool(self._sources)

    def discard(self) -> None:
        assert self.path
        self.path.unlink(missing_ok=True)

    def write(self, more: dict[str, State]) -> None:
        """Sections that a resumed run has not reached yet are kept."""
        assert self.path
        tracked = {section: source() for section, source in self._sources.items()}
        save_tensors(self.path, self._stored() | tracked | more | {"format": {"version": FORMAT_VERSION}})

    def _stored(self) -> dict[str, State]:
        if not (self.path and self.path.exists()):
            return {}
        try:
            stored = torch.load(self.path, map_location="cpu", weights_only=True, mmap=True)
            version = stored["format"]["version"]
        except Exception as error:  # a damaged file can make the reader raise nearly anything
            raise InputError(f"{self.path} is damaged.") from error
        if version != FORMAT_VERSION:
            cause = f"its checkpoint has format version {version}, and this release of edge-sfda reads {FORMAT_VERSION}"
            raise CannotResumeError(self.path.parent, cause)
        return stored

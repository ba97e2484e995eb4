"""Dealing shuffled batches, a small group of frames at a time, from any step of any epoch."""

from collections.abc import Callable
from dataclasses import replace

import torch

from edge_sfda.data.augment.mosaic import Mosaic
from edge_sfda.data.augment.photometric import to_float
from edge_sfda.structures import Example, Instances, State, Target, size_of

Prepare = Callable[[list[int], int], list[Example]]
"""From frame numbers and the epoch to examples with stored images. Unreadable frames are left out."""


class BatchSampler:
    def __init__(
        self, frames: int, batch_size: int, batches_per_group: int, prepare: Prepare, mosaic: Mosaic | None
    ) -> None:
        self.batch_size, self.batches_per_group = batch_size, batches_per_group
        self.prepare, self.mosaic = prepare, mosaic
        self.order = torch.arange(frames)
        self.group: list[Example] = []
        self.place: tuple[int, int] | None = None  # the group's epoch and number

    def batch(self, epoch: int, index: int) -> list[Example]:
        """Examples with float images. Only an unreadable frame or the end of an epoch shortens it."""
        if index == 0:
            self.order = torch.randperm(len(self.order))
        number, offset = divmod(index, self.batches_per_group)
        if self.place != (epoch, number):
            self.group, self.place = [], None
            frames = self.order.split(self.batch_size * self.batches_per_group)[number].tolist()
            self.group, self.place = self.prepare(frames, epoch), (epoch, number)
        due = self.group[offset * self.batch_size :][: self.batch_size]
        if self.mosaic and due:
            drawn = self.mosaic.draw(self.group, len(due))
            return sorted(drawn, key=lambda example: size_of(example.image))  # one size can share a pass
        return [replace(example, image=to_float(example.image)) for example in due]

    def state(self) -> State:
        group = [(each.image, vars(each.target), _fields(each.instances)) for each in self.group]
        return {"order": self.order, "place": self.place, "group": group}

    def restore(self, state: State, device: torch.device) -> None:
        self.order, self.place = state["order"], state["place"]
        self.group = [
            Example(image.to(device), Target(**target), Instances(**nodes).to(device) if nodes is not None else None)
            for image, target, nodes in state["group"]
        ]


def _fields(instances: Instances | None) -> State | None:
    return None if instances is None else vars(instances)

"""Steps 1 and 2: choosing the graphs' nodes among a batch's sites."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from edge_sfda.device.distributed import DistributedContext
from edge_sfda.structures import Sites

PER_LEVEL, OBJECTS_PER_BACKGROUND, MOST_NODES = 100, 8, 600
OBJECT_ABOVE = 0.5
BACKGROUND_BELOW = 0.05  # for the best class, and so for every class

Pick = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Nodes:
    features: Tensor  # (n, D)
    labels: Tensor  # (n,) on the CPU

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor) -> "Nodes":
        return Nodes(self.features[rows], self.labels[rows])


def strided(rows: Tensor) -> Tensor:
    return rows[:: max(1, len(rows) // PER_LEVEL)]


def at_random(rows: Tensor) -> Tensor:
    return rows[torch.randperm(len(rows))[:PER_LEVEL]]


def evenly(rows: Tensor, count: int) -> Tensor:
    count = min(count, len(rows))
    return rows[(2 * torch.arange(count) + 1) * len(rows) // max(1, 2 * count)]


def draw_nodes(sites: Sites, pick: Pick, world: DistributedContext, counted: bool = True) -> Nodes:
    """From the sites of all processes, but for those that are not `counted`. Each process gets the same nodes."""
    own = len(sites.scores) * counted
    parts = world.gather(torch.stack([sites.levels, sites.labels, sites.scores])[:, :own])
    levels, labels, scores = torch.cat(parts, 1)
    chosen = [torch.zeros(0, dtype=torch.int64)]
    for level in levels.unique():
        objects = pick(((levels == level) & (scores > OBJECT_ABOVE)).nonzero()[:, 0])
        background = ((levels == level) & (scores < BACKGROUND_BELOW)).nonzero()[:, 0]
        chosen += [objects, evenly(background, len(objects) // OBJECTS_PER_BACKGROUND)]
    rows = evenly(torch.cat(chosen), MOST_NODES)

    local = rows - sum(part.shape[1] for part in parts[: world.rank])
    is_own = (local >= 0) & (local < own)
    features = sites.features.new_zeros(len(rows), sites.features.shape[1])
    features[is_own] = sites.features[local[is_own]]
    # Only this process can pass a gradient back from its nodes, and the processes' gradients are averaged.
    features = world.total(features) + world.size * (features - features.detach())
    return Nodes(features, (labels[rows] * (scores[rows] > OBJECT_ABOVE)).long())


def dealt_in_two(nodes: Nodes) -> tuple[Nodes, Nodes]:
    """Each class's nodes in turn, for when the other domain has none."""
    order = nodes.labels.argsort(stable=True)
    return nodes[order[0::2]], nodes[order[1::2]]

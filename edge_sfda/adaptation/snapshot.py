"""The teacher from halfway through a run, for the gate to fall back on."""

import torch

from edge_sfda.models.interface import Weights
from edge_sfda.models.model import Model
from edge_sfda.structures import State


class Snapshot:
    """It holds only the change from the source, which is small enough for half precision."""

    def __init__(self, source: Model) -> None:
        self.source = source
        self.changes: State = {}

    @torch.no_grad()
    def take(self, weights: Weights) -> None:
        start = self.source.tensors()
        self.changes = {
            key: (own - start[key]).to("cpu", torch.bfloat16)
            for key, own in weights.items()
            if not torch.equal(own, start[key].to(own))
        }

    def model(self) -> Model | None:
        start = self.source.tensors()
        weights = {key: start[key] + change.to(start[key]) for key, change in self.changes.items()}
        return self.source.changed(weights) if weights else None

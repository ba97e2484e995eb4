"""How long and how fast to learn, and the optimizer for that."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from edge_sfda.errors import InputError

MOMENTUM = 0.9
# NVIDIA's 2.5.0a0, for JetPack 6, predates a fix to the fused steps for channels-last tensors. None lets torch choose.
FUSED = True if torch.__version__ >= "2.5.0" else None
TYPICAL_SIZE_RANGE = (0.005, 0.3)  # so that zero biases move, and norm scales of one do not race


@dataclass(frozen=True)
class Schedule:
    epochs: int
    batch_size: int
    optimizer: Literal["sgd", "adamw"]
    rate: float
    relative: bool = False  # the rate is a share of each tensor's typical size, which evens out a fresh network
    weight_decay: float = 1e-4
    warm_up: float = 0.0  # share of the run over which the rate rises from zero
    cool_down: float = 0.0  # share of the run over which it falls to zero
    clip: float = 10.0  # on the gradient's norm

    def __post_init__(self) -> None:
        for option, count in (("--epochs", self.epochs), ("--batch-size", self.batch_size)):
            if count < 1:
                raise InputError(f"{option} must be at least 1, not {count}.")

    def steps(self, examples_per_epoch: int) -> int:
        return self.epochs * math.ceil(examples_per_epoch / self.batch_size)

    def rate_at(self, step: int, steps: int) -> float:
        """`step` counts from 1."""
        rising = step / max(1.0, self.warm_up * steps)
        falling = (steps - step + 1) / max(1.0, self.cool_down * steps)
        return self.rate * min(1.0, rising, falling)


def make_optimizer(
    parameters: list[nn.Parameter], schedule: Schedule, factors: Mapping[nn.Parameter, float]
) -> torch.optim.Optimizer:
    by_factor = defaultdict(list)
    for parameter in parameters:
        size = _typical_size(parameter) if schedule.relative else 1.0
        by_factor[size * factors.get(parameter, 1.0)].append(parameter)
    groups = [{"params": members, "factor": factor} for factor, members in by_factor.items()]
    if schedule.optimizer == "adamw":
        return torch.optim.AdamW(groups, schedule.rate, weight_decay=schedule.weight_decay, fused=FUSED)
    optimizer = torch.optim.SGD(groups, schedule.rate, MOMENTUM, weight_decay=schedule.weight_decay, fused=FUSED)
    # Fused SGD leaves its momentum uninitialised when the loss scaler skips the first step.
    for parameter in parameters:
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def _typical_size(parameter: nn.Parameter) -> float:
    """Its root mean square, to the nearest power of two, so that there are few groups to step."""
    size = parameter.detach().square().mean().sqrt().clamp(*TYPICAL_SIZE_RANGE)
    return 2.0 ** round(math.log2(size))

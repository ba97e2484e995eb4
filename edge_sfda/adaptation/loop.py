"""The one training loop."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, Protocol

import torch
from torch import Tensor, nn

from edge_sfda.data.batching import batched, passes
from edge_sfda.errors import DivergedError, InputError
from edge_sfda.progress import Progress
from edge_sfda.structures import Example

MOMENTUM = 0.9
# Low enough that the first half-precision steps are not all skipped while the scale settles.
INITIAL_LOSS_SCALE = 256.0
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
    room: int = 1  # times the usual pixels in one pass; live norms need several images at once
    clip: float = 10.0  # on the gradient's norm

    def __post_init__(self) -> None:
        if self.epochs < 1:
            raise InputError(f"--epochs must be at least 1, not {self.epochs}.")

    def steps(self, examples_per_epoch: int) -> int:
        return self.epochs * math.ceil(examples_per_epoch / self.batch_size)

    def rate_at(self, step: int, steps: int) -> float:
        """`step` counts from 1."""
        rising = step / max(1.0, self.warm_up * steps)
        falling = (steps - step + 1) / max(1.0, self.cool_down * steps)
        return self.rate * min(1.0, rising, falling)


class Objective(Protocol):
    """What is being learnt, and from what."""

    examples_per_epoch: int

    def parameters(self) -> list[nn.Parameter]: ...

    def examples(self) -> Iterable[Example]:
        """One epoch, in a new order."""

    def losses(self, batch: list[Example]) -> dict[str, Tensor]: ...

    def after_step(self) -> None: ...

    def after_epoch(self) -> None: ...


@dataclass
class History:
    images_trained: int = 0
    epoch_losses: list[dict[str, float]] = field(default_factory=list)


def fit(objective: Objective, schedule: Schedule, progress: Progress) -> History:
    parameters = objective.parameters()
    optimizer = _optimizer(parameters, schedule)
    scaler = torch.GradScaler("cuda", INITIAL_LOSS_SCALE, enabled=parameters[0].is_cuda)
    steps = schedule.steps(objective.examples_per_epoch)
    history, step = History(), 0

    progress("Training", 0, steps)
    for _ in range(schedule.epochs):
        totals: Counter[str] = Counter()
        first_step = step
        for batch in batched(objective.examples(), schedule.batch_size):
            step += 1
            for group in optimizer.param_groups:
                group["lr"] = group["factor"] * schedule.rate_at(step, steps)
            for part in passes(batch, lambda example: example.image, schedule.room):
                losses = objective.losses(part)
                shares = torch.stack(list(losses.values())) * (len(part) / len(batch))
                scaler.scale(shares.sum()).backward()
                values = dict(zip(losses, shares.tolist(), strict=True))
                _require_finite(values, step)
                totals.update(values)

            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(parameters, schedule.clip, foreach=True)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            objective.after_step()

            history.images_trained += len(batch)
            progress("Training", step, steps)
        objective.after_epoch()
        history.epoch_losses.append({name: total / (step - first_step) for name, total in totals.items()})
    progress("Training", steps, steps)  # skipped frames shorten an epoch
    return history


def _optimizer(parameters: list[nn.Parameter], schedule: Schedule) -> torch.optim.Optimizer:
    by_factor = defaultdict(list)
    for parameter in parameters:
        by_factor[_typical_size(parameter) if schedule.relative else 1.0].append(parameter)
    groups = [{"params": members, "factor": factor} for factor, members in by_factor.items()]
    if schedule.optimizer == "adamw":
        return torch.optim.AdamW(groups, schedule.rate, weight_decay=schedule.weight_decay, fused=True)
    optimizer = torch.optim.SGD(groups, schedule.rate, MOMENTUM, weight_decay=schedule.weight_decay, fused=True)
    # Fused SGD leaves its momentum uninitialised when the loss scaler skips the first step.
    for parameter in parameters:
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def _typical_size(parameter: nn.Parameter) -> float:
    """Its root mean square, to the nearest power of two, so that there are few groups to step."""
    size = parameter.detach().square().mean().sqrt().clamp(*TYPICAL_SIZE_RANGE)
    return 2.0 ** round(math.log2(size))


def _require_finite(losses: dict[str, float], step: int) -> None:
    for name, value in losses.items():
        if not math.isfinite(value):
            raise DivergedError(
                f"Training diverged: the {name} loss is {value} at step {step}. No model was saved. "
                "Check that --arch and --min-size match the model, and that the frames show its kind of scene."
            )

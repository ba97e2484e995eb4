"""The one training loop."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from edge_sfda.device.distributed import DistributedContext
from edge_sfda.engine.context import RunContext
from edge_sfda.engine.deadline import OutOfTimeError
from edge_sfda.engine.schedule import Schedule, make_optimizer
from edge_sfda.errors import DivergedError
from edge_sfda.structures import Example

# Low enough that the first half-precision steps are not all skipped while the scale settles.
INITIAL_LOSS_SCALE = 256.0
# Clipping keeps a diverging run finite, but its loss grows by thousands. The median passes over one bad batch.
EXPLOSION, RECENT_STEPS = 100, 5
DIVERGED_ADVICE = (
    "No model was saved. Check that --arch and --min-size match the model, that the frames show its kind of scene, "
    "and that the learning rate is not too high."
)


class Objective(Protocol):
    """What is being learnt, and from what."""

    examples_per_epoch: int

    def parameters(self) -> list[nn.Parameter]: ...

    def batch(self, epoch: int, index: int) -> list[Example]:
        """Asked for in order. It is empty if all its frames were unreadable."""

    def losses(self, batch: list[Example]) -> dict[str, Tensor]: ...

    def after_step(self, steps: int) -> None:
        """`steps` is the length of the whole run, as it is planned now."""

    def after_epoch(self) -> None: ...


@dataclass
class History:
    steps: int = 0
    images_trained: int = 0
    epoch_losses: list[dict[str, float]] = field(default_factory=list)
    steps_cut: int = 0  # by the time budget
    first_loss: float = 0.0
    relations: dict[str, list[list[float]]] = field(default_factory=dict)  # of the last step, for the report

    def add_step(self, epoch: int, index: int, images: int, losses: Mapping[str, float]) -> None:
        self.steps += 1
        self.images_trained += images
        self.first_loss = self.first_loss or sum(losses.values())
        if epoch == len(self.epoch_losses):
            self.epoch_losses.append({})
        means = self.epoch_losses[epoch]
        for name in {**means, **losses}:
            means[name] = (means.get(name, 0.0) * index + losses.get(name, 0.0)) / (index + 1)

    def remarks(self) -> list[str]:
        planned = self.steps + self.steps_cut
        return [f"To end in time, training took {self.steps} of its {planned} steps."] if self.steps_cut else []


class _Network(nn.Module):
    """An objective in the form that DistributedDataParallel wraps."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.learnt, self.forward = nn.ParameterList(objective.parameters()), objective.losses


def fit(
    objective: Objective,
    schedule: Schedule,
    context: RunContext,
    rate_factors: Mapping[nn.Parameter, float] | None = None,
    penalties: Callable[[float], Iterable[dict[str, Tensor]]] = lambda loss: (),
) -> History:
    """It can be stopped before any pass. The checkpoint then holds the state from the start of that step.

    `penalties` is given each step's loss, and adds losses that need passes of their own.
    """
    parameters, checkpoint = objective.parameters(), context.checkpoint
    optimizer = make_optimizer(parameters, schedule, rate_factors or {})
    scaler = torch.GradScaler("cuda", INITIAL_LOSS_SCALE, enabled=parameters[0].is_cuda)
    steps = planned = schedule.steps(objective.examples_per_epoch)
    steps_per_epoch = steps // schedule.epochs
    history, rng = History(), torch.get_rng_state()

    checkpoint.keep_tensors("student", parameters)
    if saved := checkpoint.read("loop"):
        optimizer.load_state_dict(saved["optimizer"])
        scaler.load_state_dict(saved["scaler"])
        history, rng = History(**saved["history"]), saved["dice"].clone()
        torch.set_rng_state(rng)
    checkpoint.track(
        "loop",
        lambda: {
            "optimizer": optimizer.state_dict(),
            "scaler": scaler.state_dict(),
            "history": asdict(history),
            "dice": rng,
        },
    )

    losses: Callable[[list[Example]], dict[str, Tensor]] = objective.losses
    unshared: Callable[[], AbstractContextManager[None]] = nullcontext
    if context.world.size > 1:
        # A method may skip some of its layers on a batch.
        losses = parallel = DistributedDataParallel(_Network(objective), find_unused_parameters=True)
        unshared = parallel.no_sync

    recent: deque[float] = deque(maxlen=RECENT_STEPS)

    def take_step(step: int) -> None:
        epoch, index = divmod(step - 1, steps_per_epoch)
        totals: Counter[str] = Counter()
        if batch := objective.batch(epoch, index):
            for part in context.micro_batches(batch, lambda example: example.image):
                with nullcontext() if part[-1] is batch[-1] else unshared():  # gradients cross once a step
                    totals.update(_add_gradients(losses(part), len(part) / len(batch), scaler, context.world))
                _require_finite(totals, step)
            for penalty in penalties(sum(totals.values())):
                totals.update(_add_gradients(penalty, 1.0, scaler, context.world))
                _require_finite(totals, step)
            for group in optimizer.param_groups:
                group["lr"] = group["factor"] * schedule.rate_at(step, steps)
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(parameters, schedule.clip, foreach=True)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            objective.after_step(steps)
        if index == steps_per_epoch - 1:
            objective.after_epoch()
        history.add_step(epoch, index, len(batch), totals)
        recent.append(sum(totals.values()))
        if len(recent) > RECENT_STEPS // 2 and median(recent) > EXPLOSION * max(1.0, history.first_loss):
            growth = f"the loss grew from {history.first_loss:.3g} to {median(recent):.3g} by step {step}"
            raise DivergedError(f"Training diverged: {growth}. {DIVERGED_ADVICE}")

    first_step, started = history.steps, time.monotonic()
    context.progress("Training", 0, steps - first_step)
    with suppress(OutOfTimeError):
        while history.steps < steps:
            take_step(history.steps + 1)
            rng, done = torch.get_rng_state(), history.steps - first_step
            # Under a time budget the schedule shrinks to what is affordable, so that it still cools down.
            steps = history.steps + context.deadline.affords(
                (time.monotonic() - started) / done, planned - history.steps
            )
            context.progress("Training", done, steps - first_step)
    if history.steps % steps_per_epoch:
        objective.after_epoch()
    history.steps_cut = planned - history.steps
    checkpoint.drop("student", "loop")
    return history


def _add_gradients(
    losses: dict[str, Tensor], share: float, scaler: torch.GradScaler, world: DistributedContext
) -> dict[str, float]:
    shares = torch.stack(list(losses.values())) * share
    scaler.scale(shares.sum()).backward()
    return dict(zip(losses, (world.total(shares) / world.size).tolist(), strict=True))


def _require_finite(losses: Mapping[str, float], step: int) -> None:
    for name, value in losses.items():
        if not math.isfinite(value):
            raise DivergedError(f"Training diverged: the {name} loss is {value} at step {step}. {DIVERGED_ADVICE}")

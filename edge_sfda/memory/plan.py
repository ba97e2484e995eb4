"""Choosing the fastest way to run that fits the memory budget."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

from edge_sfda.errors import DoesNotFitError
from edge_sfda.memory.budget import Budget, gigabytes
from edge_sfda.memory.workload import Layout, Workload
from edge_sfda.structures import State

FLOOR_JITTER = 25_000_000  # bytes by which the floor may differ in the next process
# A run is held to its plan by trimming its heap, which takes a fifth of its time when the fit is tight.
HEAP_ROOM = 0.35  # of its need, where the budget allows


@dataclass(frozen=True)
class MemoryPlan:
    budget_bytes: int
    expected_bytes: int
    layout: Layout
    compromises: tuple[str, ...]

    def __str__(self) -> str:
        levers = [f"passes of up to {self.layout.pixels_per_pass:,} pixels"]
        levers += ["activations recomputed"] * self.layout.recompute
        levers += [f"{self.layout.release} freed blocks released"] * (self.layout.release != "none")
        levers += ["the teacher kept on disk"] * self.layout.park_teacher
        changes = f" To fit, the recipe is changed: {', '.join(self.compromises)}." if self.compromises else ""
        return (
            f"Memory plan: up to {gigabytes(self.expected_bytes)} of {gigabytes(self.budget_bytes)}, "
            f"with {', '.join(levers)}.{changes}"
        )


def choose_plan(workload: Workload[Any], budget: Budget, earlier: State | None = None) -> MemoryPlan:
    """A resumed run keeps the `earlier` plan's recipe, and its layout too while that fits."""
    choices = [
        (changes, layout) for changes, recipe in workload.variants.items() for layout in workload.layouts(recipe)
    ]
    if earlier:
        # Only more processes than before can rule the earlier recipe out.
        choices = [choice for choice in choices if choice[0] == earlier["compromises"]] or choices
        choices.sort(key=lambda choice: choice[1] != Layout(**earlier["layout"]))
    plans = []
    with closing(workload.probe):
        for changes, layout in choices:  # in turn, because a layout may need a probe of its own
            need = workload.need(workload.variants[changes], layout)
            expected = max(budget.floor + need, budget.peak.bytes)
            if expected <= budget.limit:
                room = HEAP_ROOM * (expected - budget.floor) * (layout.release == "none")
                return MemoryPlan(budget.limit, min(budget.limit, expected + int(room)), layout, changes)
            plans.append(MemoryPlan(budget.limit, expected, layout, changes))
    smallest = min(plan.expected_bytes for plan in plans)
    whole = min((plan.expected_bytes for plan in plans if not plan.compromises), default=0)
    shortage = (
        f"--memory-budget {gigabytes(budget.limit)} is too small"
        if budget.limit == budget.asked
        else f"Only {gigabytes(budget.limit)} of memory can safely be taken now, which is too little"
    )
    unchanged = f", and {gigabytes(whole + FLOOR_JITTER)} leaves the recipe unchanged" if whole > smallest else ""
    raise DoesNotFitError(
        f"{shortage} for this model and these frames. The smallest budget that would do is "
        f"{gigabytes(smallest + FLOOR_JITTER)}{unchanged}.",
        smallest_budget_bytes=smallest + FLOOR_JITTER,
    )

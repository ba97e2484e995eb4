"""Choosing the fastest way to run that fits the memory budget."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from edge_sfda.adaptation import gate
from edge_sfda.adaptation.memory_need import Layout, Workload
from edge_sfda.adaptation.recipes import Recipe
from edge_sfda.data.batching import PIXELS_PER_PASS
from edge_sfda.device.allocator import Release
from edge_sfda.device.budget import Budget, gigabytes
from edge_sfda.errors import DoesNotFitError
from edge_sfda.structures import State

FLOOR_JITTER = 10_000_000  # bytes by which the floor may differ in the next process


def _less_zoom(recipe: Recipe) -> Recipe:
    most = max(view.zoom for view in gate.VIEWS)  # the gate's own views would be the peak
    views = tuple(replace(view, zoom=min(view.zoom, most)) for view in recipe.labelling.views)
    return replace(recipe, labelling=replace(recipe.labelling, views=views))


# The levers that change the result, mildest first.
COMPROMISES: dict[str, Callable[[Recipe], Recipe]] = {
    "smaller teacher zoom": _less_zoom,
    "mosaics from fewer frames": lambda recipe: replace(recipe, batches_ahead=1) if recipe.mosaic else recipe,
    "stem and heads frozen": lambda recipe: replace(recipe, frozen=("stem", "heads")),
}


@dataclass(frozen=True)
class MemoryPlan:
    budget_bytes: int
    expected_bytes: int
    layout: Layout
    compromises: tuple[str, ...]

    def applied_to(self, recipe: Recipe) -> Recipe:
        return _compromised(recipe, self.compromises)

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


def choose_plan(workload: Workload, recipe: Recipe, budget: Budget, earlier: State | None = None) -> MemoryPlan:
    """A resumed run keeps the `earlier` plan's recipe, and its layout too while that fits."""
    plans = list(_plans(workload, recipe, budget))
    if earlier:
        plans = [plan for plan in plans if plan.compromises == earlier["compromises"]]
        plans.sort(key=lambda plan: plan.layout != Layout(**earlier["layout"]))
    if fitting := [plan for plan in plans if plan.expected_bytes <= budget.limit]:
        return fitting[0]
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


def _plans(workload: Workload, recipe: Recipe, budget: Budget) -> Iterator[MemoryPlan]:
    """Best first: every layout of the true recipe, then of each set of compromises, from the mildest up."""
    choices: list[tuple[str, ...]] = [()]
    for name in COMPROMISES:
        choices += [(*taken, name) for taken in choices]
    for taken in choices:
        changed = _compromised(recipe, taken)
        for layout in _layouts(workload, changed):
            expected = max(budget.floor + workload.need(changed, layout), budget.peak.bytes)
            yield MemoryPlan(budget.limit, expected, layout, taken)


def _compromised(recipe: Recipe, names: tuple[str, ...]) -> Recipe:
    for name in names:
        recipe = COMPROMISES[name](recipe)
    return recipe


def _layouts(workload: Workload, recipe: Recipe) -> Iterator[Layout]:
    """Fastest first."""
    # Releasing costs a GPU run nothing, because its tensors are elsewhere.
    releases: tuple[Release, ...] = ("all",) if workload.device.type == "cuda" else ("none", "large", "all")
    pixels = PIXELS_PER_PASS[workload.device.type]
    while pixels >= 2 * workload.pixels:
        yield Layout(pixels, recompute=False, release=releases[0])
        pixels //= 2
    for release in releases:
        for recompute in (False, True):
            yield Layout(workload.pixels, recompute, release)
    if not recipe.gating and recipe.averaging.per_run == 1:  # last, because it writes the teacher every epoch
        yield Layout(workload.pixels, recompute=True, release="all", park_teacher=True)

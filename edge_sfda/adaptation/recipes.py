"""A recipe is data: which methods run, and with what settings. docs/recipes.md gives the reasons."""

from dataclasses import dataclass, replace
from typing import Literal

from edge_sfda.data.augment.mosaic import Mosaic
from edge_sfda.engine.schedule import Schedule
from edge_sfda.errors import InputError
from edge_sfda.methods.pseudo_labels import Labelling
from edge_sfda.methods.relation_graph import GraphSettings
from edge_sfda.methods.views import PLAIN, View
from edge_sfda.methods.weight_average import Averaging
from edge_sfda.models.interface import Part, Sampling

Disturbance = Literal["strong", "masked", "light"]


@dataclass(frozen=True)
class Gating:
    teacher_norm_depths: tuple[int | None, ...]  # first teachers to try: this many norms re-estimated, or all
    pull_back: float  # share of the way from the last teacher back to the source
    rehearsal: float = 1.0  # remembered frames that are trained on, for each new one
    anchoring: float = 1.0  # weight of keeping the source's features on generated pictures, for each unit of other loss


@dataclass(frozen=True)
class Recipe:
    schedule: Schedule
    sampling: Sampling
    frozen: tuple[Part, ...]
    labelling: Labelling
    averaging: Averaging
    mosaic: Mosaic | None
    disturbance: Disturbance
    graph: GraphSettings | None
    gating: Gating | None
    batches_ahead: int = 4  # that the teacher labels at once; a mosaic mixes their frames
    most_frames: int = 1000  # more would cost time and teach little
    full_rate_weights: int | None = None  # a network that trains more than these takes smaller steps, in proportion

    @property
    def compact(self) -> bool:
        """Heads that never change can be held in half precision."""
        return "heads" in self.frozen


PAPER = Recipe(
    schedule=Schedule(epochs=10, batch_size=1, optimizer="sgd", rate=1e-3),
    sampling=Sampling(regions=512),
    frozen=("stem",),
    labelling=Labelling(threshold=0.9, unsure_above=0.9, regions=300, nodes=300),
    averaging=Averaging(per_epoch=0.9),
    mosaic=None,
    disturbance="strong",
    graph=GraphSettings(distillation=1.0, contrast=0.5),
    gating=None,
)

DEFAULT = Recipe(
    schedule=Schedule(epochs=6, batch_size=8, optimizer="adamw", rate=3e-4, warm_up=0.1, cool_down=0.3),
    sampling=Sampling(regions=48, candidates=100),
    frozen=("heads",),
    labelling=Labelling(
        threshold=0.45,
        unsure_above=0.25,
        regions=None,
        nodes=32,
        views=(
            PLAIN,
            View(1.6),
            View(1.3, True),
            View(1.0, True),
            View(1.3),
            View(0.8, True),
            View(1.6, True),
            View(1.15),
        ),
        first_views=3,
        votes=6,
    ),
    averaging=Averaging(per_run=0.1),
    mosaic=Mosaic(zoom=(0.65, 1.3), around_objects=0.5),
    disturbance="masked",
    graph=GraphSettings(distillation=0.05, contrast=0.01, narrowing=8),
    gating=Gating(teacher_norm_depths=(4, 9, None), pull_back=0.3),
    full_rate_weights=5_000_000,
)

RECIPES = {"default": DEFAULT, "paper": PAPER, "mean-teacher": replace(PAPER, graph=None)}


def find_recipe(recipe: str | Recipe, epochs: int | None = None) -> Recipe:
    if isinstance(recipe, str):
        if recipe not in RECIPES:
            raise InputError(f"Unknown recipe {recipe!r}. Choose from {', '.join(RECIPES)}.")
        recipe = RECIPES[recipe]
    return recipe if epochs is None else replace(recipe, schedule=replace(recipe.schedule, epochs=epochs))

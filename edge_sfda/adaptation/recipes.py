"""A recipe is data: which methods run, and with what settings."""

from dataclasses import dataclass, replace

from edge_sfda.adaptation.loop import Schedule
from edge_sfda.detectors.protocol import Sampling
from edge_sfda.errors import InputError


@dataclass(frozen=True)
class Recipe:
    schedule: Schedule
    sampling: Sampling
    threshold: float  # detections above it become pseudo-labels
    teacher_regions: int
    graph: bool
    teacher_keeps: float  # of its own weights, at the end of each epoch


PAPER = Recipe(
    schedule=Schedule(epochs=10, batch_size=1, optimizer="sgd", rate=1e-3),
    sampling=Sampling(regions=512),
    threshold=0.9,
    teacher_regions=300,
    graph=True,
    teacher_keeps=0.9,
)

RECIPES = {"default": PAPER, "paper": PAPER, "mean-teacher": replace(PAPER, graph=False)}


def find_recipe(name: str, epochs: int | None = None) -> Recipe:
    if name not in RECIPES:
        raise InputError(f"Unknown recipe {name!r}. Choose from {', '.join(RECIPES)}.")
    recipe = RECIPES[name]
    return recipe if epochs is None else replace(recipe, schedule=replace(recipe.schedule, epochs=epochs))

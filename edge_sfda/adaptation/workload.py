"""The memory that `adapt` needs, and what it may give up to need less."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch

from edge_sfda.adaptation.recipes import Recipe
from edge_sfda.data.augment.mosaic import MOST_NODES
from edge_sfda.data.frames.collection import frame_sizes, has_video
from edge_sfda.gate import evidence
from edge_sfda.memory.probe import META
from edge_sfda.memory.workload import FLOAT, Layout, Workload, float_bytes
from edge_sfda.methods import anchoring
from edge_sfda.methods.norm_statistics import NORM_PIXELS
from edge_sfda.methods.relation_graph import RelationGraph
from edge_sfda.models.interface import InstanceDetector
from edge_sfda.models.model import Model

NORM_COPIES = 1.5  # of an activation, while its statistics are taken
OPINION_BYTES = 5_000
HALF_PRECISION_KERNEL_BYTES = 35_000_000


def _less_zoom(recipe: Recipe) -> Recipe:
    most = max(view.zoom for view in evidence.VIEWS)  # the gate's own views would be the peak
    views = tuple(replace(view, zoom=min(view.zoom, most)) for view in recipe.labelling.views)
    return replace(recipe, labelling=replace(recipe.labelling, views=views))


# The levers that change the result, mildest first.
COMPROMISES: dict[str, Callable[[Recipe], Recipe]] = {
    "smaller teacher zoom": _less_zoom,
    "mosaics from fewer frames": lambda recipe: replace(recipe, batches_ahead=1) if recipe.mosaic else recipe,
    "stem and heads frozen": lambda recipe: replace(recipe, frozen=("stem", "heads")),
}


class AdaptingWorkload(Workload[Recipe]):
    def __init__(self, model: Model, paths: list[Path], recipe: Recipe, device: torch.device) -> None:
        super().__init__(model, frame_sizes(paths), has_video(paths), device)
        self.variants = {(): recipe}
        for name, change in COMPROMISES.items():
            self.variants |= {(*taken, name): change(milder) for taken, milder in self.variants.items()}
        self.feature_width = self.graph_bytes = 0
        if isinstance(self.detector, InstanceDetector):
            self.feature_width = self.detector.feature_width
            with META:
                graph = RelationGraph(self.feature_width, recipe.graph).parameters() if recipe.graph else ()
            self.graph_bytes = float_bytes(graph)
        self.stored_share = model.nbytes / float_bytes(model.tensors().values())

    def layouts(self, recipe: Recipe) -> Iterator[Layout]:
        yield from super().layouts(recipe)
        if not recipe.gating and recipe.averaging.per_run == 1:  # last, because it writes the teacher every epoch
            yield Layout(self.pixels, recompute=True, release="all", park_teacher=True)

    def need(self, recipe: Recipe, layout: Layout) -> int:
        trained = self._trained_bytes(recipe.frozen)
        learnt = trained + self.graph_bytes
        held = self.runtime_bytes + self._source(recipe) + self._frames(recipe)
        teachers = trained + trained // 2 if recipe.gating else 0  # the latest, and the halfway one in half precision
        training_state = self._with_optimizer(learnt, recipe.schedule.optimizer) + teachers
        learning = learnt + self._learning(recipe, layout, trained) - (trained if layout.park_teacher else 0)
        views = (*recipe.labelling.views, *(evidence.VIEWS if recipe.gating else ()))
        looking = max(self._looking(recipe, view.zoom, layout.pixels_per_pass) for view in views)
        if recipe.gating:  # norms are measured before there is a student
            looking = max(looking, int(NORM_COPIES * self._looking(recipe, 1.0, NORM_PIXELS)) - training_state)
        return held + training_state + self._passing(learning, looking, layout)

    def _source(self, recipe: Recipe) -> int:
        if not recipe.compact:
            return self.weight_bytes
        heads = float_bytes(self.detector.parameters_of(["heads"]))
        return self.weight_bytes - heads // 2 + int(heads * self.stored_share) + HALF_PRECISION_KERNEL_BYTES

    def _frames(self, recipe: Recipe) -> int:
        """The labelled group, the batch drawn from it, and the teacher's earlier opinions."""
        batch, labelling = recipe.schedule.batch_size, recipe.labelling
        labelled = self.stored_bytes + labelling.nodes * self.feature_width * FLOAT
        opinions = min(self.frames_by_pixels.total(), recipe.most_frames) * (labelling.votes - 1) * OPINION_BYTES
        images = batch + (anchoring.IMAGES if recipe.gating else 0)
        return batch * recipe.batches_ahead * labelled + images * self.pixels * 3 * FLOAT + opinions

    def _learning(self, recipe: Recipe, layout: Layout, trained: int) -> int:
        batch = recipe.schedule.batch_size
        nodes = 0 if not recipe.graph else MOST_NODES if recipe.mosaic else recipe.labelling.nodes
        # Kernels with their norms folded in are kept for the backward pass. A lone pass turns them into gradients.
        folded = trained if batch > 1 and not layout.recompute else 0
        cost = self.probe.learning(recipe.frozen, layout.recompute)
        return folded + self._split_batch(batch, layout, cost, recipe.sampling.regions + nodes)

    def _looking(self, recipe: Recipe, zoom: float, pixels_per_pass: int) -> int:
        regions = max(self.detector.stock_regions, recipe.labelling.regions or 0)
        return max(
            self._pass(
                pixels * zoom**2, min(count, int(pixels_per_pass / pixels / zoom**2)), self.probe.looking(), regions
            )
            for pixels, count in self.frames_by_pixels.items()
        )

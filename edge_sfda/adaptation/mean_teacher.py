"""Self-training: a teacher labels the plain frames, and a student learns from disturbed ones."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from edge_sfda.adaptation.loop import History, fit
from edge_sfda.adaptation.recipes import Recipe
from edge_sfda.data.batching import batched
from edge_sfda.data.frames import FrameFolder
from edge_sfda.data.photometric import light_view, masked_view, strong_view, to_float
from edge_sfda.detectors.model import Model
from edge_sfda.methods.pseudo_labels import PseudoLabeller
from edge_sfda.methods.relation_graph import RelationGraph
from edge_sfda.methods.views import input_images
from edge_sfda.methods.weight_average import WeightAverage
from edge_sfda.progress import Progress
from edge_sfda.structures import Example, Instances, size_of

LABEL_AHEAD = 32  # frames
DISTURBANCES = {"strong": strong_view, "masked": masked_view, "light": light_view}


class MeanTeacher:
    def __init__(
        self, start: Model, frames: FrameFolder, paths: list[Path], recipe: Recipe, device: torch.device
    ) -> None:
        self.frames, self.paths, self.recipe = frames, paths, recipe
        self.examples_per_epoch, self.epoch = len(paths), 0
        self.teacher = start.detector(device).requires_grad_(False)
        self.student = start.detector(device)
        self.student.freeze(recipe.frozen)
        self.graph = RelationGraph(self.student.feature_width, recipe.graph).to(device) if recipe.graph else None
        self.labeller = PseudoLabeller(
            self.teacher, recipe.labelling if self.graph else replace(recipe.labelling, nodes=0)
        )
        self.average = WeightAverage(self.teacher, self.student)

    def parameters(self) -> list[nn.Parameter]:
        everything = [*self.student.parameters(), *(self.graph.parameters() if self.graph else ())]
        return [parameter for parameter in everything if parameter.requires_grad]

    def examples(self) -> Iterator[Example]:
        order = [self.paths[index] for index in torch.randperm(len(self.paths)).tolist()]
        for group in batched(input_images(self.teacher, self.frames, order), LABEL_AHEAD):
            group.sort(key=lambda pair: size_of(pair[1]))  # so that frames of one size can share a pass
            yield from self._disturbed(self.labeller.label(dict(group), self.epoch))

    def losses(self, batch: list[Example]) -> dict[str, Tensor]:
        nodes = [each.instances for each in batch if each.instances is not None]
        losses, student_view = self.student.losses(
            [each.image for each in batch],
            [each.target for each in batch],
            self.recipe.sampling,
            [each.regions for each in nodes],
        )
        if self.graph and len(student_view):
            classifiers = self.student.classify, self.teacher.classify
            losses |= self.graph.losses(student_view, Instances.join(nodes), [len(each) for each in nodes], classifiers)
        return losses

    def after_step(self) -> None:
        self.average.update(self.recipe.averaging.per_run ** (1 / self.recipe.schedule.steps(self.examples_per_epoch)))

    def after_epoch(self) -> None:
        self.average.update(self.recipe.averaging.per_epoch)
        self.epoch += 1

    def _disturbed(self, labelled: list[Example]) -> Iterator[Example]:
        plain = (replace(example, image=to_float(example.image)) for example in labelled)
        for example in self.recipe.mosaic.draw(labelled) if self.recipe.mosaic else plain:
            yield replace(example, image=DISTURBANCES[self.recipe.disturbance](example.image))


def self_train(
    start: Model, frames: FrameFolder, paths: list[Path], recipe: Recipe, device: torch.device, progress: Progress
) -> tuple[Model, History]:
    objective = MeanTeacher(start, frames, paths, recipe, device)
    history = fit(objective, recipe.schedule, progress)
    return replace(start, weights=objective.teacher.weights()), history

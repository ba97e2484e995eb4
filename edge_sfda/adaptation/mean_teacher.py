"""Self-training: a teacher labels the plain frames, and a student learns from disturbed ones."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor, nn

from edge_sfda.adaptation.loop import batched
from edge_sfda.adaptation.recipes import Recipe
from edge_sfda.data.frames import FrameFolder
from edge_sfda.data.geometry import resize
from edge_sfda.data.photometric import strong_view, to_float
from edge_sfda.detectors.model import Model
from edge_sfda.methods.pseudo_labels import confident_target
from edge_sfda.methods.relation_graph import RelationGraph
from edge_sfda.methods.weight_average import WeightAverage
from edge_sfda.structures import Example, Instances, size_of

LABEL_AHEAD = 24  # frames
TEACHER_BATCH_PIXELS = 1_200_000  # bounds the teacher's activations, whatever the input size


class MeanTeacher:
    def __init__(self, model: Model, frames: FrameFolder, recipe: Recipe, device: torch.device) -> None:
        self.frames, self.recipe = frames, recipe
        self.examples_per_epoch = len(frames.paths)
        self.teacher = model.detector(device).requires_grad_(False)
        self.student = model.detector(device)
        self.student.freeze_stem()
        self.graph = RelationGraph(self.student.feature_width).to(device) if recipe.graph else None
        self.average = WeightAverage(self.teacher, self.student)

    def parameters(self) -> list[nn.Parameter]:
        everything = [*self.student.parameters(), *(self.graph.parameters() if self.graph else ())]
        return [parameter for parameter in everything if parameter.requires_grad]

    def examples(self) -> Iterator[Example]:
        paths = self.frames.paths
        for example in self.labelled(paths[index] for index in torch.randperm(len(paths)).tolist()):
            yield replace(example, image=strong_view(to_float(example.image)))

    def labelled(self, paths: Iterable[Path]) -> Iterator[Example]:
        decoded = self.frames.stream(paths, lambda frame: resize(frame, self.teacher.input_size(size_of(frame))))
        for images in batched((image for _, image in decoded), LABEL_AHEAD):
            yield from self.label(images)

    def label(self, images: list[Tensor]) -> list[Example]:
        examples = []
        # Only images of one size share a batch: padding would change what the teacher sees.
        for (height, width), group in groupby(sorted(images, key=size_of), size_of):
            for batch in batched(group, max(1, TEACHER_BATCH_PIXELS // (height * width))):
                batch = [image.to(self.teacher.device) for image in batch]
                seen = self.teacher.observe([to_float(image) for image in batch], self.recipe.teacher_regions)
                examples += [
                    Example(
                        image,
                        confident_target(found, self.recipe.threshold),
                        instances if self.graph else None,
                    )
                    for image, (found, instances) in zip(batch, seen, strict=True)
                ]
        return examples

    def losses(self, batch: list[Example]) -> dict[str, Tensor]:
        regions = [each.target.boxes[:0] if each.instances is None else each.instances.regions for each in batch]
        losses, student_view = self.student.losses(
            [each.image for each in batch], [each.target for each in batch], self.recipe.sampling, regions
        )
        if self.graph and len(student_view):
            teacher_view = Instances.join([each.instances for each in batch if each.instances is not None])
            classifiers = self.student.classify, self.teacher.classify
            losses |= self.graph.losses(student_view, teacher_view, [len(boxes) for boxes in regions], classifiers)
        return losses

    def after_step(self) -> None:
        """The teacher stays fixed for a whole epoch."""

    def after_epoch(self) -> None:
        self.average.update(self.recipe.teacher_keeps)

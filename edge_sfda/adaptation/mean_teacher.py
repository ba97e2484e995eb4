"""Self-training: a teacher labels the plain frames, and a student learns from disturbed ones."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor, nn

from edge_sfda.adaptation.recipes import Recipe
from edge_sfda.adaptation.snapshot import Snapshot
from edge_sfda.data.augment.photometric import light_view, masked_view, strong_view
from edge_sfda.data.batch_sampler import BatchSampler
from edge_sfda.data.frames.collection import Frames
from edge_sfda.engine.context import RunContext
from edge_sfda.engine.loop import History, fit
from edge_sfda.engine.offload import DiskOffload
from edge_sfda.methods.anchoring import anchor_images, anchor_losses
from edge_sfda.methods.pseudo_labels import PseudoLabeller
from edge_sfda.methods.relation_graph import RelationGraph
from edge_sfda.methods.views import input_images
from edge_sfda.methods.weight_average import WeightAverage
from edge_sfda.models.interface import InstanceDetector
from edge_sfda.models.model import Model
from edge_sfda.structures import UNIT, Detections, Example, Instances, rescale_boxes, size_of

DISTURBANCES = {"strong": strong_view, "masked": masked_view, "light": light_view}
SHOWN_NODES = 25


@dataclass(frozen=True)
class TrainingSet:
    frames: Frames
    paths: list[Path]
    per_epoch: int  # with fewer than it has, its frames take turns
    first_teacher: Model | None = None
    labels: dict[Path, Detections] | None = None  # in shares of the frame; they stand in for the teacher

    @staticmethod
    def whole(frames: Frames) -> "TrainingSet":
        return TrainingSet(frames, frames.paths, len(frames.paths))


class MeanTeacher:
    """Only a gate needs the start afterwards. Without one, the teacher takes over its tensors and leaves it empty."""

    def __init__(
        self,
        start: Model,
        sets: list[TrainingSet],
        recipe: Recipe,
        context: RunContext,
        halfway: Snapshot | None = None,
    ) -> None:
        self.sets, self.recipe, self.halfway = sets, recipe, halfway
        self.slots = [(group, turn) for group, own in enumerate(sets) for turn in range(own.per_epoch)]
        self.first_numbers = list(accumulate((len(own.paths) for own in sets), initial=0))
        self.examples_per_epoch = len(self.slots)
        self.teacher = start.detector(context.device)
        self.student = self.teacher.trainable_copy(recipe.frozen, context.recompute)
        self.source, self.micro_batches = self.teacher, context.micro_batches
        self.anchoring = recipe.gating.anchoring if recipe.gating else 0.0
        self.anchor_images: list[Tensor] = []
        if recipe.gating:
            self.teacher = self.teacher.trainable_copy(recipe.frozen).requires_grad_(False)
        else:
            start.release()
        self.graph: RelationGraph | None = None
        self.classifiers: list[nn.Module] = []
        if recipe.graph and isinstance(self.student, InstanceDetector) and isinstance(self.teacher, InstanceDetector):
            self.graph = RelationGraph(self.student.feature_width, recipe.graph).to(context.device)
            self.classifiers = [self.student.classifier, self.teacher.classifier]
        labelling = recipe.labelling if self.graph else replace(recipe.labelling, nodes=0)
        self.last_nodes: Tensor | None = None
        first_teachers = {
            group: own.first_teacher.detector(context.device) for group, own in enumerate(sets) if own.first_teacher
        }
        self.labeller = PseudoLabeller(self.teacher, labelling, context.micro_batches, first_teachers)
        self.average = WeightAverage(self.teacher, self.student)
        always_needed = set(nn.ModuleList(self.classifiers).parameters())  # by the graph
        idle = [tensor for tensor in self.average.teacher_tensors if tensor not in always_needed]
        self.offload = DiskOffload(idle, context.teacher_file, context.count_written)
        mosaic = recipe.mosaic and recipe.mosaic.shrinking_to(self.student.least_zoom)
        self.sampler = BatchSampler(
            len(self.slots), recipe.schedule.batch_size, recipe.batches_ahead, self._labelled, mosaic
        )

    def parameters(self) -> list[nn.Parameter]:
        everything = [*self.student.parameters(), *(self.graph.parameters() if self.graph else ())]
        return [parameter for parameter in everything if parameter.requires_grad]

    def rate_factors(self) -> dict[nn.Parameter, float]:
        """Adam moves every weight by about the rate, so the same rate changes a larger network's output more."""
        trained = [parameter for parameter in self.student.parameters() if parameter.requires_grad]
        count = sum(parameter.numel() for parameter in trained)
        return dict.fromkeys(trained, min(1.0, (self.recipe.full_rate_weights or count) / count))

    def batch(self, epoch: int, index: int) -> list[Example]:
        if self.halfway and epoch and (epoch, index) == (self.recipe.schedule.epochs // 2, 0):
            self.halfway.take(self.teacher.weights())
        batch = self.sampler.batch(epoch, index)
        if self.anchoring and batch:
            self.anchor_images = anchor_images([example.image for example in batch])
        for place, example in enumerate(batch):  # in place, so that each plain image is freed in turn
            batch[place] = replace(example, image=DISTURBANCES[self.recipe.disturbance](example.image))
        return batch

    def losses(self, batch: list[Example]) -> dict[str, Tensor]:
        nodes = [each.instances for each in batch if each.instances is not None]
        losses, student_view = self.student.losses(
            [each.image for each in batch],
            [each.target for each in batch],
            self.recipe.sampling,
            [torch.zeros(0, 4) if each.instances is None else each.instances.regions for each in batch],
        )
        if self.graph and len(student_view):
            counts = [len(each) for each in nodes]
            self.last_nodes = max(student_view.features.detach().split(counts), key=len)[:SHOWN_NODES]
            losses |= self.graph.losses(student_view, Instances.join(nodes), counts, self.classifiers)
        return losses

    def penalties(self, step_loss: float) -> Iterator[dict[str, Tensor]]:
        """In proportion to the other losses, whose scale differs severalfold between families."""
        for loss in anchor_losses(self.student, self.source, self.anchor_images, self.micro_batches):
            yield {"anchor": self.anchoring * step_loss * loss}

    def after_step(self, steps: int) -> None:
        self.average.update(self.recipe.averaging.per_run ** (1 / steps))

    def after_epoch(self) -> None:
        with self.offload.borrowed(to_change=True):
            self.average.update(self.recipe.averaging.per_epoch)

    def _labelled(self, slots: list[int], epoch: int) -> list[Example]:
        due = defaultdict(list)
        for group, turn in (self.slots[slot] for slot in slots):
            own = self.sets[group]
            due[group].append((epoch * own.per_epoch + turn) % len(own.paths))
        return [example for group, places in due.items() for example in self._labelled_group(group, places, epoch)]

    def _labelled_group(self, group: int, places: list[int], epoch: int) -> list[Example]:
        own = self.sets[group]
        place_of = {own.paths[place]: place for place in places}
        images = dict(sorted(input_images(self.teacher, own.frames, place_of), key=lambda pair: size_of(pair[1])))
        if own.labels is not None:
            examples = [self._rehearsed(image, own.labels[path]) for path, image in images.items()]
        else:
            numbered = {self.first_numbers[group] + place_of[path]: image for path, image in images.items()}
            with self.offload.borrowed():
                examples = self.labeller.label(numbered, epoch, group)
        return [each for path, each in zip(images, examples, strict=True) for _ in range(places.count(place_of[path]))]

    def _rehearsed(self, image: Tensor, labels: Detections) -> Example:
        found = replace(labels, boxes=rescale_boxes(labels.boxes, UNIT, size_of(image)))
        return Example(image, self.recipe.labelling.target(found))


def self_train(
    start: Model, sets: list[TrainingSet], recipe: Recipe, context: RunContext, halfway: Snapshot | None = None
) -> tuple[Model, History]:
    objective, checkpoint = MeanTeacher(start, sets, recipe, context, halfway), context.checkpoint
    if halfway:
        halfway.changes = {key: change.clone() for key, change in (checkpoint.read("halfway") or {}).items()}
        checkpoint.track("halfway", lambda: halfway.changes)
    moving = objective.average.teacher_tensors
    checkpoint.keep_tensors("teacher", moving, lambda: objective.offload.values(moving))
    if finished := checkpoint.read("history"):
        history = History(**finished)
    else:
        if labels := checkpoint.read("labels"):
            objective.labeller.restore(labels["opinions"])
            objective.labeller.top_scores = labels.get("top_scores", {})
            objective.sampler.restore(labels["deck"], context.device)
        labeller, sampler = objective.labeller, objective.sampler
        checkpoint.track(
            "labels", lambda: {"opinions": labeller.state(), "top_scores": labeller.top_scores, "deck": sampler.state()}
        )
        with objective.offload.parked():
            history = fit(objective, recipe.schedule, context, objective.rate_factors(), objective.penalties)
        if objective.graph and objective.last_nodes is not None:
            history.relations = objective.graph.matrices(objective.last_nodes)
        checkpoint.drop("labels")
        checkpoint.track("history", lambda: asdict(history))
    return start.changed(objective.teacher.weights()), history

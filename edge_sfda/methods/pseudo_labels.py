"""Turning a teacher's detections into training examples."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from edge_sfda.data.batching import MicroBatcher
from edge_sfda.methods.confidence import measured_scale, rescaled, top_score
from edge_sfda.methods.views import PLAIN, View, look
from edge_sfda.methods.voting import vote
from edge_sfda.models.interface import Detector
from edge_sfda.structures import Detections, Example, Instances, State, Target

RECENT_VIEWS = 96  # that the teacher's scale is measured on, since training raises its scores


@dataclass(frozen=True)
class Labelling:
    threshold: float  # detections above it become pseudo-labels
    unsure_above: float  # those between this and the threshold are neither object nor background
    regions: int | None  # that the teacher looks at; None keeps the stock model's count
    nodes: int  # of those regions, the best are kept for the relation graph
    views: tuple[View, ...] = (PLAIN,)  # taken in turn, one more each epoch
    first_views: int = 1  # taken at once in the first epoch
    votes: int = 1  # a frame's latest opinions that vote on its labels

    def target(self, found: Detections) -> Target:
        found = found.above(self.unsure_above)
        sure = found.scores > self.threshold
        return Target(found.boxes[sure], found.labels[sure], ignored=found.boxes[~sure])


class PseudoLabeller:
    """A first teacher stands in for the teacher in the first epoch. Its opinions then vote beside the teacher's.

    Frames come in numbered groups. Each may have a first teacher, and has its own scale, as scores fall at night.
    """

    def __init__(
        self,
        teacher: Detector,
        settings: Labelling,
        micro_batches: MicroBatcher,
        first_teachers: Mapping[int, Detector] | None = None,
    ) -> None:
        self.teacher, self.first_teachers = teacher, first_teachers or {}
        self.settings, self.micro_batches = settings, micro_batches
        # By frame number. Earlier epochs' opinions cost no compute, and they slow the teacher's drift.
        self._opinions: dict[int, list[Detections]] = {}
        self._pixel_sums: dict[int, float] = {}  # they show when the camera has overwritten a frame
        self.top_scores: dict[int, list[float]] = {}

    def label(self, images: dict[int, Tensor], epoch: int, group: int = 0) -> list[Example]:
        settings, teacher = self.settings, self.teacher if epoch else self.first_teachers.get(group, self.teacher)
        sums = {number: float(image.sum(dtype=torch.float64)) for number, image in images.items()}
        unchanged = {number for number in images if self._pixel_sums.get(number) == sums[number]}
        opinions = {number: list(self._opinions[number]) if number in unchanged else [] for number in images}
        nodes: dict[int, Instances] = {}
        new: list[tuple[int, Detections]] = []
        newest = settings.first_views - 1 + epoch
        for turn in range(newest if epoch else 0, newest + 1):
            view = settings.views[turn % len(settings.views)]
            seen = look(teacher, images.values(), view, self.micro_batches, settings.regions)
            for number, (found, instances) in zip(images, seen, strict=True):
                new.append((number, found))
                nodes[number] = instances[torch.arange(min(len(instances), settings.nodes))]
        # Remembered only now, so that a run that is stopped halfway counts no opinion twice.
        top_scores = [*self.top_scores.get(group, ()), *(top_score(found) for _, found in new)]
        self.top_scores[group] = top_scores[-RECENT_VIEWS:]
        scale = measured_scale(teacher, self.top_scores[group])
        for number, found in new:
            opinions[number].append(rescaled(found, scale))
        if settings.votes > 1:
            self._opinions |= {number: own[1 - settings.votes :] for number, own in opinions.items()}
            self._pixel_sums |= sums
        return [
            Example(image, settings.target(vote(opinions[number][-settings.votes :])), nodes[number])
            for number, image in images.items()
        ]

    def state(self) -> State:
        return {
            number: (self._pixel_sums[number], [vars(found) for found in own]) for number, own in self._opinions.items()
        }

    def restore(self, state: State) -> None:
        self._opinions = {number: [Detections(**found) for found in own] for number, (_, own) in state.items()}
        self._pixel_sums = {number: pixel_sum for number, (pixel_sum, _) in state.items()}

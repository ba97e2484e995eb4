"""Turning a teacher's detections into training examples."""

from collections import defaultdict, deque
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from edge_sfda.detectors.protocol import Detector
from edge_sfda.methods.views import PLAIN, View, look
from edge_sfda.methods.voting import vote
from edge_sfda.structures import Detections, Example, Target


@dataclass(frozen=True)
class Labelling:
    threshold: float  # detections above it become pseudo-labels
    unsure_above: float  # those between this and the threshold are neither object nor background
    regions: int | None  # that the teacher looks at; None keeps the stock model's count
    nodes: int  # of those regions, the best are kept for the relation graph
    views: tuple[View, ...] = (PLAIN,)  # taken in turn, one more each epoch
    first_views: int = 1  # taken at once in the first epoch
    votes: int = 1  # a frame's latest opinions that vote on its labels


class PseudoLabeller:
    def __init__(self, teacher: Detector, settings: Labelling) -> None:
        self.teacher, self.settings = teacher, settings
        # Earlier epochs' opinions cost no compute, and they slow the teacher's drift.
        self._opinions: dict[Path, deque[Detections]] = defaultdict(lambda: deque(maxlen=settings.votes - 1))

    def label(self, images: dict[Path, Tensor], epoch: int) -> list[Example]:
        settings = self.settings
        newest = settings.first_views - 1 + epoch
        for turn in range(newest if epoch else 0, newest + 1):
            view = settings.views[turn % len(settings.views)]
            examples = []
            seen = look(self.teacher, images.values(), view, settings.regions)
            for (path, image), (found, instances) in zip(images.items(), seen, strict=True):
                if turn == newest:
                    target = self._target(vote([*self._opinions.get(path, ()), found]))
                    examples.append(
                        Example(image, target, instances[torch.arange(min(len(instances), settings.nodes))])
                    )
                if settings.votes > 1:
                    self._opinions[path].append(found)
        return examples

    def _target(self, found: Detections) -> Target:
        found = found.above(self.settings.unsure_above)
        sure = found.scores > self.settings.threshold
        return Target(found.boxes[sure], found.labels[sure], ignored=found.boxes[~sure])

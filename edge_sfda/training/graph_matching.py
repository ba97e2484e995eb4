"""Learning from true labels while SIGMA aligns them with unlabelled frames of another domain."""

import math
from dataclasses import replace
from itertools import cycle

import torch
from torch import Tensor, nn

from edge_sfda.data.batch_sampler import BatchSampler
from edge_sfda.data.frames.collection import Frames
from edge_sfda.data.frames.pixel_range import PixelRange
from edge_sfda.data.labels.annotations import Labels
from edge_sfda.engine.context import RunContext
from edge_sfda.engine.loop import History
from edge_sfda.methods.sigma.aligner import Aligner
from edge_sfda.methods.sigma.nodes import at_random, draw_nodes, strided
from edge_sfda.methods.views import stored_images
from edge_sfda.models.interface import SiteDetector
from edge_sfda.structures import Example, Target
from edge_sfda.training.recipes import Training
from edge_sfda.training.supervised import Supervised

NOTHING = Target(torch.zeros(0, 4), torch.zeros(0, dtype=torch.int64), torch.zeros(0, 4))


class GraphMatching(Supervised):
    """An epoch is one of the labelled frames. The target frames go round at their own pace."""

    detector: SiteDetector

    def __init__(
        self,
        detector: SiteDetector,
        labels: Labels,
        pixel_range: PixelRange | None,
        target: Frames,
        recipe: Training,
        context: RunContext,
    ) -> None:
        super().__init__(detector, labels, pixel_range, recipe, context)
        assert recipe.sigma
        self.target, self.aligner = target, Aligner(detector, recipe.sigma).to(context.device)
        # They are disturbed as the labelled ones are, or that alone would tell the domains apart.
        self.target_sampler = BatchSampler(
            len(target.paths), recipe.schedule.batch_size, recipe.batches_per_group, self._unlabelled, recipe.mosaic
        )
        self.samplers.append(self.target_sampler)
        self.running += self.aligner.buffers()
        self.rate_factors = dict.fromkeys(self.aligner.parameters(), recipe.sigma.rate_factor)

    def train(self) -> History:
        return replace(super().train(), relations=self.aligner.matrices())

    def parameters(self) -> list[nn.Parameter]:
        return [*super().parameters(), *self.aligner.parameters()]

    def batch(self, epoch: int, index: int) -> list[Example]:
        size = self.recipe.schedule.batch_size
        step = epoch * math.ceil(self.examples_per_epoch / size) + index
        unlabelled = self.target_sampler.batch(*divmod(step, math.ceil(len(self.target.paths) / size)))
        companions = cycle([self._varied(each).image for each in unlabelled] or [None])
        return [replace(each, companion=next(companions)) for each in super().batch(epoch, index)]

    def losses(self, batch: list[Example]) -> dict[str, Tensor]:
        own, weight = self._share(batch)
        companions = [each.companion for each in own if each.companion is not None]
        if not companions:  # they were unreadable
            return super().losses(batch)
        sampling, world = self.recipe.sampling, self.context.world
        losses, source = self.detector.labelled_sites(
            [each.image for each in own], [each.target for each in own], sampling
        )
        target = self.detector.unlabelled_sites(companions, sampling)
        losses |= self.aligner.map_losses(source.maps, target.maps)
        # The graphs span the processes, and each of them computes the whole of these losses.
        nodes = draw_nodes(source, strided, world, weight > 0), draw_nodes(target, at_random, world, weight > 0)
        return {name: weight * loss for name, loss in losses.items()} | self.aligner.graph_losses(*nodes)

    def _unlabelled(self, numbers: list[int], _round: int) -> list[Example]:
        world, target = self.context.world, self.target
        due = [target.paths[number] for number in world.share(numbers)]
        parts = world.together(lambda: [image for _, image in stored_images(self.detector, target, due)])
        for skipped in world.gather(target.skipped):
            target.skipped |= skipped
        return [Example(image.to(self.detector.device), NOTHING) for part in parts for image in part]

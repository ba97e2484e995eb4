"""The memory that one process of `train` needs, and what it may give up to need less."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from edge_sfda.data.frames.collection import frame_sizes, has_video
from edge_sfda.data.labels.annotations import Labels
from edge_sfda.errors import InputError
from edge_sfda.memory.probe import META
from edge_sfda.memory.workload import FLOAT, Layout, Workload, float_bytes
from edge_sfda.methods.sigma.aligner import Aligner
from edge_sfda.models.interface import SiteDetector
from edge_sfda.models.model import Model
from edge_sfda.training.recipes import Training

DISCRIMINATOR_COPIES = 12  # of the feature maps
WHOLE_FRAMES = 2  # labelled ones, which are decoded ahead and shrunk only when their turn comes
GRAPH_BYTES = 80_000_000  # for graphs of the largest size, whose matching takes about half of it


class TrainingWorkload(Workload[Training]):
    def __init__(
        self, model: Model, labels: Labels, target: list[Path], recipe: Training, device: torch.device, processes: int
    ) -> None:
        sizes = Counter(frame.size for frame in labels.frames) + frame_sizes(target)
        super().__init__(model, sizes, has_video(target), device)
        self.processes = processes
        self.decoding_bytes += WHOLE_FRAMES * 3 * max(math.prod(frame.size) for frame in labels.frames)
        # Images of different shapes are padded to share a fixed pass.
        self.padded_pixels = math.prod(map(max, zip(*self.input_sizes.values(), strict=True)))
        self.variants, together = {(): recipe}, recipe.fixed_pass or 0
        while (together := together // 2) >= processes:
            self.variants[(f"{together} of a batch's images at a time",)] = replace(recipe, images_together=together)
        self.aligner_bytes, self.map_bytes_per_pixel = 0, 0.0
        if recipe.sigma:
            if not isinstance(detector := self.detector, SiteDetector):
                raise InputError(
                    f"--method sigma does not support a {model.spec.arch}. Use `train` without it, or `adapt`."
                )
            with META:
                self.aligner_bytes = float_bytes(Aligner(detector, recipe.sigma).parameters())
            self.map_bytes_per_pixel = FLOAT * detector.map_width * sum(stride**-2 for stride in detector.map_strides)

    def layouts(self, recipe: Training) -> Iterator[Layout]:
        for layout in super().layouts(recipe):
            if not recipe.fixed_pass:
                yield layout
            elif not (layout.recompute and recipe.live_norms):  # they would count each batch twice
                yield replace(layout, pixels_per_pass=self._own(recipe.fixed_pass) * self.padded_pixels)

    def need(self, recipe: Training, layout: Layout) -> int:
        batch, domains = recipe.schedule.batch_size, 2 if recipe.sigma else 1
        trained = self._trained_bytes(recipe.frozen)
        learnt = trained + self.aligner_bytes
        frames = domains * batch * (recipe.batches_per_group * self.stored_bytes + 2 * self.pixels * 3 * FLOAT)
        exchanged = (learnt + frames) * (self.processes > 1)
        held = self.runtime_bytes + self.weight_bytes + self._with_optimizer(learnt, recipe.schedule.optimizer) + frames
        folded = domains * trained * (not layout.recompute and not recipe.live_norms)
        looking = self._pass(self.pixels, 1, self.probe.looking(), self.detector.stock_regions)
        return held + exchanged + self._passing(learnt + folded + self._learning(recipe, layout), looking, layout)

    def _learning(self, recipe: Training, layout: Layout) -> int:
        cost, regions = self.probe.learning(recipe.frozen, layout.recompute, recipe.live_norms), recipe.sampling.regions
        if not recipe.fixed_pass:
            return self._split_batch(self._own(recipe.schedule.batch_size), layout, cost, regions)
        images = self._own(recipe.fixed_pass)
        if not recipe.sigma:
            return self._pass(self.padded_pixels, images, cost, regions)
        cost = replace(cost, per_pixel=cost.per_pixel + DISCRIMINATOR_COPIES * self.map_bytes_per_pixel)
        return GRAPH_BYTES + self._pass(self.padded_pixels, 2 * images, cost, regions)

    def _own(self, images: int) -> int:
        return math.ceil(images / self.processes)

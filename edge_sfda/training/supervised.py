"""Learning from true labels."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from edge_sfda.data.augment.geometry import mirror_boxes
from edge_sfda.data.augment.photometric import by_chance, light_view
from edge_sfda.data.batch_sampler import BatchSampler
from edge_sfda.data.frames.pixel_range import PixelRange
from edge_sfda.data.labels.annotations import LabelledFrame, Labels, stream_labelled
from edge_sfda.engine.context import RunContext
from edge_sfda.engine.loop import History, fit
from edge_sfda.models.interface import Detector
from edge_sfda.structures import Example, Target, rescale_boxes, size_of
from edge_sfda.training.recipes import Training


class Supervised:
    """Every process of a process group draws the whole batch, and computes its share of each pass."""

    def __init__(
        self, detector: Detector, labels: Labels, pixel_range: PixelRange | None, recipe: Training, context: RunContext
    ) -> None:
        self.detector, self.frames, self.pixel_range = detector.train(recipe.live_norms), labels.frames, pixel_range
        self.recipe, self.context = recipe, context
        self.class_of = labels.class_of_category(detector.spec.classes)
        self.examples_per_epoch = len(self.frames)
        self.sampler = BatchSampler(
            len(self.frames), recipe.schedule.batch_size, recipe.batches_per_group, self._examples, recipe.mosaic
        )
        self.samplers = [self.sampler]
        # A pass changes these, and a checkpoint must hold the values from the start of its step.
        self.running: list[Tensor] = list(detector.buffers()) if recipe.live_norms else []
        self._settled: list[Tensor] = []
        self.rate_factors: dict[nn.Parameter, float] = {}

    def train(self) -> History:
        checkpoint = self.context.checkpoint
        checkpoint.keep_tensors("running", self.running, lambda: self._settled)
        checkpoint.keep_tensors(
            "orders", [sampler.order for sampler in self.samplers], lambda: [each.order for each in self.samplers]
        )
        self._settle()
        return fit(self, self.recipe.schedule, self.context, self.rate_factors)

    def parameters(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.detector.parameters() if parameter.requires_grad]

    def batch(self, epoch: int, index: int) -> list[Example]:
        batch = map(self._varied, self.sampler.batch(epoch, index))
        return [replace(each, target=replace(each.target, seed=int(torch.randint(2**62, ())))) for each in batch]

    def losses(self, batch: list[Example]) -> dict[str, Tensor]:
        own, weight = self._share(batch)
        targets = [each.target for each in own]
        no_regions = [target.boxes[:0] for target in targets]
        losses, _ = self.detector.losses([each.image for each in own], targets, self.recipe.sampling, no_regions)
        return {name: weight * loss for name, loss in losses.items()}

    def after_step(self, steps: int) -> None:
        self._settle()

    def after_epoch(self) -> None:
        """There is no teacher to update."""

    def _share(self, batch: list[Example]) -> tuple[list[Example], float]:
        """This process's examples, and the weight that makes the mean over processes a mean over examples.

        A process without any must still take part, so it gets one that weighs nothing.
        """
        own = self.context.world.share(batch)
        return own or batch[:1], len(own) * self.context.world.size / len(batch)

    def _settle(self) -> None:
        self._settled = [tensor.clone() for tensor in self.running]

    def _varied(self, example: Example) -> Example:
        if self.recipe.mosaic:
            return replace(example, image=light_view(example.image))
        if by_chance(0.5):
            return example
        target, (_, width) = example.target, size_of(example.image)
        mirrored = Target(mirror_boxes(target.boxes, width), target.labels, mirror_boxes(target.ignored, width))
        return Example(example.image.flip(2), mirrored)

    def _examples(self, numbers: list[int], _epoch: int) -> list[Example]:
        """Each process decodes its share."""
        world = self.context.world
        due = [self.frames[number] for number in world.share(numbers)]
        parts = world.together(lambda: [self._example(*pair) for pair in stream_labelled(due, self.pixel_range)])
        return [replace(each, image=each.image.to(self.detector.device)) for part in parts for each in part]

    def _example(self, frame: LabelledFrame, pixels: Tensor) -> Example:
        size = self.detector.input_size(size_of(pixels))
        boxes = rescale_boxes(frame.boxes, size_of(pixels), size)
        labels = frame.classes(self.class_of)
        real = (labels > 0) & (boxes[:, 2:] > boxes[:, :2]).all(1)
        single = real & ~frame.crowd
        return Example(
            self.detector.stored_image(pixels), Target(boxes[single], labels[single], boxes[real & frame.crowd])
        )

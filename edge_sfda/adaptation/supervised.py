"""Learning from true labels."""

from dataclasses import replace

from torch import Tensor, nn

from edge_sfda.data.deck import Deck
from edge_sfda.data.geometry import stored_image
from edge_sfda.data.labels import LabelledFrame, Labels, stream_labelled
from edge_sfda.data.mosaic import Mosaic
from edge_sfda.data.photometric import light_view
from edge_sfda.detectors.protocol import Detector, Sampling
from edge_sfda.structures import Example, Target, rescale_boxes, size_of

MIXED_TOGETHER = 24  # frames that are in memory at once
MOSAIC = Mosaic(zoom=(0.75, 1.33), around_objects=0.8)
SAMPLING = Sampling(regions=48, candidates=150)


class Supervised:
    def __init__(self, detector: Detector, labels: Labels, batch_size: int) -> None:
        self.detector, self.frames = detector.train(), labels.frames
        self.class_of = labels.class_of_category(detector.spec.classes)
        self.examples_per_epoch = len(self.frames)
        self.deck = Deck(len(self.frames), batch_size, MIXED_TOGETHER // batch_size, self._examples, MOSAIC)

    def parameters(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.detector.parameters() if parameter.requires_grad]

    def batch(self, epoch: int, index: int) -> list[Example]:
        return [replace(mosaic, image=light_view(mosaic.image)) for mosaic in self.deck.batch(epoch, index)]

    def losses(self, batch: list[Example]) -> dict[str, Tensor]:
        targets = [each.target for each in batch]
        no_regions = [target.boxes[:0] for target in targets]
        return self.detector.losses([each.image for each in batch], targets, SAMPLING, no_regions)[0]

    def after_step(self, steps: int) -> None:
        """There is no teacher to update."""

    def after_epoch(self) -> None:
        """There is no teacher to update."""

    def _examples(self, numbers: list[int], _epoch: int) -> list[Example]:
        due = [self.frames[number] for number in numbers]
        return [self._example(*pair) for pair in stream_labelled(due, self.detector.spec.pixel_range)]

    def _example(self, frame: LabelledFrame, pixels: Tensor) -> Example:
        size = self.detector.input_size(size_of(pixels))
        boxes = rescale_boxes(frame.boxes, size_of(pixels), size)
        labels = frame.classes(self.class_of)
        real = (labels > 0) & (boxes[:, 2:] > boxes[:, :2]).all(1)
        single = real & ~frame.crowd
        target = Target(boxes[single], labels[single], boxes[real & frame.crowd])
        return Example(stored_image(pixels, size).to(self.detector.device), target)

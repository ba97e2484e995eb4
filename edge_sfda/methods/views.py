"""Asking a detector about the same images, zoomed or mirrored."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from edge_sfda.data.augment.geometry import mirror_boxes, resize
from edge_sfda.data.augment.photometric import to_float
from edge_sfda.data.batching import MicroBatcher
from edge_sfda.data.frames.collection import Frames
from edge_sfda.models.interface import Detector
from edge_sfda.structures import Detections, Instances, Size, rescale_boxes, size_of


@dataclass(frozen=True)
class View:
    zoom: float = 1.0
    mirrored: bool = False

    def of(self, image: Tensor) -> Tensor:
        height, width = size_of(image)
        zoomed = resize(to_float(image), (max(1, int(height * self.zoom)), max(1, int(width * self.zoom))))
        return zoomed.flip(2) if self.mirrored else zoomed

    def undo(self, boxes: Tensor, seen: Size, original: Size) -> Tensor:
        return rescale_boxes(mirror_boxes(boxes, seen[1]) if self.mirrored else boxes, seen, original)


PLAIN = View()


def stored_images(detector: Detector, frames: Frames, paths: Iterable[Path]) -> Iterator[tuple[Path, Tensor]]:
    """Frames at the detector's input size, on the CPU."""
    return frames.stream(paths, detector.stored_image)


def input_images(detector: Detector, frames: Frames, paths: Iterable[Path]) -> Iterator[tuple[Path, Tensor]]:
    """The same, on the detector's device."""
    for path, image in stored_images(detector, frames, paths):
        yield path, image.to(detector.device, non_blocking=True)


def look(
    detector: Detector, images: Iterable[Tensor], view: View, micro_batches: MicroBatcher, regions: int | None = None
) -> Iterator[tuple[Detections, Instances]]:
    """What the detector makes of one view of each stored image, in that image's own coordinates, with confidences."""
    for part in micro_batches(((view.of(image), size_of(image)) for image in images), lambda pair: pair[0]):
        seen = detector.observe([image for image, _ in part], regions)
        for (image, size), (found, instances) in zip(part, seen, strict=True):
            yield (
                Detections(
                    view.undo(found.boxes, size_of(image), size), detector.confidence(found.scores), found.labels
                ),
                replace(instances, regions=view.undo(instances.regions, size_of(image), size)),
            )

"""Prediction and export for any detector that scores a fixed set of boxes, such as its anchors or its queries."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from edge_sfda.models.interface import USUAL_DETECTIONS, ExportableDetector, ExportOptions
from edge_sfda.models.static_graph import StaticGraph, solid
from edge_sfda.ops.static_nms import pick_greedily
from edge_sfda.structures import Detections, Size, clip_boxes, size_of

FAINTEST_SCORE = 0.01
CANDIDATES = 1000  # that enter NMS


class BoxSelection:
    """N images    A boxes per image    C classes, of which class c has the label c + 1"""

    nms_iou: float | None = None  # None where the network gives each object one box
    best_class_only = True  # or else a box may be found once for each class

    def select(self, boxes: Tensor, scores: Tensor, size: Size, limit: int | None = None) -> list[Detections]:
        """The detections among raw outputs. `limit` is on the candidates."""
        selected = []
        for own in zip(boxes, scores, strict=True):
            found = Detections(*self.candidates(*own, limit)).cpu().above(FAINTEST_SCORE)
            if self.nms_iou is not None:
                found = found[batched_nms(found.boxes, found.scores, found.labels, self.nms_iou)[:USUAL_DETECTIONS]]
            selected.append(Detections(clip_boxes(found.boxes, size), found.scores, found.labels))
        return selected

    def candidates(self, boxes: Tensor, scores: Tensor, limit: int | None) -> tuple[Tensor, Tensor, Tensor]:
        """One image's best boxes, scores and labels."""
        count, classes = (int(extent) for extent in scores.shape)
        limit = USUAL_DETECTIONS if self.nms_iou is None else limit or CANDIDATES
        if self.best_class_only:
            best, labels = scores.max(1)
            best, rows = best.topk(min(count, limit))
            return boxes[rows], best, labels[rows] + 1
        best, places = scores.flatten().topk(min(count * classes, limit))
        rows = places // classes
        return boxes[rows], best, places - rows * classes + 1


class DenseDetector(BoxSelection, ExportableDetector):
    @abstractmethod
    def raw_outputs(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """(N, A, 4) boxes and (N, A, C) scores of (N, 3, h, w) images, with no shape that depends on their content."""

    def predict(self, images: Sequence[Tensor]) -> list[Detections]:
        return self.select(*self.raw_outputs(torch.stack(list(images))), size_of(images[0]))

    def static_graph(self, frame_size: Size, options: ExportOptions) -> StaticGraph:
        return _DenseGraph(self, frame_size, options.proposals).eval()


class _DenseGraph(StaticGraph):
    def __init__(self, detector: DenseDetector, frame_size: Size, limit: int | None) -> None:
        super().__init__(detector, frame_size)
        self.detector, self.limit = detector, limit

    def find(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        boxes, scores = self.detector.raw_outputs(pixels * (1 / 255))
        boxes, scores, labels = self.detector.candidates(boxes[0], scores[0], self.limit)
        scores = scores * (scores > FAINTEST_SCORE).float()
        if self.detector.nms_iou is not None:
            scores, rows = pick_greedily(solid(boxes), scores, labels, self.detector.nms_iou, USUAL_DETECTIONS)
            boxes, labels = boxes[rows], labels[rows]
        return clip_boxes(boxes, self.input_size), scores, labels.float()

"""SSD and SSDlite behind the detector interface. Their loss is torchvision's own."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_iou

from edge_sfda.data.augment.geometry import resize
from edge_sfda.models.interface import Sampling
from edge_sfda.models.torchvision.matching import BACKGROUND, spared
from edge_sfda.models.torchvision.one_stage.detector import OneStageDetector, stock_losses
from edge_sfda.models.torchvision.one_stage.stages import Scene
from edge_sfda.structures import Detections, Instances, Size, Target, rescale_boxes, size_of

CERTAIN = 100.0  # a logit


class SsdDetector(OneStageDetector):
    """Its anchors and last layers suit one size, so as in torchvision it stretches any image to that."""

    def input_size(self, frame_size: Size) -> Size:
        return self._square

    def observe(self, images: Sequence[Tensor], regions: int | None = None) -> list[tuple[Detections, Instances]]:
        return [
            (
                replace(found, boxes=self._back(found.boxes, image)),
                replace(seen, regions=self._back(seen.regions, image)),
            )
            for image, (found, seen) in zip(images, super().observe(images, regions), strict=True)
        ]

    def detect_from_fewer(self, image: Tensor, counts: Sequence[int]) -> list[Detections]:
        return [replace(each, boxes=self._back(each.boxes, image)) for each in super().detect_from_fewer(image, counts)]

    def losses(
        self, images: Sequence[Tensor], targets: Sequence[Target], sampling: Sampling, regions: Sequence[Tensor]
    ) -> tuple[dict[str, Tensor], Instances]:
        stretched = [
            replace(each, boxes=self._stretched(each.boxes, image), ignored=self._stretched(each.ignored, image))
            for image, each in zip(images, targets, strict=True)
        ]
        losses, seen = super().losses(images, stretched, sampling, list(map(self._stretched, regions, images)))
        return losses, replace(seen, regions=torch.cat(list(regions)))

    @property
    def _square(self) -> Size:
        return self.spec.min_size, self.spec.min_size

    def _stretched(self, boxes: Tensor, image: Tensor) -> Tensor:
        return rescale_boxes(boxes, size_of(image), self._square)

    def _back(self, boxes: Tensor, image: Tensor) -> Tensor:
        return rescale_boxes(boxes, self._square, size_of(image))

    def _scene(self, images: Sequence[Tensor]) -> Scene:
        return super()._scene([resize(image, self._square) for image in images])

    def _grouped(self, scene: Scene, values: Tensor, axis: int) -> Tensor:
        return values

    def _loss(self, scene: Scene, image: int, target: Target) -> dict[str, Tensor]:
        stock, logits = self.stages.stock, scene.logits[image]
        matches = torch.full((len(scene.anchors),), BACKGROUND, device=logits.device)
        if len(target.boxes):
            matches = stock.proposal_matcher(box_iou(target.boxes, scene.anchors))
        # An anchor that is certain of the background is never a hard negative.
        is_spared = spared(matches, scene.anchors, target.ignored, stock.proposal_matcher.low_threshold)
        logits = torch.where(
            is_spared[:, None], F.pad(logits.new_full((1,), CERTAIN), (0, logits.shape[1] - 1)), logits
        )
        outputs = {"cls_logits": logits, "bbox_regression": scene.offsets[image]}
        losses = stock_losses(stock, scene, outputs, target, matches)
        if not len(target.boxes):  # torchvision mines none then, so a false alarm on an empty frame would cost nothing
            losses["class"] = (-logits.log_softmax(1)[:, 0]).topk(round(stock.neg_to_pos_ratio)).values.sum()
        return losses

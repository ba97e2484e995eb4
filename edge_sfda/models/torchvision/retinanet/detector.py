"""RetinaNet behind the detector interface. Its loss is torchvision's own."""

import torch
from torch import Tensor

from edge_sfda.models.torchvision.matching import BACKGROUND, SKIPPED, overlaps, spared
from edge_sfda.models.torchvision.one_stage.detector import OneStageDetector, stock_losses
from edge_sfda.models.torchvision.one_stage.stages import Scene
from edge_sfda.structures import Target


class RetinaNetDetector(OneStageDetector):
    def _loss(self, scene: Scene, image: int, target: Target) -> dict[str, Tensor]:
        stock = self.stages.stock
        low, high = stock.proposal_matcher.low_threshold, stock.proposal_matcher.high_threshold
        best, rows, is_closest = overlaps(target.boxes, scene.anchors)
        matches = rows.where((best >= high) | is_closest, torch.where(best < low, BACKGROUND, SKIPPED))
        matches = matches.masked_fill(spared(matches, scene.anchors, target.ignored, low), SKIPPED)
        outputs = {name: values[image] for name, values in scene.outputs.items()}
        return stock_losses(stock.head, scene, outputs, target, matches)

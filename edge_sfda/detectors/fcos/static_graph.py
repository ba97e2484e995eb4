"""FCOS inference with fixed shapes, for export."""

import torch
from torch import Tensor

from edge_sfda.detectors.fcos.stages import Stages
from edge_sfda.detectors.trunk_graph import MOST_DETECTIONS, TrunkGraph, require_exportable
from edge_sfda.ops.static_nms import pick_greedily
from edge_sfda.structures import Size

THINNEST = 0.01  # pixels. torchvision keeps boxes without an area, and such a box would not suppress itself.


class StaticFcos(TrunkGraph):
    stages: Stages

    def __init__(self, stages: Stages, frame_size: Size, input_size: Size, candidates: int, first_output: int) -> None:
        super().__init__(stages, frame_size, input_size)
        require_exportable("detections_per_img", stages.stock.detections_per_img, MOST_DETECTIONS)
        self.candidates, self.first_output, self.can_pool_smoothly = candidates, first_output, False
        regression = stages.head.regression_head
        self.output_layers = [stages.head.classification_head.cls_logits, regression.bbox_reg, regression.bbox_ctrness]

    def _find(self, batch: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scene, stock = self.stages.scene(batch, [self.input_size]), self.stages.stock
        outputs, everything = int(scene.logits.shape[2]), scene.scores().flatten()
        level_scores, level_rows, first = [], [], 0
        for count in (places * outputs for places in scene.per_level):
            scores, rows = everything[first : first + count].topk(min(count, self.candidates))
            level_scores.append(scores)
            level_rows.append(rows + first)
            first += count
        scores, rows = torch.cat(level_scores), torch.cat(level_rows)
        places = rows // outputs
        labels = rows - places * outputs + self.first_output
        boxes = self._clip(stock.box_coder.decode(scene.distances[0][places], scene.anchors[places]))
        solid = torch.cat([boxes[:, :2], torch.maximum(boxes[:, 2:], boxes[:, :2] + THINNEST)], 1)
        scores = scores * (scores > stock.score_thresh).float()
        scores, rows = pick_greedily(solid, scores, labels, stock.nms_thresh, stock.detections_per_img)
        return boxes[rows], scores, labels[rows].float()

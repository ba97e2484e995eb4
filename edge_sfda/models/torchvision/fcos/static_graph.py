"""FCOS inference with fixed shapes, for export."""

import torch
from torch import Tensor

from edge_sfda.models.static_graph import MOST_DETECTIONS, require_exportable, solid
from edge_sfda.models.torchvision.fcos.stages import Stages
from edge_sfda.models.torchvision.pyramid_detector import PyramidDetector, PyramidGraph
from edge_sfda.ops.static_nms import pick_greedily
from edge_sfda.structures import Size, clip_boxes


class StaticFcos(PyramidGraph):
    stages: Stages

    def __init__(self, detector: PyramidDetector, frame_size: Size, candidates: int) -> None:
        super().__init__(detector, frame_size)
        require_exportable("detections_per_img", self.stages.stock.detections_per_img, MOST_DETECTIONS)
        self.candidates, self.first_output = candidates, detector.spec.first_output

    def find(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scene, stock = self.stages.scene(self.normalised(pixels), [self.input_size]), self.stages.stock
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
        boxes = clip_boxes(stock.box_coder.decode(scene.distances[0][places], scene.anchors[places]), self.input_size)
        scores = scores * (scores > stock.score_thresh).float()
        scores, rows = pick_greedily(solid(boxes), scores, labels, stock.nms_thresh, stock.detections_per_img)
        return boxes[rows], scores, labels[rows].float()

"""Faster R-CNN inference with fixed shapes, for export."""

import math
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from edge_sfda.models.interface import ExportOptions
from edge_sfda.models.static_graph import MOST_DETECTIONS, require_exportable
from edge_sfda.models.torchvision.detector import TorchvisionDetector, TorchvisionGraph
from edge_sfda.models.torchvision.faster_rcnn.stages import Scene, Stages
from edge_sfda.models.torchvision.faster_rcnn.static_box_head import StaticBoxHead
from edge_sfda.ops.static_nms import pick_greedily, suppress_sorted
from edge_sfda.structures import Size, clip_boxes

SMALLEST_DETECTION = 0.01  # pixels, as in torchvision
# Shares of the proposals. Each group reads the head's weights again, so there are few.
GROUP_EDGES = (0, 1 / 6, 1 / 3, 2 / 3, 1)
MOST_CANDIDATES = 2000  # per level; NMS compares all their pairs at once


class StaticFasterRcnn(TorchvisionGraph):
    stages: Stages

    def __init__(self, detector: TorchvisionDetector, frame_size: Size, export_options: ExportOptions) -> None:
        super().__init__(detector, frame_size)
        stages = self.stages
        require_exportable("rpn_pre_nms_top_n_test", stages.rpn._pre_nms_top_n["testing"], MOST_CANDIDATES)
        require_exportable("box_detections_per_img", stages.roi_heads.detections_per_img, MOST_DETECTIONS)
        self.proposals = export_options.proposals or stages.rpn._post_nms_top_n["testing"]
        self.skips = export_options.skip_empty and stages.rpn.score_thresh > 0  # without a threshold none is empty
        self.box_head = StaticBoxHead(stages.roi_heads, export_options.smooth_pooling)
        self.can_pool_smoothly = self.box_head.single_map

    def find(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scene = self.stages.scene(self.normalised(pixels), [self.input_size])
        regions, is_real = self._propose(scene)
        logits, deltas = self.stages.roi_heads.box_predictor(self._describe(scene, regions, is_real))
        return self._detect(regions, logits.softmax(1) * is_real[:, None], deltas)

    def _propose(self, scene: Scene) -> tuple[Tensor, Tensor]:
        rpn = self.stages.rpn
        counts = [min(anchors, rpn._pre_nms_top_n["testing"]) for anchors in scene.anchors_per_level]
        level_scores, level_rows, first_row = [], [], 0
        for anchors, count in zip(scene.anchors_per_level, counts, strict=True):
            logits, rows = scene.objectness[0, first_row : first_row + anchors].topk(count)
            # Scores must sort like the logits and stay positive; a sigmoid would round the best ones to 1.
            level_scores.append(F.pad(logits.clamp(-80, 80).exp(), (0, max(counts) - count)))
            level_rows.append(F.pad(rows + first_row, (0, max(counts) - count)))
            first_row += anchors
        odds, rows = torch.cat(level_scores), torch.cat(level_rows)
        boxes = clip_boxes(rpn.box_coder.decode_single(scene.deltas[0][rows], scene.anchors[rows]), self.input_size)
        odds = odds * ((odds >= rpn.score_thresh / (1 - rpn.score_thresh)) & _at_least(boxes, rpn.min_size)).float()
        odds = suppress_sorted(boxes.view(len(counts), -1, 4), odds.view(len(counts), -1), rpn.nms_thresh)
        odds, rows = odds.flatten().topk(min(sum(counts), self.proposals))
        return boxes[rows], (odds > 0).float()

    def _describe(self, scene: Scene, regions: Tensor, is_real: Tensor) -> Tensor:
        height, _ = self.stages.padded_size(self.input_size)
        if not self.skips or self.box_head.projects_first(scene.pyramid, int(regions.shape[0])):
            return self.box_head(scene.pyramid, height, regions)
        groups = []
        for start, end in pairwise(sorted({round(edge * int(regions.shape[0])) for edge in GROUP_EDGES})):
            features = self.box_head(scene.pyramid, height, regions[start:end])
            nothing = torch.zeros(end - start, int(features.shape[1]))
            groups.append(torch.where(is_real[start] > 0, features, nothing))  # the real ones come first
        return torch.cat(groups)

    def _detect(self, regions: Tensor, chances: Tensor, deltas: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        heads = self.stages.roi_heads
        count, classes = (int(extent) for extent in chances.shape)
        # Chances sum to one, so only this many classes of a region can pass the score threshold.
        passing = math.ceil(1 / max(heads.score_thresh, 1 / classes)) - 1
        per_region = min(classes - 1, passing, heads.detections_per_img)
        scores, labels = chances[:, 1:].topk(per_region, dim=1)
        scores, labels = scores.flatten(), labels.flatten() + 1
        owners = torch.arange(count * per_region, device=regions.device) // per_region
        own_deltas = deltas.view(-1, 4)[owners * classes + labels]
        boxes = clip_boxes(heads.box_coder.decode_single(own_deltas, regions[owners]), self.input_size)
        scores = scores * ((scores > heads.score_thresh) & _at_least(boxes, SMALLEST_DETECTION)).float()
        scores, rows = pick_greedily(boxes, scores, labels, heads.nms_thresh, heads.detections_per_img)
        return boxes[rows], scores, labels[rows].float()


def _at_least(boxes: Tensor, side: float) -> Tensor:
    return (boxes[:, 2:] - boxes[:, :2]).amin(1) >= side

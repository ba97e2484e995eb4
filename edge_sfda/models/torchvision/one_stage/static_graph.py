"""One-stage inference with fixed shapes, for export."""

from torch import Tensor

from edge_sfda.models.static_graph import MOST_DETECTIONS, require_exportable, solid
from edge_sfda.models.torchvision.detector import TorchvisionDetector, TorchvisionGraph
from edge_sfda.models.torchvision.one_stage.stages import Stages
from edge_sfda.ops.static_nms import pick_greedily
from edge_sfda.structures import Size, clip_boxes


class StaticOneStage(TorchvisionGraph):
    stages: Stages

    def __init__(self, detector: TorchvisionDetector, frame_size: Size, candidates: int) -> None:
        super().__init__(detector, frame_size)
        require_exportable("detections_per_img", self.stages.stock.detections_per_img, MOST_DETECTIONS)
        self.candidates, self.first_output = candidates, detector.spec.first_output

    def find(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scene, stock = self.stages.scene(self.normalised(pixels), [self.input_size]), self.stages.stock
        scores, places, outputs = self.stages.candidates(scene, self.candidates)
        labels = outputs + self.first_output
        boxes = clip_boxes(self.stages.decode(scene.offsets[0][places], scene.anchors[places]), self.input_size)
        scores = scores * (scores > stock.score_thresh).float()
        scores, rows = pick_greedily(solid(boxes), scores, labels, stock.nms_thresh, stock.detections_per_img)
        return boxes[rows], scores, labels[rows].float()

"""Faster R-CNN behind the detector protocol."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.roi_heads import fastrcnn_loss

from edge_sfda.detectors.checkpoint import Weights
from edge_sfda.detectors.faster_rcnn.losses import proposal_losses, sample_regions
from edge_sfda.detectors.faster_rcnn.stages import Scene, Stages
from edge_sfda.detectors.faster_rcnn.static_graph import StaticGraph
from edge_sfda.detectors.protocol import Detector, Part, Sampling
from edge_sfda.detectors.spec import ModelSpec
from edge_sfda.structures import Detections, Instances, Size, Target, size_of

# A teacher asked for R regions picks them from this many anchors per level for each, after NMS.
ANCHORS_PER_REGION = 10 / 3
FEW_CANDIDATES = 300  # per level; with more, NMS repays a trip to the GPU


class FasterRcnnDetector(Detector):
    def __init__(
        self,
        spec: ModelSpec,
        stock: FasterRCNN,
        stock_keys: list[str],
        stem: tuple[str, ...],
        live_norms: bool,
    ) -> None:
        super().__init__()
        self.spec = spec
        self.stages = Stages(stock, live_norms)
        self.feature_width = stock.roi_heads.box_predictor.cls_score.in_features
        self._stock_keys, self._stem = stock_keys, stem

    def input_size(self, frame_size: Size) -> Size:
        scale = min(self.spec.min_size / min(frame_size), self.spec.max_size / max(frame_size))
        return max(1, int(frame_size[0] * scale)), max(1, int(frame_size[1] * scale))

    @torch.no_grad()
    def observe(self, images: Sequence[Tensor], regions: int | None = None) -> list[tuple[Detections, Instances]]:
        scene = self._scene(images)
        rpn, heads = self.stages.rpn, self.stages.roi_heads
        if regions is None:
            limits = rpn._pre_nms_top_n["testing"], rpn._post_nms_top_n["testing"], rpn.score_thresh
            proposals = self._propose(scene, *limits)
        else:
            proposals = self._propose(scene, round(regions * ANCHORS_PER_REGION), regions)
        features = self.stages.describe(scene, proposals)
        logits, deltas = heads.box_predictor(features)
        found = zip(*heads.postprocess_detections(logits.cpu(), deltas.cpu(), proposals, scene.sizes), strict=True)
        counts = [len(boxes) for boxes in proposals]
        seen = zip(proposals, features.split(counts), logits.split(counts), strict=True)
        return [(Detections(*boxes), Instances(*nodes)) for boxes, nodes in zip(found, seen, strict=True)]

    def losses(
        self,
        images: Sequence[Tensor],
        targets: Sequence[Target],
        sampling: Sampling,
        regions: Sequence[Tensor],
    ) -> tuple[dict[str, Tensor], Instances]:
        scene = self._scene(images)
        rpn, heads = self.stages.rpn, self.stages.roi_heads
        proposals = self._propose(
            scene,
            sampling.candidates or rpn._pre_nms_top_n["training"],
            sampling.candidates or rpn._post_nms_top_n["training"],
        )
        losses = {name: loss.to(self.device) for name, loss in proposal_losses(rpn, scene, targets).items()}
        sampled, labels, wanted = sample_regions(heads, proposals, targets, sampling.regions)

        # One pass pools both sets of regions.
        pairs = list(zip(sampled, regions, strict=True))
        features = self.stages.describe(scene, [torch.cat(pair) for pair in pairs])
        parts = features.split([len(boxes) for pair in pairs for boxes in pair])
        logits, deltas = heads.box_predictor(torch.cat(parts[0::2]))
        losses["class"], losses["box"] = fastrcnn_loss(
            logits, deltas, [labels.to(self.device)], [wanted.to(self.device)]
        )
        nodes = torch.cat(parts[1::2])
        return losses, Instances(torch.cat(list(regions)), nodes, self.classify(nodes))

    def classify(self, features: Tensor) -> Tensor:
        return self.stages.roi_heads.box_predictor.cls_score(features)

    def freeze(self, part: Part) -> None:
        stem = [self.stages.backbone.body[name] for name in self._stem]
        for module in stem if part == "stem" else (self.stages.rpn, self.stages.roi_heads):
            module.requires_grad_(False)

    def weights(self) -> Weights:
        own = self.stages.state_dict()
        return {key: own[key].to("cpu", copy=True, memory_format=torch.contiguous_format) for key in self._stock_keys}

    def static_graph(self, frame_size: Size) -> nn.Module:
        return StaticGraph(self.stages, frame_size, self.input_size(frame_size)).eval()

    def _scene(self, images: Sequence[Tensor]) -> Scene:
        sizes = [size_of(image) for image in images]
        height, width = self.stages.padded_size((max(h for h, _ in sizes), max(w for _, w in sizes)))
        batch = torch.zeros(len(images), height, width, 3, device=self.device).permute(0, 3, 1, 2)
        for slot, image in zip(batch, images, strict=True):
            slot[:, : image.shape[1], : image.shape[2]] = self.stages.normalise(image)
        return self.stages.scene(batch, sizes)

    @torch.no_grad()
    def _propose(self, scene: Scene, per_level: int, kept: int, score_floor: float = 0.0) -> list[Tensor]:
        rpn = copy.copy(self.stages.rpn)  # the stock filter reads its limits from the module
        rpn.training, rpn.score_thresh = False, score_floor
        rpn._pre_nms_top_n, rpn._post_nms_top_n = {"testing": per_level}, {"testing": kept}
        count = len(scene.sizes)
        boxes = rpn.box_coder.decode(scene.deltas.flatten(0, 1), [scene.anchors] * count).view(count, -1, 4)
        where = self.device if per_level > FEW_CANDIDATES else boxes.device
        best, _ = rpn.filter_proposals(
            boxes.to(where), scene.objectness.to(where), scene.sizes, scene.anchors_per_level
        )
        return [own.cpu() for own in best]

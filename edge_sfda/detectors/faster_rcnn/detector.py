"""Faster R-CNN behind the detector protocol."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN

from edge_sfda.detectors.checkpoint import Weights
from edge_sfda.detectors.faster_rcnn.box_head import SingleMapHead
from edge_sfda.detectors.faster_rcnn.losses import proposal_losses, region_losses, sample_anchors, sample_regions
from edge_sfda.detectors.faster_rcnn.stages import Scene, Stages
from edge_sfda.detectors.faster_rcnn.static_graph import StaticFasterRcnn
from edge_sfda.detectors.protocol import Detector, Economies, Part, Sampling, StaticGraph
from edge_sfda.detectors.spec import ModelSpec
from edge_sfda.ops.recomputing import recompute_in_backward
from edge_sfda.structures import Detections, Instances, Size, Target, size_of

# A teacher asked for R regions picks them from this many anchors per level for each, after NMS.
ANCHORS_PER_REGION = 10 / 3
FEW_CANDIDATES = 300  # per level; with more, NMS repays a trip to the GPU
TRANSPOSED = "roi_heads.box_head.fc6.weight"  # in a SingleMapHead


class FasterRcnnDetector(Detector):
    def __init__(
        self,
        spec: ModelSpec,
        stock: FasterRCNN,
        stock_keys: list[str],
        stem: tuple[str, ...],
        live_norms: bool,
        precision: torch.dtype,
    ) -> None:
        super().__init__()
        self.spec = spec
        self.stages = Stages(stock, stem, live_norms, precision).requires_grad_(False)
        self.feature_width = stock.roi_heads.box_predictor.cls_score.in_features
        self.stock_regions = stock.rpn._post_nms_top_n["testing"]
        self._stock_keys, self._stem = stock_keys, stem

    def input_size(self, frame_size: Size) -> Size:
        scale = min(self.spec.min_size / min(frame_size), self.spec.max_size / max(frame_size))
        return max(1, int(frame_size[0] * scale)), max(1, int(frame_size[1] * scale))

    @torch.no_grad()
    def observe(self, images: Sequence[Tensor], regions: int | None = None) -> list[tuple[Detections, Instances]]:
        scene = self._scene(images)
        rpn, heads = self.stages.rpn, self.stages.roi_heads
        if regions is None:
            limits = rpn._pre_nms_top_n["testing"], self.stock_regions, rpn.score_thresh
            proposals = self._propose(scene, *limits)
        else:
            proposals = self._propose(scene, round(regions * ANCHORS_PER_REGION), regions)
        features = self.stages.describe(scene, proposals)
        logits, deltas = heads.box_predictor(features)
        found = zip(*heads.postprocess_detections(logits.cpu(), deltas.cpu(), proposals, scene.sizes), strict=True)
        counts = [len(boxes) for boxes in proposals]
        seen = zip(proposals, features.split(counts), logits.split(counts), strict=True)
        return [(Detections(*boxes), Instances(*nodes)) for boxes, nodes in zip(found, seen, strict=True)]

    @torch.no_grad()
    def detect_from_fewer(self, image: Tensor, counts: Sequence[int]) -> list[Detections]:
        [(_, seen)] = self.observe([image])
        heads = self.stages.roi_heads
        logits, deltas = (each.cpu() for each in heads.box_predictor(seen.features))
        found = (
            heads.postprocess_detections(logits[:count], deltas[:count], [seen.regions[:count]], [size_of(image)])
            for count in counts
        )
        return [Detections(boxes, scores, labels) for [boxes], [scores], [labels] in found]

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
        anchor_samples, region_samples = [], []
        for target, own in zip(targets, proposals, strict=True):
            anchor_samples.append(sample_anchors(rpn, scene.anchors, target))
            region_samples.append(sample_regions(heads, own, target, sampling.regions))
        found = proposal_losses(self.stages, scene, anchor_samples)
        losses = {name: loss.to(self.device) for name, loss in found.items()}

        # One pass pools both sets of regions.
        pairs = [(sample.chosen, nodes) for sample, nodes in zip(region_samples, regions, strict=True)]
        features = self.stages.describe(scene, [torch.cat(pair) for pair in pairs])
        parts = features.split([len(boxes) for pair in pairs for boxes in pair])
        logits, deltas = heads.box_predictor(torch.cat(parts[0::2]))
        losses |= region_losses(logits, deltas, region_samples)
        nodes = torch.cat(parts[1::2])
        return losses, Instances(torch.cat(list(regions)), nodes, self.classifier(nodes))

    @property
    def classifier(self) -> nn.Module:
        return self.stages.roi_heads.box_predictor.cls_score

    def parameters_of(self, parts: Sequence[Part]) -> list[nn.Parameter]:
        stages = self.stages
        modules = {"stem": [stages.backbone.body[name] for name in self._stem], "heads": [stages.rpn, stages.roi_heads]}
        return [parameter for part in parts for module in modules[part] for parameter in module.parameters()]

    def trainable_copy(self, frozen: Sequence[Part], recompute: bool = False) -> "FasterRcnnDetector":
        shared = {id(parameter): parameter for parameter in self.parameters_of(frozen)}
        student = copy.deepcopy(self, dict(shared))
        for parameter in student.parameters():
            parameter.requires_grad_(id(parameter) not in shared)
        if recompute:
            for block in student.stages.backbone.body.values():
                recompute_in_backward(block)
        return student

    def weights(self) -> Weights:
        own = self.stages.state_dict()
        if isinstance(self.stages.roi_heads.box_head, SingleMapHead):
            own[TRANSPOSED] = own[TRANSPOSED].T
        return {key: own[key] for key in self._stock_keys}

    def static_graph(self, frame_size: Size, economies: Economies) -> StaticGraph:
        return StaticFasterRcnn(self.stages, frame_size, self.input_size(frame_size), economies).eval()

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

"""Faster R-CNN behind the detector interface."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from edge_sfda.models.interface import FAINTEST, USUAL_DETECTIONS, ExportOptions, Sampling, SiteDetector, Weights
from edge_sfda.models.spec import ScoreScale
from edge_sfda.models.static_graph import StaticGraph
from edge_sfda.models.torchvision.build import Build
from edge_sfda.models.torchvision.description import TorchvisionSpec
from edge_sfda.models.torchvision.detector import TorchvisionDetector
from edge_sfda.models.torchvision.faster_rcnn.box_head import SingleMapHead
from edge_sfda.models.torchvision.faster_rcnn.losses import (
    own_rng,
    proposal_losses,
    region_losses,
    sample_anchors,
    sample_regions,
)
from edge_sfda.models.torchvision.faster_rcnn.stages import Scene, Stages
from edge_sfda.models.torchvision.faster_rcnn.static_graph import StaticFasterRcnn
from edge_sfda.structures import Detections, Instances, Sites, Size, Target, size_of

# A teacher asked for R regions picks them from this many anchors per level for each, after NMS.
ANCHORS_PER_REGION = 10 / 3
FEW_CANDIDATES = 300  # per level; with more, NMS repays a trip to the GPU
TRANSPOSED = "roi_heads.box_head.fc6.weight"  # in a SingleMapHead


class FasterRcnnDetector(TorchvisionDetector, SiteDetector):
    """Its instances and its sites are regions."""

    stages: Stages
    usual_scale = ScoreScale()

    def __init__(self, spec: TorchvisionSpec, build: Build, stages: Stages, stock_keys: list[str]) -> None:
        super().__init__(spec, stages, stock_keys)
        self.map_width, self.map_strides = build.fpn_channels, build.strides
        self.feature_width = self.site_width = stages.roi_heads.box_predictor.cls_score.in_features
        self.stock_regions = stages.rpn._post_nms_top_n["testing"]

    @torch.no_grad()
    def observe(self, images: Sequence[Tensor], regions: int | None = None) -> list[tuple[Detections, Instances]]:
        scene = self._scene(images)
        rpn, heads = self.stages.rpn, copy.copy(self.stages.roi_heads)  # it reads its limits from the module
        heads.score_thresh, heads.detections_per_img = FAINTEST, max(heads.detections_per_img, USUAL_DETECTIONS)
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
        losses, _, nodes = self._learn(self._scene(images), targets, sampling, regions)
        return losses, Instances(torch.cat(list(regions)), nodes, self.classifier(nodes))

    def labelled_sites(
        self, images: Sequence[Tensor], targets: Sequence[Target], sampling: Sampling
    ) -> tuple[dict[str, Tensor], Sites]:
        scene = self._scene(images)
        losses, (features, labels), _ = self._learn(scene, targets, sampling, [each.boxes[:0] for each in targets])
        return losses, Sites.known(scene.pyramid.maps(), features, torch.zeros_like(labels), labels)

    def unlabelled_sites(self, images: Sequence[Tensor], sampling: Sampling) -> Sites:
        scene = self._scene(images)
        proposals = self._propose(scene, round(sampling.regions * ANCHORS_PER_REGION), sampling.regions)
        features = self.stages.describe(scene, proposals)
        scores, labels = self.classifier(features).detach().softmax(1)[:, 1:].cpu().max(1)
        return Sites(scene.pyramid.maps(), features, torch.zeros_like(labels), labels + 1, scores)

    @property
    def classifier(self) -> nn.Module:
        return self.stages.roi_heads.box_predictor.cls_score

    def weights(self) -> Weights:
        own = super().weights()
        if isinstance(self.stages.roi_heads.box_head, SingleMapHead):
            own[TRANSPOSED] = own[TRANSPOSED].T
        return own

    def static_graph(self, frame_size: Size, export_options: ExportOptions) -> StaticGraph:
        return StaticFasterRcnn(self, frame_size, export_options).eval()

    def _scene(self, images: Sequence[Tensor]) -> Scene:
        return self.stages.scene(*self.stages.batch(images))

    def _learn(
        self, scene: Scene, targets: Sequence[Target], sampling: Sampling, regions: Sequence[Tensor]
    ) -> tuple[dict[str, Tensor], tuple[Tensor, Tensor], Tensor]:
        """The losses, the features and labels of the regions that they sampled, and the features of `regions`."""
        rpn, heads = self.stages.rpn, self.stages.roi_heads
        proposals = self._propose(
            scene,
            sampling.candidates or rpn._pre_nms_top_n["training"],
            sampling.candidates or rpn._post_nms_top_n["training"],
        )
        anchor_samples, region_samples = [], []
        for target, own in zip(targets, proposals, strict=True):
            with own_rng(target.seed, scene.anchors.device):
                anchor_samples.append(sample_anchors(rpn, scene.anchors, target))
                region_samples.append(sample_regions(heads, own, target, sampling.regions))
        found = proposal_losses(self.stages, scene, anchor_samples)
        losses = {name: loss.to(self.device) for name, loss in found.items()}

        # One pass pools both sets of regions.
        pairs = [(sample.chosen, nodes) for sample, nodes in zip(region_samples, regions, strict=True)]
        features = self.stages.describe(scene, [torch.cat(pair) for pair in pairs])
        parts = features.split([len(boxes) for pair in pairs for boxes in pair])
        sampled = torch.cat(parts[0::2])
        logits, deltas = heads.box_predictor(sampled)
        losses |= region_losses(logits, deltas, region_samples)
        return losses, (sampled, torch.cat([sample.labels for sample in region_samples])), torch.cat(parts[1::2])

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

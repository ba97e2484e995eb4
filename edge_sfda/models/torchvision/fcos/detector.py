"""FCOS behind the detector interface."""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchvision.models.detection import FCOS

from edge_sfda.models.interface import FAINTEST, USUAL_DETECTIONS, ExportOptions, Sampling
from edge_sfda.models.spec import ScoreScale
from edge_sfda.models.static_graph import StaticGraph
from edge_sfda.models.torchvision.build import Build
from edge_sfda.models.torchvision.description import TorchvisionSpec
from edge_sfda.models.torchvision.fcos.losses import BACKGROUND, assign, detection_losses
from edge_sfda.models.torchvision.fcos.stages import PatchClassifier, Scene, Stages
from edge_sfda.models.torchvision.fcos.static_graph import StaticFcos
from edge_sfda.models.torchvision.pyramid_detector import PyramidDetector
from edge_sfda.ops.pyramid import Pyramid
from edge_sfda.structures import Detections, Instances, Sites, Size, Target

FAINTEST_SCORE = 0.2  # torchvision's threshold, whose confidence is FAINTEST


class FcosDetector(PyramidDetector):
    """Its sites are all locations, and its instances the top-scoring ones. A location's region is its anchor.

    A limit on regions is one on each level's candidates. Every location is trained, so sampling does not apply.
    """

    stages: Stages
    # Centreness squeezes scores toward one half.
    usual_scale = ScoreScale(math.log(1 / FAINTEST - 1) / math.log(1 / FAINTEST_SCORE - 1))

    def __init__(self, spec: TorchvisionSpec, build: Build, stages: Stages, stock_keys: list[str]) -> None:
        super().__init__(spec, build, stages, stock_keys)
        self.feature_width = stages.head.classification_head.cls_logits.weight[0].numel()
        self.site_width, self.stock_regions = build.fpn_channels, stages.stock.topk_candidates

    @torch.no_grad()
    def observe(self, images: Sequence[Tensor], regions: int | None = None) -> list[tuple[Detections, Instances]]:
        scene, stock = self._scene(images), self._limited_to(regions or self.stock_regions)
        stock.score_thresh, stock.detections_per_img = FAINTEST_SCORE, max(stock.detections_per_img, USUAL_DETECTIONS)
        count = min(regions or USUAL_DETECTIONS, len(scene.anchors))
        best = self._instances(scene, list(scene.scores().amax(2).topk(count).indices))
        rows = torch.arange(len(best)).split(count)
        found = self._detect(scene, stock)
        return [(each, best[own]) for each, own in zip(found, rows, strict=True)]

    @torch.no_grad()
    def detect_from_fewer(self, image: Tensor, counts: Sequence[int]) -> list[Detections]:
        scene = self._scene([image])
        return [self._detect(scene, self._limited_to(count))[0] for count in counts]

    def losses(
        self,
        images: Sequence[Tensor],
        targets: Sequence[Target],
        sampling: Sampling,
        regions: Sequence[Tensor],
    ) -> tuple[dict[str, Tensor], Instances]:
        scene = self._scene(images)
        # A mosaic or a zoom moves a region off the grid, so it takes the nearest location.
        places = [torch.cdist(own.to(self.device), scene.anchors, p=1).argmin(1) for own in regions]
        return self._losses(scene, targets), self._instances(scene, places)

    def labelled_sites(
        self, images: Sequence[Tensor], targets: Sequence[Target], sampling: Sampling
    ) -> tuple[dict[str, Tensor], Sites]:
        scene, labels = self._scene(images), []
        for target in targets:
            matches = assign(scene, target.to(self.device), radius=math.inf).cpu()
            own = torch.where(matches == BACKGROUND, 0, -1)
            own[matches >= 0] = target.labels[matches[matches >= 0]]
            labels.append(own)
        sites = Sites.known(scene.maps, *_cells(scene.maps), _by_level(torch.stack(labels), scene.maps))
        return self._losses(scene, targets), sites

    def unlabelled_sites(self, images: Sequence[Tensor], sampling: Sampling) -> Sites:
        maps = self.stages.feature_maps(self.stages.batch(images)[0])
        with torch.no_grad():
            _, logits = self.stages.classify(maps)
        scores, labels = logits[:, :, 1 - self.spec.first_output :].sigmoid().max(2)
        return Sites(maps, *_cells(maps), _by_level(labels.cpu() + 1, maps), _by_level(scores.cpu(), maps))

    @property
    def classifier(self) -> nn.Module:
        return PatchClassifier(self.stages.head.classification_head.cls_logits, self.spec.first_output)

    def static_graph(self, frame_size: Size, export_options: ExportOptions) -> StaticGraph:
        candidates = export_options.proposals or self.stock_regions
        return StaticFcos(self, frame_size, candidates).eval()

    def _scene(self, images: Sequence[Tensor]) -> Scene:
        return self.stages.scene(*self.stages.batch(images))

    def _losses(self, scene: Scene, targets: Sequence[Target]) -> dict[str, Tensor]:
        return detection_losses(self.stages.stock, scene, targets, self.spec.first_output)

    def _limited_to(self, candidates: int) -> FCOS:
        stock = copy.copy(self.stages.stock)  # it reads its limits from the module
        stock.topk_candidates = candidates
        return stock

    def _detect(self, scene: Scene, stock: FCOS) -> list[Detections]:
        outputs = {"cls_logits": scene.logits, "bbox_regression": scene.distances, "bbox_ctrness": scene.centreness}
        by_level = {name: list(values.cpu().split(scene.per_level, 1)) for name, values in outputs.items()}
        anchors = [list(scene.anchors.cpu().split(scene.per_level))] * len(scene.sizes)
        return [
            Detections(found["boxes"], found["scores"], found["labels"] + self.spec.first_output)
            for found in stock.postprocess_detections(by_level, anchors, scene.sizes)
        ]

    def _instances(self, scene: Scene, places: list[Tensor]) -> Instances:
        images, joined = torch.cat([torch.full_like(own, image) for image, own in enumerate(places)]), torch.cat(places)
        features = scene.features_at(images, joined)
        return Instances(scene.anchors[joined].cpu(), features, self.classifier(features))


def _cells(maps: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Every cell's features and level."""
    return Pyramid.of(maps).cells, torch.repeat_interleave(torch.tensor([level[:, 0].numel() for level in maps]))


def _by_level(values: Tensor, maps: list[Tensor]) -> Tensor:
    """From (N, A) to the order of the cells."""
    return torch.cat([part.flatten() for part in values.split([level[0, 0].numel() for level in maps], 1)])

"""A one-stage detector behind the detector interface. A family adds its loss."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from edge_sfda.models.dense import FAINTEST_SCORE
from edge_sfda.models.interface import USUAL_DETECTIONS, ExportOptions, Sampling
from edge_sfda.models.static_graph import StaticGraph
from edge_sfda.models.torchvision.description import TorchvisionSpec
from edge_sfda.models.torchvision.detector import TorchvisionDetector
from edge_sfda.models.torchvision.one_stage.stages import Scene, Stages
from edge_sfda.models.torchvision.one_stage.static_graph import StaticOneStage
from edge_sfda.structures import Detections, Instances, Size, Target


class OneStageDetector(TorchvisionDetector):
    """Its instances are the top-scoring cells. A cell's region is the mean of its anchors.

    A limit on regions replaces `topk_candidates`. Every anchor is trained, so sampling does not apply.
    """

    stages: Stages
    faintest_score = FAINTEST_SCORE

    def __init__(self, spec: TorchvisionSpec, stages: Stages, stock_keys: list[str]) -> None:
        super().__init__(spec, stages, stock_keys)
        self.feature_width, self.stock_regions = (
            stages.classifier(spec.first_output).width,
            stages.stock.topk_candidates,
        )

    @abstractmethod
    def _loss(self, scene: Scene, image: int, target: Target) -> dict[str, Tensor]:
        """For one image. The target is on the device, and its labels count the network's outputs."""

    @torch.no_grad()
    def observe(self, images: Sequence[Tensor], regions: int | None = None) -> list[tuple[Detections, Instances]]:
        scene, stock = self._scene(images), self._limited_to(regions or self.stock_regions)
        stock.score_thresh = self.faintest_score
        stock.detections_per_img = max(stock.detections_per_img, USUAL_DETECTIONS)
        scores = scene.by_cell(self.stages.scores(scene).amax(2).T, torch.amax).T
        count = min(regions or USUAL_DETECTIONS, scores.shape[1])
        best = self._instances(scene, list(scores.topk(count).indices))
        rows = torch.arange(len(best)).split(count)
        return [(each, best[own]) for each, own in zip(self._detect(scene, stock), rows, strict=True)]

    @torch.no_grad()
    def detect_from_fewer(self, image: Tensor, counts: Sequence[int]) -> list[Detections]:
        scene = self._scene([image])
        return [self._detect(scene, self._limited_to(count))[0] for count in counts]

    def losses(
        self, images: Sequence[Tensor], targets: Sequence[Target], sampling: Sampling, regions: Sequence[Tensor]
    ) -> tuple[dict[str, Tensor], Instances]:
        scene = self._scene(images)
        # A mosaic or a zoom moves a region off the grid, so it takes the nearest cell.
        cells = scene.by_cell(scene.anchors, torch.mean)
        places = [torch.cdist(own.to(self.device), cells, p=1).argmin(1) for own in regions]
        return self._losses(scene, targets), self._instances(scene, places)

    @property
    def classifier(self) -> nn.Module:
        return self.stages.classifier(self.spec.first_output)

    def static_graph(self, frame_size: Size, export_options: ExportOptions) -> StaticGraph:
        return StaticOneStage(self, frame_size, export_options.proposals or self.stock_regions).eval()

    def _scene(self, images: Sequence[Tensor]) -> Scene:
        return self.stages.scene(*self.stages.batch(images))

    def _losses(self, scene: Scene, targets: Sequence[Target]) -> dict[str, Tensor]:
        """Each image is divided by its own number of positives, so that they add up over any split of a batch."""
        parts = []
        for image, target in enumerate(targets):
            real = (target.boxes[:, 2:] > target.boxes[:, :2]).all(1)  # clipping leaves some pseudo-labels no area
            own = Target(target.boxes[real], target.labels[real] - self.spec.first_output, target.ignored)
            parts.append(self._loss(scene, image, own.to(self.device)))
        return {name: torch.stack([part[name] for part in parts]).mean() for name in parts[0]}

    def _limited_to(self, candidates: int) -> Any:
        stock = copy.copy(self.stages.stock)  # it reads its limits from the module
        stock.topk_candidates = candidates
        return stock

    def _detect(self, scene: Scene, stock: Any) -> list[Detections]:
        outputs = {name: self._grouped(scene, values.cpu(), 1) for name, values in scene.outputs.items()}
        anchors = [self._grouped(scene, scene.anchors.cpu(), 0)] * len(scene.sizes)
        return [
            Detections(found["boxes"], found["scores"], found["labels"] + self.spec.first_output)
            for found in stock.postprocess_detections(outputs, anchors, scene.sizes)
        ]

    def _grouped(self, scene: Scene, values: Tensor, axis: int) -> Tensor | list[Tensor]:
        """As the stock post-processing wants them."""
        return list(values.split(scene.per_level, axis))

    def _instances(self, scene: Scene, places: list[Tensor]) -> Instances:
        images, joined = torch.cat([torch.full_like(own, image) for image, own in enumerate(places)]), torch.cat(places)
        features = self.stages.features_at(scene, images, joined)
        return Instances(scene.by_cell(scene.anchors, torch.mean)[joined].cpu(), features, self.classifier(features))


def stock_losses(
    owner: Any, scene: Scene, outputs: dict[str, Tensor], target: Target, matches: Tensor
) -> dict[str, Tensor]:
    """By the `compute_loss` of a RetinaNet's head or of an SSD, from one image's outputs."""
    losses = owner.compute_loss(
        [{"boxes": target.boxes, "labels": target.labels}],
        {name: values[None] for name, values in outputs.items()},
        [scene.anchors],
        [matches],
    )
    return {"class": losses["classification"], "box": losses["bbox_regression"]}

"""The learnt stages of a Faster R-CNN. What they return is float32.

N images    A anchors per image, over all levels    R regions    D features    K classes
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.faster_rcnn import TwoMLPHead
from torchvision.models.detection.rpn import concat_box_prediction_layers

from edge_sfda.models.torchvision.build import Build
from edge_sfda.models.torchvision.faster_rcnn.box_head import SingleMapHead, region_features
from edge_sfda.models.torchvision.feature_extractor import FeatureExtractor, anchors_of
from edge_sfda.ops.pyramid import Pyramid
from edge_sfda.structures import Size

# Up to this many, matching anchors to boxes is quicker on the CPU than the GPU launches that it would take.
FEW_ANCHORS = 20_000
# oneDNN builds and keeps a bfloat16 kernel of 0.6 MB for each number of regions, so there must be few such numbers.
REGION_MULTIPLE = 16
COARSEST_STRIDE = 32  # of a backbone


@dataclass(frozen=True)
class Scene:
    """Everything that is computed once per image, before any region is chosen."""

    sizes: list[Size]  # without padding
    pyramid: Pyramid
    anchors: Tensor  # (A, 4)
    anchors_per_level: list[int]
    objectness: Tensor  # (N, A)
    deltas: Tensor  # (N, A, 4)


class Stages(FeatureExtractor):
    def __init__(
        self, stock: FasterRCNN, build: Build, stem: tuple[str, ...], live_norms: bool, precision: torch.dtype
    ) -> None:
        super().__init__(stock, stem, live_norms, precision)
        self.rpn, self.roi_heads = stock.rpn, stock.roi_heads
        # Of several levels at one stride, torchvision sends every region to the first.
        if build.strides[0] == COARSEST_STRIDE and isinstance(self.roi_heads.box_head, TwoMLPHead):
            self.roi_heads.box_head = SingleMapHead(self.roi_heads.box_head)

    def scene(self, batch: Tensor, sizes: list[Size]) -> Scene:
        """`batch` is normalised and padded."""
        maps = self.feature_maps(batch)
        with self.mixed_precision():
            per_level = [int(level[0, 0].numel()) * self.rpn.head.cls_logits.out_channels for level in maps]
            few_anchors = sum(per_level) <= FEW_ANCHORS
            with torch.set_grad_enabled(torch.is_grad_enabled() and few_anchors):
                objectness, deltas = concat_box_prediction_layers(*self.rpn.head(maps))
        home, count = torch.device("cpu") if few_anchors else batch.device, len(sizes)
        return Scene(
            sizes,
            Pyramid.of(maps),
            anchors_of(self.rpn.anchor_generator, batch, maps, home),
            per_level,
            objectness.float().to(home).view(count, -1),
            deltas.float().to(home).view(count, -1, 4),
        )

    def at_anchors(self, scene: Scene, rows: Tensor) -> tuple[Tensor, Tensor]:
        """(S,) objectness and (S, 4) deltas, with gradients, at rows of the N × A anchors.

        A loss reads a few hundred anchors. Among many, the head runs again on just the cells around those.
        """
        if len(scene.anchors) <= FEW_ANCHORS:
            return scene.objectness.flatten()[rows], scene.deltas.flatten(0, 1)[rows]
        head, per_cell = self.rpn.head, self.rpn.head.cls_logits.out_channels
        images, anchors = rows // len(scene.anchors), rows % len(scene.anchors)
        patches, inside = scene.pyramid.patches(images, anchors // per_cell, reach=len(head.conv), sparse=True)
        with self.mixed_precision():
            for convolution, _relu in head.conv:
                patches = F.conv2d(patches * inside, convolution.weight, convolution.bias).relu()
                inside = inside[:, :, 1:-1, 1:-1]
            objectness, deltas = head.cls_logits(patches), head.bbox_pred(patches)
        own = torch.arange(len(rows), device=rows.device), anchors % per_cell
        return objectness.flatten(1)[own].float(), deltas.reshape(-1, per_cell, 4)[own].float()

    def describe(self, scene: Scene, regions: list[Tensor]) -> Tensor:
        """(R, D) features of each image's regions, in order."""
        height, _ = self.padded_size(max(scene.sizes))
        count = sum(map(len, regions))
        if self.precision == torch.bfloat16:
            regions = [*regions[:-1], F.pad(regions[-1], (0, 0, 0, -count % REGION_MULTIPLE))]
        with self.mixed_precision():
            return region_features(self.roi_heads, scene.pyramid, height, regions)[:count].float()

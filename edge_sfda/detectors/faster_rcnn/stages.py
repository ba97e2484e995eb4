"""The learnt stages of a Faster R-CNN, in the fastest arrangement that keeps their values.

On CUDA they run in half precision. What they return is float32, as all box arithmetic must be.

    N images    A anchors per image, over all levels    R regions    D features    K classes
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import concat_box_prediction_layers

from edge_sfda.detectors.faster_rcnn.box_head import SingleMapHead, is_coarse, map_scales
from edge_sfda.ops.norm_folding import fold_norms
from edge_sfda.structures import Size

# Up to this many, matching anchors to boxes is quicker on the CPU than the GPU launches that it would take.
FEW_ANCHORS = 20_000

Pooler = Callable[[list[Tensor], list[float], Tensor], Tensor]  # maps, their scales and regions -> bins


@dataclass(frozen=True)
class Scene:
    """Everything that is computed once per image, before any region is chosen."""

    sizes: list[Size]  # without padding
    maps: dict[str, Tensor]
    anchors: Tensor  # (A, 4)
    anchors_per_level: list[int]
    objectness: Tensor  # (N, A)
    deltas: Tensor  # (N, A, 4)


class Stages(nn.Module):
    """Its state dict has the stock model's keys."""

    mean: Tensor
    std: Tensor

    def __init__(self, stock: FasterRCNN, live_norms: bool) -> None:
        super().__init__()
        self.backbone, self.rpn, self.roi_heads = stock.backbone, stock.rpn, stock.roi_heads
        self.size_multiple: int = stock.transform.size_divisible
        for name, values in (("mean", stock.transform.image_mean), ("std", stock.transform.image_std)):
            self.register_buffer(name, torch.tensor(values).view(3, 1, 1), persistent=False)
        # With two levels, both at stride 32, torchvision sends every region to the first.
        if len(self.backbone.fpn.layer_blocks) == 2:
            self.roi_heads.box_head = SingleMapHead(self.roi_heads.box_head)
        if not live_norms:
            fold_norms(self)
        self.to(memory_format=torch.channels_last)

    def normalise(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std

    def padded_size(self, size: Size) -> Size:
        return size[0] + -size[0] % self.size_multiple, size[1] + -size[1] % self.size_multiple

    def scene(self, batch: Tensor, sizes: list[Size]) -> Scene:
        """`batch` is normalised and padded."""
        with self._mixed_precision():
            maps = self.backbone(batch)
            objectness, deltas = self.rpn.head(list(maps.values()))
        per_level = [int(level[0].numel()) for level in objectness]
        flat_objectness, flat_deltas = concat_box_prediction_layers(objectness, deltas)
        home = "cpu" if sum(per_level) <= FEW_ANCHORS else batch.device
        # The generator reads only sizes and the dtype from the maps, and half precision would move anchors.
        outlines = [torch.empty(0, *level.shape[2:], device=home) for level in objectness]
        [anchors] = self.rpn.anchor_generator(ImageList(batch, sizes[:1]), outlines)
        count = len(sizes)
        return Scene(
            sizes,
            maps,
            anchors,
            per_level,
            flat_objectness.float().to(home).view(count, -1),
            flat_deltas.float().to(home).view(count, -1, 4),
        )

    def describe(self, scene: Scene, regions: list[Tensor], pool: Pooler | None = None) -> Tensor:
        """(R, D) features of each image's regions, in order. `pool` replaces torchvision's RoIAlign."""
        head = self.roi_heads.box_head
        maps, scales = self._pooled_maps(scene)
        if maps[0].is_cuda:
            regions = list(torch.cat(regions).to(maps[0].device).split([len(boxes) for boxes in regions]))
        with self._mixed_precision():
            if isinstance(head, SingleMapHead) and is_coarse(maps[0]):
                return head.from_coarse_maps(maps[0], scales[0], regions).float()
            if pool:
                return head(pool(maps, scales, torch.cat(regions)))
            return head(self.roi_heads.box_roi_pool(scene.maps, regions, scene.sizes)).float()

    def _pooled_maps(self, scene: Scene) -> tuple[list[Tensor], list[float]]:
        maps = [level for name, level in scene.maps.items() if name in self.roi_heads.box_roi_pool.featmap_names]
        return maps, map_scales(maps, self.padded_size(max(scene.sizes))[0])

    def _mixed_precision(self) -> torch.autocast:
        return torch.autocast(self.mean.device.type, torch.float16, enabled=self.mean.is_cuda)

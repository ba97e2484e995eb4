"""The learnt stages of a Faster R-CNN, in the fastest arrangement that keeps their values.

They may run in half precision. What they return is float32, as all box arithmetic must be.

    N images    A anchors per image, over all levels    R regions    D features    K classes
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import concat_box_prediction_layers

from edge_sfda.detectors.faster_rcnn.box_head import SingleMapHead, region_features
from edge_sfda.ops.norm_folding import fold_norms
from edge_sfda.ops.pyramid import Pyramid
from edge_sfda.structures import Size

# Up to this many, matching anchors to boxes is quicker on the CPU than the GPU launches that it would take.
FEW_ANCHORS = 20_000
# oneDNN builds and keeps a bfloat16 kernel of 0.6 MB for each number of regions, so there must be few such numbers.
REGION_MULTIPLE = 16


@dataclass(frozen=True)
class Scene:
    """Everything that is computed once per image, before any region is chosen."""

    sizes: list[Size]  # without padding
    pyramid: Pyramid
    anchors: Tensor  # (A, 4)
    anchors_per_level: list[int]
    objectness: Tensor  # (N, A)
    deltas: Tensor  # (N, A, 4)


class Stages(nn.Module):
    """Its state dict has the stock model's keys."""

    mean: Tensor
    std: Tensor

    def __init__(self, stock: FasterRCNN, stem: tuple[str, ...], live_norms: bool, precision: torch.dtype) -> None:
        super().__init__()
        self.precision = precision
        self.backbone, self.rpn, self.roi_heads = stock.backbone, stock.rpn, stock.roi_heads
        # In the stem, bfloat16 drowns the faint detail of thermal frames. Depthwise layers have no fast kernel for it.
        self.exact_blocks = {
            name
            for name, block in self.backbone.body.items()
            if precision == torch.bfloat16
            and (name in stem or any(getattr(layer, "groups", 1) > 1 for layer in block.modules()))
        }
        self.size_multiple: int = stock.transform.size_divisible
        for name, values in (("mean", stock.transform.image_mean), ("std", stock.transform.image_std)):
            self.register_buffer(name, torch.tensor(values).view(3, 1, 1), persistent=False)
        # With two levels, both at stride 32, torchvision sends every region to the first.
        if len(self.backbone.fpn.layer_blocks) == 2:
            self.roi_heads.box_head = SingleMapHead(self.roi_heads.box_head)
        if not live_norms:
            fold_norms(self)
        for kernel in self.parameters():
            if kernel.dim() == 4:
                kernel.data = kernel.data.contiguous(memory_format=torch.channels_last)

    def normalise(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std

    def padded_size(self, size: Size) -> Size:
        return size[0] + -size[0] % self.size_multiple, size[1] + -size[1] % self.size_multiple

    def scene(self, batch: Tensor, sizes: list[Size]) -> Scene:
        """`batch` is normalised and padded."""
        maps = self._feature_maps(batch)
        with self._mixed_precision():
            per_level = [int(level[0, 0].numel()) * self.rpn.head.cls_logits.out_channels for level in maps]
            few_anchors = sum(per_level) <= FEW_ANCHORS
            with torch.set_grad_enabled(torch.is_grad_enabled() and few_anchors):
                objectness, deltas = concat_box_prediction_layers(*self.rpn.head(maps))
        home = "cpu" if few_anchors else batch.device
        # The generator reads only sizes and the dtype from the maps, and half precision would move anchors.
        outlines = [torch.empty(0, *level.shape[2:], device=home) for level in maps]
        [anchors] = self.rpn.anchor_generator(ImageList(batch, sizes[:1]), outlines)
        count = len(sizes)
        return Scene(
            sizes,
            Pyramid.of(maps),
            anchors,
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
        patches, inside = scene.pyramid.patches(images, anchors // per_cell, reach=len(head.conv))
        with self._mixed_precision():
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
        with self._mixed_precision():
            return region_features(self.roi_heads, scene.pyramid, height, regions)[:count].float()

    def _feature_maps(self, activation: Tensor) -> list[Tensor]:
        body, outputs = self.backbone.body, {}
        for name, block in body.items():
            with self._mixed_precision(name not in self.exact_blocks):
                activation = block(activation)
            if name in body.return_layers:
                outputs[name] = activation
        with self._mixed_precision():
            return list(self.backbone.fpn(outputs).values())

    def _mixed_precision(self, allowed: bool = True) -> torch.autocast:
        enabled = allowed and self.precision != torch.float32
        # Cached casts would keep a second copy of every trained weight.
        return torch.autocast(self.mean.device.type, self.precision if enabled else None, enabled, cache_enabled=False)

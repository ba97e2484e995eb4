"""From images to feature maps, in the fastest arrangement that keeps their values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList

from edge_sfda.ops.norm_folding import fold_norms
from edge_sfda.ops.precision import mixed_precision
from edge_sfda.structures import Size, size_of

RESNET_PAIRS = {f"conv{number}": f"bn{number}" for number in (1, 2, 3)}


class FeatureExtractor(nn.Module):
    """A family adds its heads under their stock names, so that the state dict has the stock model's keys.

    The layers may run in half precision. All box arithmetic must be float32.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, stock: Any, stem: tuple[str, ...], live_norms: bool, precision: torch.dtype) -> None:
        super().__init__()
        self.stem, self.precision, self.backbone = stem, precision, stock.backbone
        # In the stem, bfloat16 drowns the faint detail of thermal frames. Depthwise layers have no fast kernel for it.
        self.exact_blocks = {
            name
            for name, block in self.body.named_children()
            if precision == torch.bfloat16
            and (name in stem or any(getattr(layer, "groups", 1) > 1 for layer in block.modules()))
        }
        self.size_multiple: int = stock.transform.size_divisible
        for name, values in (("mean", stock.transform.image_mean), ("std", stock.transform.image_std)):
            self.register_buffer(name, torch.tensor(values).view(3, 1, 1), persistent=False)
        if not live_norms:
            fold_norms(stock, RESNET_PAIRS)
        for kernel in stock.parameters():
            if kernel.dim() == 4:
                kernel.data = kernel.data.contiguous(memory_format=torch.channels_last)

    @property
    def body(self) -> Any:
        """The backbone without its pyramid, if it has one."""
        return getattr(self.backbone, "body", self.backbone)

    def blocks(self) -> list[nn.Module]:
        return list(self.body.children())

    def padded_size(self, size: Size) -> Size:
        return size[0] + -size[0] % self.size_multiple, size[1] + -size[1] % self.size_multiple

    def batch(self, images: Sequence[Tensor]) -> tuple[Tensor, list[Size]]:
        """The images, normalised and padded, and their own sizes."""
        sizes = [size_of(image) for image in images]
        height, width = self.padded_size((max(h for h, _ in sizes), max(w for _, w in sizes)))
        batch = torch.zeros(len(images), height, width, 3, device=self.mean.device).permute(0, 3, 1, 2)
        for slot, image in zip(batch, images, strict=True):
            slot[:, : image.shape[1], : image.shape[2]] = (image - self.mean) / self.std
        return batch, sizes

    def feature_maps(self, activation: Tensor) -> list[Tensor]:
        returned, outputs = getattr(self.body, "return_layers", ()), {}
        for name, block in self.body.named_children():
            with self.mixed_precision(name not in self.exact_blocks):
                activation = block(activation)
            if name in returned:
                outputs[name] = activation
        if not returned:
            return [activation]
        with self.mixed_precision():
            return list(self.backbone.fpn(outputs).values())

    def mixed_precision(self, allowed: bool = True) -> torch.autocast:
        return mixed_precision(self.mean.device, self.precision if allowed else torch.float32)


def anchors_of(generator: AnchorGenerator, batch: Tensor, maps: list[Tensor], device: torch.device) -> Tensor:
    """(A, 4) for one image."""
    # The generator reads only sizes and the dtype from the maps, and half precision would move anchors.
    outlines = [torch.empty(0, *level.shape[2:], device=device) for level in maps]
    [anchors] = generator(ImageList(batch, [size_of(batch)]), outlines)
    return anchors

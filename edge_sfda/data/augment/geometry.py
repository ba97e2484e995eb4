"""Changes that move pixels, and the boxes with them."""

import torch
from torch import Tensor
from torch.nn import functional as F

from edge_sfda.structures import Size, size_of


def resize(picture: Tensor, size: Size, antialias: bool = False) -> Tensor:
    """Bilinear. Bytes must be on the CPU."""
    if size == size_of(picture):
        return picture
    return F.interpolate(picture[None], size, mode="bilinear", antialias=antialias)[0]


def stored_image(frame: Tensor, size: Size, antialias: bool = False) -> Tensor:
    """A frame at a detector's input size, from 0 to 255, in the smallest type that keeps its values.

    Rounding a resized frame to bytes adds noise, which cost a model 10 mAP50 on smooth thermal frames.
    """
    if size == size_of(frame):
        return frame
    # One channel at a time: a whole 4K frame in float32 takes 100 MB.
    channels = [resize(channel[None].float(), size, antialias)[0].half() for channel in frame]
    return torch.stack(channels, 2).permute(2, 0, 1)


def mirror_boxes(boxes: Tensor, width: int) -> Tensor:
    x1, y1, x2, y2 = boxes.unbind(1)
    return torch.stack([width - x2, y1, width - x1, y2], 1)

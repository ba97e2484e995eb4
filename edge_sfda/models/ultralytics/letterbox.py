"""How a YOLO takes a frame: shrunk or grown to fit a canvas, in its own proportions, and centred on grey."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional as F

from edge_sfda.models.spec import ModelOptions
from edge_sfda.structures import Size

PADDING = 114 / 255


def input_sides(options: ModelOptions, stored: int | Sequence[int], stride: int) -> Size:
    """Short and long. One size is the library's `imgsz`, the longer side, which it rounds up to whole strides."""
    given = [side for side in (options.min_size, options.max_size) if side]
    sides = given or ([stored] if isinstance(stored, int) else sorted(stored))
    return in_whole_strides((sides[0], sides[-1]), stride)


def turned_like(frame_size: Size, short: int, long: int) -> Size:
    return (short, long) if frame_size[0] <= frame_size[1] else (long, short)


def fitted(frame_size: Size, canvas: Size) -> Size:
    scale = min(room / side for room, side in zip(canvas, frame_size, strict=True))
    return max(1, round(frame_size[0] * scale)), max(1, round(frame_size[1] * scale))


def in_whole_strides(size: Size, stride: int) -> Size:
    return size[0] + -size[0] % stride, size[1] + -size[1] % stride


def centred(images: Tensor, size: Size) -> tuple[Tensor, tuple[int, int]]:
    """(N, 3, h, w) images padded to `size`, and the x and y of their corner in the result."""
    down, across = size[0] - int(images.shape[2]), size[1] - int(images.shape[3])
    top, left = down // 2, across // 2
    padded = F.pad(images, (left, across - left, top, down - top), value=PADDING) if down or across else images
    return padded, (left, top)

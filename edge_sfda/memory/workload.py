"""Predicting peak memory from the model and the frames' sizes."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from edge_sfda.data.batching import PIXELS_PER_PASS
from edge_sfda.memory.allocator import Release
from edge_sfda.memory.probe import META, Cost, Probe
from edge_sfda.models.interface import Part
from edge_sfda.models.model import Model
from edge_sfda.structures import Size

AnyRecipe = TypeVar("AnyRecipe")

FLOAT = 4  # bytes
# Library code that is paged in, kernel caches and Python objects. The CUDA figure is an allowance.
RUNTIME_BYTES = {"cpu": 80_000_000, "cuda": 400_000_000}
BYTES_PER_THREAD = 10_000_000
KERNEL_BYTES_PER_SIZE, SIZES_CACHED = 15_000_000, 5  # oneDNN builds kernels for each size of image
# An allocator that keeps freed blocks cannot always reuse them.
KEEPING_SLACK = {"cpu": 1.6, "cuda": 1.3}
SMALL_BLOCK_BYTES = 40_000_000  # that it keeps while it releases the large ones
DECODING_BYTES_PER_PIXEL = 8
VIDEO_BYTES_PER_PIXEL = 24  # for the decoder's reference frames
PADDING = 1.05  # of images, to a multiple of the stride
ALIVE_WHILE_POOLING = 0.5  # of the feature maps' peak
OPTIMIZER_COPIES = {"sgd": 1, "adamw": 2}


@dataclass(frozen=True)
class Layout:
    """The choices that trade speed for memory and leave the maths alone."""

    pixels_per_pass: int
    recompute: bool  # the backbone's activations, in the backward pass
    release: Release
    park_teacher: bool = False  # in a file, between its uses


class Workload(ABC, Generic[AnyRecipe]):
    # The true recipe and then its compromises, mildest first, under the names of what they change.
    variants: dict[tuple[str, ...], AnyRecipe]

    def __init__(self, model: Model, sizes: Counter[Size], has_video: bool, device: torch.device) -> None:
        self.device, self.probe = device, Probe(model, device)
        self.detector = model.detector(META)
        self.weight_bytes = float_bytes(self.detector.state_dict().values())
        sizes = sizes or Counter([(1, 1)])
        self.input_sizes = {size: self.detector.input_size(size) for size in sizes}
        self.frames_by_pixels: Counter[int] = Counter()  # at the input size
        for size, count in sizes.items():
            self.frames_by_pixels[math.prod(self.input_sizes[size])] += count
        self.pixels = max(self.frames_by_pixels)
        resized = any(size != own for size, own in self.input_sizes.items())
        self.stored_bytes = self.pixels * (6 if resized else 3)  # float16, or bytes
        per_pixel = DECODING_BYTES_PER_PIXEL * (2 if model.spec.pixel_range else 1) + VIDEO_BYTES_PER_PIXEL * has_video
        self.decoding_bytes = max(map(math.prod, sizes)) * per_pixel
        self.runtime_bytes = RUNTIME_BYTES[device.type]
        if device.type == "cpu":
            self.runtime_bytes += (torch.get_num_threads() - 1) * BYTES_PER_THREAD
            self.runtime_bytes += min(len(self.frames_by_pixels) - 1, SIZES_CACHED) * KERNEL_BYTES_PER_SIZE

    @abstractmethod
    def need(self, recipe: AnyRecipe, layout: Layout) -> int:
        """Bytes above the floor."""

    def layouts(self, recipe: AnyRecipe) -> Iterator[Layout]:
        """Fastest first."""
        # Releasing costs a GPU run nothing, because its tensors are elsewhere.
        releases: tuple[Release, ...] = ("all",) if self.device.type == "cuda" else ("none", "large", "all")
        pixels = PIXELS_PER_PASS[self.device.type]
        while pixels >= 2 * self.pixels:
            yield Layout(pixels, recompute=False, release=releases[0])
            pixels //= 2
        for release in releases:
            for recompute in (False, True):
                yield Layout(self.pixels, recompute, release)

    def _trained_bytes(self, frozen: tuple[Part, ...]) -> int:
        return float_bytes(set(self.detector.parameters()) - set(self.detector.parameters_of(frozen)))

    def _with_optimizer(self, learnt: int, optimizer: str) -> int:
        return learnt * (1 + OPTIMIZER_COPIES[optimizer])

    def _split_batch(self, batch: int, layout: Layout, cost: Cost, regions: int) -> int:
        """The largest pass of a batch."""
        return max(
            self._pass(pixels, min(batch, layout.pixels_per_pass // pixels), cost, regions)
            for pixels in self.frames_by_pixels
        )

    def _pass(self, pixels: float, images: int, cost: Cost, regions: int) -> int:
        maps = cost(pixels * PADDING)
        return max(1, images) * int(max(maps, maps * ALIVE_WHILE_POOLING + regions * self.probe.region_bytes()))

    def _passing(self, learning: int, looking: int, layout: Layout) -> int:
        """What the allocator takes for tensors that come and go."""
        if self.device.type == "cpu" and layout.release != "none":
            return max(learning, looking + self.decoding_bytes) + SMALL_BLOCK_BYTES * (layout.release == "large")
        # The decoding thread has a heap of its own.
        return int(KEEPING_SLACK[self.device.type] * max(learning, looking)) + self.decoding_bytes


def float_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors) * FLOAT

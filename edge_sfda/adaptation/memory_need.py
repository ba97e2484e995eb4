"""Predicting a run's peak memory from the model, the frames' sizes and the recipe. Nothing is run to find it."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from edge_sfda.adaptation import gate
from edge_sfda.adaptation.recipes import Recipe
from edge_sfda.data.frames import file_of, frame_sizes
from edge_sfda.data.mosaic import MOST_NODES
from edge_sfda.detectors.model import Model
from edge_sfda.device.allocator import Release
from edge_sfda.methods.norm_statistics import NORM_PIXELS
from edge_sfda.methods.relation_graph import RelationGraph

META = torch.device("meta")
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
NORM_COPIES = 1.5  # of an activation, while its statistics are taken
OPINION_BYTES = 5_000
HALF_PRECISION_KERNEL_BYTES = 35_000_000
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


class Workload:
    def __init__(self, model: Model, paths: list[Path], recipe: Recipe, device: torch.device) -> None:
        self.device, self.footprint = device, model.footprint
        self.detector = model.detector(META)
        self.weight_bytes = _size(self.detector.state_dict().values())
        self.graph_bytes = self._graph(recipe)
        self.stored_share = sum(own.nbytes for own in model.weights.values()) / _size(model.weights.values())
        sizes = frame_sizes(paths) or Counter([(1, 1)])
        inputs = {size: self.detector.input_size(size) for size in sizes}
        self.frames_by_pixels: Counter[int] = Counter()  # at the input size
        for size, count in sizes.items():
            self.frames_by_pixels[math.prod(inputs[size])] += count
        self.pixels = max(self.frames_by_pixels)
        resized = any(size != own for size, own in inputs.items())
        self.stored_bytes = self.pixels * (6 if resized else 3)  # float16, or bytes
        per_pixel = DECODING_BYTES_PER_PIXEL * (2 if model.spec.pixel_range else 1)
        per_pixel += VIDEO_BYTES_PER_PIXEL * any(file_of(path) != path for path in paths)
        self.decoding_bytes = max(map(math.prod, sizes)) * per_pixel
        self.runtime_bytes = RUNTIME_BYTES[device.type]
        if device.type == "cpu":
            self.runtime_bytes += (torch.get_num_threads() - 1) * BYTES_PER_THREAD
            self.runtime_bytes += min(len(self.frames_by_pixels) - 1, SIZES_CACHED) * KERNEL_BYTES_PER_SIZE

    def need(self, recipe: Recipe, layout: Layout) -> int:
        """Bytes above the floor."""
        trained = _size(self.detector.parameters()) - _size(self.detector.parameters_of(recipe.frozen))
        learnt = trained + self.graph_bytes
        held = self.runtime_bytes + self._source(recipe) + self._frames(recipe)
        training_state = learnt * (1 + OPTIMIZER_COPIES[recipe.schedule.optimizer]) + (trained if recipe.gating else 0)
        learning = learnt + self._learning(recipe, layout, trained) - (trained if layout.park_teacher else 0)
        views = (*recipe.labelling.views, *(gate.VIEWS if recipe.gating else ()))
        looking = max(self._looking(recipe, view.zoom, layout.pixels_per_pass) for view in views)
        if recipe.gating:  # norms are measured before there is a student
            looking = max(looking, int(NORM_COPIES * self._looking(recipe, 1.0, NORM_PIXELS)) - training_state)

        if self.device.type == "cpu" and layout.release != "none":
            passing = max(learning, looking + self.decoding_bytes) + SMALL_BLOCK_BYTES * (layout.release == "large")
        else:  # the decoding thread has a heap of its own
            passing = int(KEEPING_SLACK[self.device.type] * max(learning, looking)) + self.decoding_bytes
        return held + training_state + passing

    def _source(self, recipe: Recipe) -> int:
        if not recipe.compact:
            return self.weight_bytes
        heads = _size(self.detector.parameters_of(["heads"]))
        return self.weight_bytes - heads // 2 + int(heads * self.stored_share) + HALF_PRECISION_KERNEL_BYTES

    def _graph(self, recipe: Recipe) -> int:
        with META:
            return _size(RelationGraph(self.detector.feature_width, recipe.graph).parameters()) if recipe.graph else 0

    def _frames(self, recipe: Recipe) -> int:
        """The labelled group, the batch drawn from it, and the teacher's earlier opinions."""
        batch, labelling = recipe.schedule.batch_size, recipe.labelling
        labelled = self.stored_bytes + labelling.nodes * self.detector.feature_width * FLOAT
        opinions = min(self.frames_by_pixels.total(), recipe.most_frames) * (labelling.votes - 1) * OPINION_BYTES
        return batch * (recipe.batches_ahead * labelled + self.pixels * 3 * FLOAT) + opinions

    def _learning(self, recipe: Recipe, layout: Layout, trained: int) -> int:
        batch = recipe.schedule.batch_size
        rates = self.footprint.recomputing if layout.recompute else self.footprint.learning
        nodes = 0 if not recipe.graph else MOST_NODES if recipe.mosaic else recipe.labelling.nodes
        # Kernels with their norms folded in are kept for the backward pass. A lone pass turns them into gradients.
        folded = trained if batch > 1 and not layout.recompute else 0
        rate, regions = rates["stem" not in recipe.frozen], recipe.sampling.regions + nodes
        return folded + max(
            self._pass(pixels, min(batch, layout.pixels_per_pass // pixels), rate, regions)
            for pixels in self.frames_by_pixels
        )

    def _looking(self, recipe: Recipe, zoom: float, pixels_per_pass: int) -> int:
        regions = max(self.detector.stock_regions, recipe.labelling.regions or 0)
        return max(
            self._pass(
                pixels * zoom**2, min(count, int(pixels_per_pass / pixels / zoom**2)), self.footprint.looking, regions
            )
            for pixels, count in self.frames_by_pixels.items()
        )

    def _pass(self, pixels: float, images: int, per_pixel: int, regions: int) -> int:
        maps = pixels * PADDING * per_pixel
        return max(1, images) * int(max(maps, maps * ALIVE_WHILE_POOLING + regions * self.footprint.region))


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors) * FLOAT

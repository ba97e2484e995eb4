"""A DETR of any kind behind the detector interface. The network and its loss are the library's own.

N images    Q queries    C classes
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from edge_sfda.models.dense import DenseDetector
from edge_sfda.models.interface import USUAL_DETECTIONS, ExportOptions, InstanceDetector, Part, Sampling, with_tensors
from edge_sfda.models.spec import ModelSpec
from edge_sfda.models.static_graph import StaticGraph
from edge_sfda.models.transformers.architectures import Architecture, Criterion
from edge_sfda.models.transformers.layers import STEM, fold_known_norms, outermost_blocks, pin_position_codes
from edge_sfda.models.transformers.losses import set_losses
from edge_sfda.models.transformers.preprocessing import Preprocessing
from edge_sfda.ops.precision import compute_type, mixed_precision
from edge_sfda.structures import Detections, Instances, Size, Target, rescale_boxes, size_of

CONSTANTS = ("decoder.reg_scale", "decoder.up")  # that D-FINE keeps as parameters


class DetrDetector(InstanceDetector, DenseDetector):
    """Its instances are the queries."""

    def __init__(
        self, spec: ModelSpec, architecture: Architecture, network: Any, preprocessing: Preprocessing, processor: Any
    ) -> None:
        super().__init__()
        self.spec, self.architecture = spec, architecture
        self.network: Any = network
        self.preprocessing, self.processor = preprocessing, preprocessing.written_into(processor)
        self.grid = architecture.grid(network.config)
        self.antialias, self.best_class_only = architecture.resizes_in_bytes, architecture.softmax
        self.feature_width = architecture.class_layer(network).in_features

    def input_size(self, frame_size: Size) -> Size:
        return self.preprocessing.input_size(frame_size)

    def prepare(self, live_norms: bool) -> None:
        if not live_norms:
            fold_known_norms(self.network)

    def train(self, mode: bool = True) -> "DetrDetector":
        """Only the norms follow. The rest would add dropout and further groups of queries."""
        super().train(False)
        for module in self.modules():
            if module is self or isinstance(module, nn.BatchNorm2d):
                module.training = mode
        return self

    def parameters_of(self, parts: Sequence[Part]) -> list[nn.Parameter]:
        return [
            parameter
            for name, parameter in self.network.named_parameters()
            if ("stem" in parts and STEM.match(name))
            or ("heads" in parts and not name.startswith(self.architecture.body))
        ]

    def fixed_parameters(self) -> list[nn.Parameter]:
        return [parameter for name, parameter in self.network.named_parameters() if name.endswith(CONSTANTS)]

    def blocks(self) -> list[nn.Module]:
        return outermost_blocks(self.network)

    @property
    def classifier(self) -> nn.Module:
        return _QueryClassifier(self.architecture.class_layer(self.network), self.architecture.softmax)

    def raw_outputs(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self._decoded(*self._run(images))

    def candidates(self, boxes: Tensor, scores: Tensor, limit: int | None) -> tuple[Tensor, Tensor, Tensor]:
        """Like the library, no more than there are queries."""
        count = self.network.config.num_queries
        boxes, scores, labels = super().candidates(boxes, scores, limit)
        return boxes[:count], scores[:count], labels[:count]

    @torch.no_grad()
    def static_graph(self, frame_size: Size, options: ExportOptions) -> StaticGraph:
        pinned = with_tensors(self, lambda _, tensor: tensor)
        pin_position_codes(pinned.network)
        pinned.raw_outputs(torch.zeros(1, 3, *self.input_size(frame_size), device=self.device))
        return DenseDetector.static_graph(pinned, frame_size, options)

    @torch.no_grad()
    def observe(self, images: Sequence[Tensor], regions: int | None = None) -> list[tuple[Detections, Instances]]:
        outputs, extent = self._run(torch.stack(list(images)))
        boxes, scores = (each.cpu() for each in self._decoded(outputs, extent))
        best = scores.amax(2).topk(min(regions or USUAL_DETECTIONS, scores.shape[1])).indices
        found = self.select(boxes, scores, size_of(images[0]))
        return list(zip(found, self._instances(outputs, boxes, list(best)), strict=True))

    def losses(
        self, images: Sequence[Tensor], targets: Sequence[Target], sampling: Sampling, regions: Sequence[Tensor]
    ) -> tuple[dict[str, Tensor], Instances]:
        outputs, extent = self._run(torch.stack(list(images)))
        stages = self.architecture.stages(self.network, outputs)
        losses = set_losses(self._criterion, stages, list(targets), extent, self.architecture.softmax)
        # A query's number means nothing in another view, so each region takes the one with the nearest box.
        boxes = _corners(outputs.pred_boxes.detach().cpu(), extent)
        nearest = [torch.cdist(given, own, p=1).argmin(1) for given, own in zip(regions, boxes, strict=True)]
        return losses, Instances.join(self._instances(outputs, boxes, nearest))

    @cached_property
    def _criterion(self) -> Criterion:
        return self.architecture.criterion(self.network.config)

    def _run(self, images: Tensor) -> tuple[Any, Size]:
        """The network's outputs, and the size in the images' pixels that its boxes are shares of."""
        size, padded = (int(images.shape[2]), int(images.shape[3])), self.preprocessing.padded
        canvas = self.grid.canvas((max(size[0], padded[0]), max(size[1], padded[1])) if padded else size)
        pixels, mask = self.preprocessing.normalised(images), None
        if canvas != size and padded:
            margins = (0, canvas[1] - size[1], 0, canvas[0] - size[0])
            pixels, mask = F.pad(pixels, margins), F.pad(images.new_ones(len(images), *size), margins)
        elif canvas != size:
            pixels = F.interpolate(pixels, canvas, mode="bilinear")
        with _in_half_precision(self.network.model.backbone, self.device):
            outputs = self.architecture.run(self.network, pixels.contiguous(memory_format=torch.channels_last), mask)
        return outputs, canvas if padded else size

    def _decoded(self, outputs: Any, extent: Size) -> tuple[Tensor, Tensor]:
        scores = outputs.logits.softmax(2)[:, :, :-1] if self.architecture.softmax else outputs.logits.sigmoid()
        return _corners(outputs.pred_boxes, extent), scores

    def _instances(self, outputs: Any, boxes: Tensor, queries: list[Tensor]) -> list[Instances]:
        features, classifier = self.architecture.features(self.network, outputs), self.classifier
        chosen = [features[image, rows.to(features.device)] for image, rows in enumerate(queries)]
        return [
            Instances(own[rows], each, classifier(each)) for own, rows, each in zip(boxes, queries, chosen, strict=True)
        ]


class _QueryClassifier(nn.Module):
    """No object comes first. Beside sigmoids it is a zero, so that a softmax is near them."""

    def __init__(self, layer: nn.Linear, softmax: bool) -> None:
        super().__init__()
        self.layer, self.softmax = layer, softmax

    def forward(self, features: Tensor) -> Tensor:
        logits = self.layer(features)
        return logits.roll(1, 1) if self.softmax else F.pad(logits, (1, 0))


def _corners(boxes: Tensor, extent: Size) -> Tensor:
    centres, reach = boxes[:, :, :2], boxes[:, :, 2:] * 0.5
    return rescale_boxes(torch.cat([centres - reach, centres + reach], 2), (1, 1), extent)


@contextmanager
def _in_half_precision(backbone: nn.Module, device: torch.device) -> Iterator[None]:
    """Where the device gains by it. The backbone alone: box arithmetic runs all through the rest."""
    precision = compute_type(device, compact=False)
    with ExitStack() as hooks, ExitStack() as autocast:

        def begin(*_: Any) -> None:
            autocast.enter_context(mixed_precision(device, precision))

        def end(_module: nn.Module, _inputs: Any, maps: Any) -> Any:
            autocast.close()
            return tree_map_only(Tensor, lambda each: each.float() if each.dtype == precision else each, maps)

        if precision != torch.float32:
            hooks.enter_context(backbone.register_forward_pre_hook(begin))
            hooks.enter_context(backbone.register_forward_hook(end))
        yield

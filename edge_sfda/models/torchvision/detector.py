"""What the detectors on a `FeatureExtractor` share, in training and in export."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from edge_sfda.models.interface import ExportableDetector, InstanceDetector, Part, Weights
from edge_sfda.models.static_graph import StaticGraph
from edge_sfda.models.torchvision.description import TorchvisionSpec
from edge_sfda.models.torchvision.feature_extractor import FeatureExtractor
from edge_sfda.structures import Size


class TorchvisionDetector(InstanceDetector, ExportableDetector):
    spec: TorchvisionSpec

    def __init__(self, spec: TorchvisionSpec, stages: FeatureExtractor, stock_keys: list[str]) -> None:
        super().__init__()
        self.spec, self.stages, self._stock_keys = spec, stages.requires_grad_(False), stock_keys

    def input_size(self, frame_size: Size) -> Size:
        scale = min(self.spec.min_size / min(frame_size), self.spec.max_size / max(frame_size))
        return max(1, int(frame_size[0] * scale)), max(1, int(frame_size[1] * scale))

    def parameters_of(self, parts: Sequence[Part]) -> list[nn.Parameter]:
        backbone = self.stages.backbone
        modules = {
            "stem": [block for name, block in self.stages.body.named_modules() if name in self.stages.stem],
            "heads": [module for module in self.stages.children() if module is not backbone],
        }
        return [parameter for part in parts for module in modules[part] for parameter in module.parameters()]

    def blocks(self) -> list[nn.Module]:
        return self.stages.blocks()

    def feature_maps(self, images: Sequence[Tensor]) -> list[Tensor]:
        return self.stages.feature_maps(self.stages.batch(images)[0])

    def weights(self) -> Weights:
        own = self.stages.state_dict()
        return {key: own[key] for key in self._stock_keys}


class TorchvisionGraph(StaticGraph):
    def __init__(self, detector: TorchvisionDetector, frame_size: Size) -> None:
        super().__init__(detector, frame_size)
        self.stages = detector.stages

    def normalised(self, pixels: Tensor) -> Tensor:
        height, width = self.stages.padded_size(self.input_size)
        return F.pad(
            (pixels - 255 * self.stages.mean) * (1 / (255 * self.stages.std)),
            (0, width - self.input_size[1], 0, height - self.input_size[0]),
        )

"""The four stock Faster R-CNN constructors, and loading weights into them strictly."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torchvision.models import get_model, get_model_weights
from torchvision.models.detection import FasterRCNN

from edge_sfda.detectors.checkpoint import Weights
from edge_sfda.detectors.faster_rcnn.detector import FasterRcnnDetector
from edge_sfda.detectors.precision import compute_type
from edge_sfda.detectors.protocol import Architecture, Detector, Footprint
from edge_sfda.detectors.spec import DEFAULT_NORM_EPS, ModelSpec
from edge_sfda.errors import InputError, MissingDependencyError
from edge_sfda.structures import Detections

LANDMARK = "roi_heads.box_predictor.cls_score.weight"
BATCH_COUNTER = "num_batches_tracked"  # live norms have it, frozen ones do not
RENAMED_KEYS = (  # since torchvision 0.13
    (r"^(rpn\.head\.conv)\.(weight|bias)$", r"\1.0.0.\2"),
    (r"^(backbone\.fpn\.(?:inner|layer)_blocks\.\d+)\.(weight|bias)$", r"\1.0.\2"),
)


@dataclass(frozen=True)
class FasterRcnnArchitecture:
    name: str
    input_sizes: tuple[int, int]
    telltale_keys: tuple[str, ...]
    stem: tuple[str, ...]
    footprint: Footprint
    published_norm_eps: float = DEFAULT_NORM_EPS

    def fits(self, weights: Weights) -> bool:
        return all(key in weights for key in self.telltale_keys)

    def class_count(self, weights: Weights) -> int:
        return len(weights[LANDMARK])

    def published(self) -> tuple[ModelSpec, Weights]:
        coco = get_model_weights(self.name).COCO_V1
        try:
            weights = coco.get_state_dict(progress=False, check_hash=True, weights_only=True, map_location="cpu")
        except OSError as error:
            raise MissingDependencyError(
                f"Cannot download {coco.url}: {error}. "
                f"On an offline device, copy that file into {torch.hub.get_dir()}/checkpoints."
            ) from error
        except (RuntimeError, EOFError) as error:
            raise InputError(
                f"The copy of {coco.url} is damaged. Delete it from {torch.hub.get_dir()}/checkpoints."
            ) from error
        classes = tuple(coco.meta["categories"])
        return ModelSpec(self.name, classes, *self.input_sizes, self.published_norm_eps), weights

    def fresh_weights(self, spec: ModelSpec) -> Weights:
        return dict(self._construct(spec).state_dict())

    def checked(self, spec: ModelSpec, weights: Weights) -> Weights:
        for old, new in RENAMED_KEYS:
            weights = {re.sub(old, new, key): value for key, value in weights.items()}
        with torch.device("meta"):
            expected = self._construct(spec).state_dict()
        faults = [f"{key} is missing" for key in expected if key not in weights and BATCH_COUNTER not in key]
        for key, value in weights.items():
            if key not in expected:
                faults.append(f"{key} does not belong")
            elif value.shape != expected[key].shape:
                faults.append(f"{key} has shape {tuple(value.shape)}, not {tuple(expected[key].shape)}")
        if faults:
            raise ValueError(faults[0] + (f", and {len(faults) - 1} more tensors differ" if faults[1:] else ""))
        return weights

    def stock(self, spec: ModelSpec, weights: Weights, device: torch.device) -> Callable[[Tensor], Detections]:
        network = self._load(spec, weights, device)

        @torch.inference_mode()
        def detect(frame: Tensor) -> Detections:
            [found] = network([frame.to(device).float() / 255])
            return Detections(found["boxes"], found["scores"], found["labels"]).cpu()

        return detect

    def detector(
        self, spec: ModelSpec, weights: Weights, device: torch.device, live_norms: bool, compact: bool
    ) -> Detector:
        precision = compute_type(device, compact)
        network = self._load(spec, weights, device, precision if compact else torch.float32)
        return FasterRcnnDetector(spec, network, list(weights), self.stem, live_norms, precision).to(device)

    def _construct(self, spec: ModelSpec) -> FasterRCNN:
        sizes = {"min_size": spec.min_size, "max_size": spec.max_size}
        return get_model(self.name, weights=None, weights_backbone=None, num_classes=len(spec.classes), **sizes)

    def _load(
        self, spec: ModelSpec, weights: Weights, device: torch.device, head_type: torch.dtype = torch.float32
    ) -> FasterRCNN:
        with torch.device("meta"):  # skips a random initialisation that would be thrown away
            network = self._construct(spec)
        for layer in network.roi_heads.box_head.children():
            if isinstance(layer, nn.Linear):
                layer.to(head_type)
        tensors = {
            key: weights.get(key, torch.zeros(())).to(device, blank.dtype)
            for key, blank in network.state_dict().items()
        }
        network.load_state_dict(tensors, assign=True)
        for module in network.modules():
            if isinstance(module, nn.BatchNorm2d):
                # torch's own batch norm rejects zero, and this changes no float32 variance that matters.
                module.eps = max(spec.norm_eps, 1e-30)
        return network.eval()


_RESNET_STEM, _MOBILENET_STEM = ("conv1", "bn1", "layer1"), ("0", "1", "2", "3")
_RESNET_KEY, _MOBILENET_KEYS = "backbone.body.conv1.weight", ("backbone.body.0.0.weight",)
# From benchmarks/footprint.py. The MobileNets pool as the ResNets do whenever that takes the most memory.
_RESNET_FOOTPRINT = Footprint(looking=410, learning=(790, 1125), recomputing=(340, 440), region=120_000)
_MOBILENET_FOOTPRINT = Footprint(looking=110, learning=(355, 545), recomputing=(110, 240), region=120_000)

ARCHITECTURES: dict[str, Architecture] = {
    architecture.name: architecture
    for architecture in (
        FasterRcnnArchitecture(
            "fasterrcnn_resnet50_fpn",
            (800, 1333),
            (_RESNET_KEY, "roi_heads.box_head.fc6.weight"),
            _RESNET_STEM,
            _RESNET_FOOTPRINT,
            published_norm_eps=0.0,
        ),
        FasterRcnnArchitecture(
            "fasterrcnn_resnet50_fpn_v2",
            (800, 1333),
            (_RESNET_KEY, "roi_heads.box_head.0.0.weight"),
            _RESNET_STEM,
            replace(_RESNET_FOOTPRINT, region=420_000),
        ),
        FasterRcnnArchitecture(
            "fasterrcnn_mobilenet_v3_large_fpn", (800, 1333), _MOBILENET_KEYS, _MOBILENET_STEM, _MOBILENET_FOOTPRINT
        ),
        FasterRcnnArchitecture(
            "fasterrcnn_mobilenet_v3_large_320_fpn", (320, 640), _MOBILENET_KEYS, _MOBILENET_STEM, _MOBILENET_FOOTPRINT
        ),
    )
}

"""Detectors put together from torchvision's parts, as its tutorials do, and what their owners must write down."""

import json

import torch
from torchvision.models import mobilenet_v3_small
from torchvision.models.detection import FCOS, FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN, mobilenet_backbone, resnet_fpn_backbone
from torchvision.ops import MultiScaleRoIAlign
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from helpers import CLASSES, SIZES, scene
from random_model import lively_weights

RATIOS = [0.5, 1.0, 2.0]


def resnet(depth, **settings):
    return resnet_fpn_backbone(
        backbone_name=f"resnet{depth}", weights=None, norm_layer=torch.nn.BatchNorm2d, **settings
    )


def mobilenet(version, **settings):
    name = f"mobilenet_{version}"
    return mobilenet_backbone(backbone_name=name, weights=None, fpn=True, norm_layer=torch.nn.BatchNorm2d, **settings)


def small_fcos():
    layers = {"2": "0", "4": "1", "12": "2"}
    return FCOS(
        BackboneWithFPN(mobilenet_v3_small().features, layers, [24, 40, 576], 64, LastLevelP6P7(64, 64)), 3, **SIZES
    )


def faster_rcnn(backbone, sizes, ratios, **settings):
    return FasterRCNN(
        backbone, 3, rpn_anchor_generator=AnchorGenerator(sizes, [ratios] * len(sizes)), **SIZES, **settings
    )


CUSTOM = {
    "small fcos": (small_fcos, {"norm_eps": 0.001}),
    "resnet18": (lambda: FasterRCNN(resnet(18), 3, **SIZES), {}),
    "other anchors, one pooled map": (
        lambda: faster_rcnn(
            resnet(34, returned_layers=[2, 3]),
            [[12, 20], [40, 50], [70, 90]],
            [1.0, 3.0],
            box_roi_pool=MultiScaleRoIAlign(["0"], 7, 2),
        ),
        {"anchor_sizes": [[12, 20], [40, 50], [70, 90]], "aspect_ratios": [1, 3], "featmap_names": ["0"]},
    ),
    "mobilenet with fine maps": (
        lambda: faster_rcnn(mobilenet("v2", returned_layers=[2, 3, 4]), [[16], [32], [64], [128]], RATIOS),
        {"anchor_sizes": [16, 32, 64, 128]},
    ),
    "fcos with three maps": (
        lambda: FCOS(
            resnet(18, returned_layers=[3, 4]), 3, anchor_generator=AnchorGenerator((16, 32, 64), (1.0,)), **SIZES
        ),
        {"anchor_sizes": [16, 32, 64]},
    ),
}


def save_custom(folder, name):
    """The file, and the network that it came from."""
    make, description = CUSTOM[name]
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        network = make()
        torch.save(lively_weights(network, [scene(seed) / 255 for seed in range(2)]), folder / "custom.pth")
    (folder / "custom.json").write_text(json.dumps({"classes": CLASSES, **SIZES, **description}))
    return folder / "custom.pth", network

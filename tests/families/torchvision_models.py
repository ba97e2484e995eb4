"""A small random model of each of torchvision's kinds, and what torchvision alone finds with such a file."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torchvision.models import mobilenet_v3_small, vgg
from torchvision.models.detection import FCOS, FasterRCNN, MaskRCNN, RetinaNet, ssdlite320_mobilenet_v3_large
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.ssd import SSD, SSDFeatureExtractorVGG
from torchvision.ops import MultiScaleRoIAlign
from torchvision.ops.feature_pyramid_network import LastLevelP6P7
from torchvision.transforms.functional import pil_to_tensor

from helpers import CLASSES, SIZES, scene
from random_model import lively_weights

RATIOS = (0.5, 1.0, 2.0)
SMALL = {"norm_eps": 0.001, **SIZES}
FEW_REGIONS = {"rpn_pre_nms_top_n_test": 150, "rpn_post_nms_top_n_test": 50}
TWO_STAGES = SMALL | FEW_REGIONS | {"classes": CLASSES}
ONE_STAGE = {"classes": CLASSES, "detections_per_img": 100}

DESCRIPTIONS = {
    "fasterrcnn": TWO_STAGES | {"arch": "fasterrcnn_mobilenet_v3_small_fpn", "anchor_sizes": [[16, 32, 64]] * 3},
    "fcos": ONE_STAGE | SMALL | {"arch": "fcos_mobilenet_v3_small_fpn"},
    # It has no output for the background, so person is class 0.
    "retinanet": ONE_STAGE
    | SMALL
    | {"arch": "retinanet_mobilenet_v3_small_fpn", "classes": CLASSES[1:], "anchor_sizes": [16, 32, 64, 128, 256]},
    # No smaller input gets through its last layers, and an image takes a core about a second.
    "ssd": ONE_STAGE | {"arch": "ssd300_vgg16", "min_size": 268, "max_size": 268},
    "ssdlite": ONE_STAGE
    | {"arch": "ssdlite320_mobilenet_v3_large", "min_size": 160, "max_size": 160, "score_thresh": 0.01},
    "fasterrcnn_no_pyramid": TWO_STAGES | {"arch": "fasterrcnn_mobilenet_v3_small", "anchor_sizes": [[16, 32, 64]]},
    "maskrcnn": TWO_STAGES | {"arch": "maskrcnn_mobilenet_v3_small_fpn", "anchor_sizes": [[16, 32, 64]] * 3},
}


def library_network(path):
    """The network of a file that was made here, or adapted from one, as its owner would load it."""
    network = _network(json.loads(Path(path).with_suffix(".json").read_text()))
    network.load_state_dict(torch.load(path, weights_only=True))
    return network.eval()


@torch.no_grad()
def library_predictions(path, pil_image):
    """Boxes, scores and the network's own class ids."""
    network = library_network(path)
    if isinstance(network, MaskRCNN):
        network.roi_heads.mask_roi_pool = None  # masks are slow, and change no box
    [found] = network([pil_to_tensor(pil_image.convert("RGB")) / 255])
    return found["boxes"], found["scores"], found["labels"]


def _network(described):
    kind, outputs = described["arch"].partition("_")[0], len(described["classes"])
    settings = {key: described[key] for key in (*FEW_REGIONS, "detections_per_img", "score_thresh") if key in described}
    if kind.startswith("ssd"):
        return _ssd(kind, outputs, (described["min_size"],) * 2, settings)
    settings |= {key: described[key] for key in SIZES}
    body, sizes = mobilenet_v3_small().features, described.get("anchor_sizes", ())
    anchors = AnchorGenerator(sizes, (RATIOS,) * len(sizes)) if sizes else None
    if kind in ("fcos", "retinanet"):
        pyramid = BackboneWithFPN(body, {"2": "0", "4": "1", "12": "2"}, [24, 40, 576], 32, LastLevelP6P7(32, 32))
        if kind == "fcos":
            return FCOS(pyramid, outputs, **settings)
        return RetinaNet(pyramid, outputs, anchor_generator=anchors, **settings)
    if described["arch"].endswith("_fpn"):
        backbone = BackboneWithFPN(body, {"9": "0", "12": "1"}, [96, 576], 32)
    else:
        backbone = body[:10]
        backbone.out_channels, settings["box_roi_pool"] = 96, MultiScaleRoIAlign(["0"], 7, 2)
    return (MaskRCNN if kind == "maskrcnn" else FasterRCNN)(backbone, outputs, rpn_anchor_generator=anchors, **settings)


def _ssd(kind, outputs, size, settings):
    if kind == "ssdlite320":
        network = ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=outputs, **settings)
        network.transform.fixed_size = size
        return network
    # As ssd300_vgg16 makes it, but for the 500 MB classifier that it throws away.
    boxes = DefaultBoxGenerator(
        [[2], [2, 3], [2, 3], [2, 3], [2], [2]],
        scales=[0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05],
        steps=[8, 16, 32, 64, 100, 300],
    )
    backbone = SSDFeatureExtractorVGG(vgg.make_layers(vgg.cfgs["D"]), highres=False)
    backbone.out_channels = [512, 1024, 512, 256, 256, 256]
    return SSD(backbone, boxes, size, outputs, [0.48235, 0.45882, 0.40784], [1 / 255] * 3, **settings)


@torch.no_grad()
def _lively_anchors(network, images):
    """`lively_weights` for RetinaNet and SSD."""
    for module in network.eval().modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train().momentum = 1.0
            module.weight.uniform_(0.3, 0.8)
            module.bias.normal_(0.3, 0.2)
        elif isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight)
    classes, boxes = network.head.classification_head, network.head.regression_head
    if isinstance(network, RetinaNet):
        scorers, spreads = [classes.cls_logits], {boxes.bbox_reg: 0.2}
    else:
        scorers = [list(level.modules())[-1] for level in classes.module_list]
        spreads = {list(level.modules())[-1]: 1.0 for level in boxes.module_list}
    spreads |= dict.fromkeys(scorers, 1.5)
    seen = {layer: [] for layer in spreads}
    with ExitStack() as hooks:
        for layer in spreads:
            hook = layer.register_forward_hook(lambda own, _, out: seen[own].append(out.movedim(1, -1).flatten(0, 2)))
            hooks.enter_context(hook)
        network(images)
    for layer, spread in spreads.items():
        outputs = torch.cat(seen[layer])
        centre = outputs.mean(0) if len(outputs) > 20 else 0
        factor = spread / (outputs - centre).std()
        layer.weight *= factor
        layer.bias.sub_(centre).mul_(factor)
    for layer in scorers:
        if isinstance(network, RetinaNet):
            layer.bias -= 3.5
        else:
            layer.bias[:: classes.num_columns] += 5
    return dict(network.state_dict())


def _save(name, folder):
    path, described = folder / f"{name}.pth", DESCRIPTIONS[name]
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        network = _network(described)
        enliven = _lively_anchors if isinstance(network, RetinaNet | SSD) else lively_weights
        if isinstance(network, MaskRCNN):
            network.roi_heads.mask_roi_pool = None
        images = [scene(seed) / 255 for seed in range({"ssd": 1, "ssdlite": 12}.get(name, 4))]
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(enliven(network, images), path)
    path.with_suffix(".json").write_text(json.dumps(described))
    return path


TORCHVISION_MODELS: dict[str, Callable[[Path], Path]] = {name: partial(_save, name) for name in DESCRIPTIONS}

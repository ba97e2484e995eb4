import json
import random

import torch
from torchvision.models import get_model
from torchvision.transforms.functional import pil_to_tensor

from edge_sfda.structures import Detections
from edge_sfda_cli.scenes import draw_scene

MOBILE = "fasterrcnn_mobilenet_v3_large_320_fpn"
RESNET = "fasterrcnn_resnet50_fpn"
ARCHS = [MOBILE, "fasterrcnn_mobilenet_v3_large_fpn", RESNET, "fasterrcnn_resnet50_fpn_v2"]
CLASSES = ["background", "person", "car"]
SIZES = {"min_size": 96, "max_size": 160}
CPU = torch.device("cpu")


def scene(seed=0):
    return pil_to_tensor(draw_scene(random.Random(seed)).picture)


def stock_network(arch, classes=3, **settings):
    return get_model(arch, weights=None, weights_backbone=None, num_classes=classes, **(SIZES | settings))


def save_random_model(path, arch, classes=CLASSES):
    """Norms are fitted to scenes, so that signal reaches the heads, and scores are spread out."""
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(1)
        network = stock_network(arch, len(classes), rpn_post_nms_top_n_test=50).eval()
        for module in network.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.train().momentum = 1.0
                module.weight.uniform_(0.3, 0.8)
                module.bias.normal_(0.3, 0.2)
        network.rpn.head.cls_logits.weight *= 10
        head, seen = network.roi_heads.box_predictor.cls_score, []
        head.register_forward_hook(lambda _module, _inputs, logits: seen.append(logits))
        network([scene(seed) / 255 for seed in range(4)])
        head.weight *= 2 / seen[0].std(0)[:, None]
        head.bias.copy_((head.bias - seen[0].mean(0)) * 2 / seen[0].std(0))
        head.bias[0] += 2
    torch.save(dict(network.state_dict()), path)
    path.with_suffix(".json").write_text(json.dumps({"arch": arch, "classes": classes, **SIZES}))
    return path


def detections(*rows):
    """From rows of x1, y1, x2, y2, score, label."""
    table = torch.tensor(rows, dtype=torch.float32).view(-1, 6)
    return Detections(table[:, :4], table[:, 4], table[:, 5].long())


def random_boxes(count, extent, seed):
    dice = torch.Generator().manual_seed(seed)
    corners = torch.rand(count, 2, 2, generator=dice).sort(1).values * torch.tensor(extent)
    return corners.flatten(1)


def same_weights(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[key].float(), other[key].float()) for key in one)

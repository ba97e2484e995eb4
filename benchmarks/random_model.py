"""An untrained detector that still proposes and finds as much as a trained one."""

import json
from pathlib import Path

import torch
from torch import Tensor
from torchvision.models import get_model

CLASSES = ["background", "person", "car"]


def save_random_model(
    path: Path, arch: str, images: list[Tensor], min_size: int, max_size: int, classes: list[str] = CLASSES
) -> Path:
    """Norms are fitted to the float `images`, so that signal reaches the heads, and scores are spread out."""
    sizes = {"min_size": min_size, "max_size": max_size}
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(1)
        network = get_model(arch, weights_backbone=None, num_classes=len(classes), rpn_post_nms_top_n_test=50, **sizes)
        for module in network.eval().modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.train().momentum = 1.0
                module.weight.uniform_(0.3, 0.8)
                module.bias.normal_(0.3, 0.2)
        network.rpn.head.cls_logits.weight *= 10
        head, seen = network.roi_heads.box_predictor.cls_score, []
        head.register_forward_hook(lambda _module, _inputs, logits: seen.append(logits))
        network(images)
        head.weight *= 2 / seen[0].std(0)[:, None]
        head.bias.copy_((head.bias - seen[0].mean(0)) * 2 / seen[0].std(0))
        head.bias[0] += 2
    torch.save(dict(network.state_dict()), path)
    path.with_suffix(".json").write_text(json.dumps({"arch": arch, "classes": classes, **sizes}))
    return path

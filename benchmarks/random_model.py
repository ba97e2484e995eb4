"""An untrained detector that still proposes and finds as much as a trained one."""

import json
from pathlib import Path

import torch
from torch import Tensor
from torchvision.models import get_model
from torchvision.models.detection import FCOS, FasterRCNN

CLASSES = ["background", "person", "car"]


def save_random_model(
    path: Path, arch: str, images: list[Tensor], min_size: int, max_size: int, classes: list[str] = CLASSES
) -> Path:
    sizes = {"min_size": min_size, "max_size": max_size}
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        network = get_model(arch, weights_backbone=None, num_classes=len(classes), rpn_post_nms_top_n_test=50, **sizes)
        torch.save(lively_weights(network, images), path)
    path.with_suffix(".json").write_text(json.dumps({"arch": arch, "classes": classes, **sizes}))
    return path


@torch.no_grad()
def lively_weights(network: FasterRCNN | FCOS, images: list[Tensor]) -> dict[str, Tensor]:
    """Norms are fitted to the float `images`, so that signal reaches the heads, and scores are spread out."""
    for module in network.eval().modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train().momentum = 1.0
            module.weight.uniform_(0.3, 0.8)
            module.bias.normal_(0.3, 0.2)
    if isinstance(network, FCOS):
        head = network.head.classification_head.cls_logits
        network.head.regression_head.bbox_reg.bias += 1.5
        network.head.regression_head.bbox_ctrness.bias += 3
    else:
        head = network.roi_heads.box_predictor.cls_score
        network.rpn.head.cls_logits.weight *= 10
    seen = []
    with head.register_forward_hook(lambda _module, _inputs, logits: seen.append(logits.movedim(1, -1).flatten(0, -2))):
        network(images)
    network.eval()
    head.weight.movedim(0, -1).mul_(2 / seen[0].std(0))
    head.bias.copy_((head.bias - seen[0].mean(0)) * 2 / seen[0].std(0))
    head.bias[0] += 2
    if isinstance(network, FCOS):  # its classes do not compete, so the background cannot hold the others down
        head.bias -= 2
        head.bias[0] -= 20
    return dict(network.state_dict())

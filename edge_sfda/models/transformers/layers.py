"""Finding and replacing layers in the library's networks, for speed, for new classes and for export."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torchvision.ops import FrozenBatchNorm2d

from edge_sfda.ops.norm_folding import fold_norms

# By parameter name, in timm's backbones and the library's. A vision transformer has only its patch embedding.
STEM = re.compile(
    r"model\.backbone\.(model|backbone)\.(_backbone\.)?(conv1|bn1|layer1|stem\w*|embedder|embeddings|encoder\.stages\.0)\."
)
# By class name.
BLOCK = re.compile(r"(Bottle[Nn]eck|Basic)(Block|Layer)?$|((En|De)coder|Dinov2|CSPRep|C2F|Swin|ConvNext)Layer$|ELAN4$")
CLASS_LAYER = re.compile(r"(class_labels_classifier|class_embed|enc_score_head)(\.\d+)?$")
PLAIN_BACKBONES = ("resnet", "rt_detr_resnet", "hgnet_v2")
PRIOR = 0.01  # the score with which a new class begins
FARTHEST = 1e4  # a logit that float16 can hold, and whose sigmoid is 1 all the same


def outermost_blocks(module: nn.Module) -> list[nn.Module]:
    if BLOCK.search(type(module).__name__):
        return [module]
    return [block for child in module.children() for block in outermost_blocks(child)]


def fold_known_norms(network: Any) -> None:
    """Only in layouts where the norm is known to be all that reads its convolution."""
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if type(child).__name__.endswith("FrozenBatchNorm2d"):  # each model has its own class for the same sums
                norm = FrozenBatchNorm2d(0, getattr(child, "eps", 1e-5))
                for key, tensor in child.named_buffers():
                    norm.register_buffer(key, tensor)
                setattr(parent, name, norm)
    backbone = network.model.backbone
    if network.config.backbone_config.model_type in PLAIN_BACKBONES:
        fold_norms(backbone, {"convolution": "normalization"})
    elif any(type(each).__module__ == "timm.models.resnet" for each in backbone.modules()):
        fold_norms(backbone, {f"conv{number}": f"bn{number}" for number in (1, 2, 3)})
    for part in network.model.children():
        if part is not backbone:
            fold_norms(part, {"conv": "norm"})


def renew_class_layers(network: Any, count: int, softmax: bool) -> None:
    """Untrained layers for `count` classes. Those that shared their weights still do."""
    renewed: dict[Tensor, Any] = {}
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Linear) and CLASS_LAYER.search(name):
            if layer.weight not in renewed:
                fresh = renewed[layer.weight] = nn.Linear(layer.in_features, count + softmax).requires_grad_(False)
                fresh.weight.normal_(std=0.01)
                fresh.bias.fill_(math.log(PRIOR))[count:] = 0
            fresh = renewed[layer.weight]
            layer.weight, layer.bias, layer.out_features = fresh.weight, fresh.bias, fresh.out_features
    if old := getattr(network.model, "denoising_class_embed", None):
        rows = count + old.num_embeddings - network.config.num_labels  # some have one for padding
        fresh_codes = nn.Embedding(rows, old.embedding_dim, count if old.padding_idx is not None else None)
        network.model.denoising_class_embed = fresh_codes.requires_grad_(False)


def pin_position_codes(network: nn.Module) -> None:
    """Keep the next pass's position codes and anchors for all later ones, which makes them a graph's constants.

    Traced, they would bring in float64, float32's largest number, and a resize that ONNX lacks.
    """
    for module in network.modules():
        methods = ["forward"] if type(module).__name__.endswith("PositionEmbedding") else []
        for name in (*methods, "generate_anchors", "interpolate_pos_encoding"):
            if hasattr(module, name):
                setattr(module, name, _once(getattr(module, name)))


def _once(compute: Callable[..., Any]) -> Callable[..., Any]:
    kept: list[Any] = []

    def tamed(tensor: Tensor) -> Tensor:
        return tensor.detach().clamp(-FARTHEST, FARTHEST) if torch.is_floating_point(tensor) else tensor

    def remembered(*args: Any, **named: Any) -> Any:
        if not kept:
            kept.append(tree_map_only(Tensor, tamed, compute(*args, **named)))
        return kept[0]

    return remembered

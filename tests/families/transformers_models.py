"""Tiny random detectors of each transformers kind, and what the library alone finds with them."""

import random
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import nn

from edge_sfda_cli.scenes import draw_scene

NAMES = ("person", "car")
FAINTEST, MOST = 0.01, 100
SLIGHT_LAYERS = r"bbox|sampling_offsets|decoder.*(o_proj|encoder_attn.output_proj|mlp|gate|reg_conf)"
SHARP_LAYERS = r"encoder_attn.q_proj"  # so that DETR's queries look at different places
SQUARE = {"height": 128, "width": 128}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 1, 1], "layer_type": "basic"}
HGNET = {
    "model_type": "hgnet_v2",
    "hidden_sizes": [8, 16, 24, 32],
    "stem_channels": [3, 8, 8],
    "stage_in_channels": [8, 8, 16, 24],
    "stage_mid_channels": [8, 8, 8, 8],
    "stage_out_channels": [8, 16, 24, 32],
    "stage_num_blocks": [1, 1, 1, 1],
    "stage_numb_of_layers": [1, 1, 1, 1],
    "out_indices": [2, 3, 4],
}
DINO = {
    "model_type": "rf_detr_dinov2",
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "mlp_ratio": 2,
    "image_size": 64,
    "patch_size": 16,
    "num_windows": 2,
    "out_indices": [1, 2],
}
DECODER = {"d_model": 32, "decoder_layers": 2, "decoder_ffn_dim": 32, "num_queries": 40}
BOTH = DECODER | {
    "encoder_layers": 1,
    "encoder_ffn_dim": 32,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
}
HYBRID = BOTH | {
    "backbone_config": RESNET | {"model_type": "rt_detr_resnet", "out_indices": [2, 3, 4]},
    "encoder_in_channels": [16, 24, 32],
    "encoder_hidden_dim": 32,
    "decoder_in_channels": [32, 32, 32],
    "hidden_expansion": 0.5,
}
# The prefixes of the model's and the processor's classes, the model's settings, and its input size.
KINDS = {
    "detr": (
        "Detr",
        "Detr",
        BOTH | {"backbone_config": RESNET | {"model_type": "resnet", "out_indices": [4]}},
        {"shortest_edge": 96, "longest_edge": 160},
    ),
    "rt_detr": ("RTDetr", "RTDetr", HYBRID, SQUARE),
    "rt_detr_v2": ("RTDetrV2", "RTDetr", HYBRID, SQUARE),
    "d_fine": ("DFine", "RTDetr", HYBRID | {"backbone_config": HGNET, "depth_mult": 0.34, "max_num_bins": 8}, SQUARE),
    "rf_detr": (
        "RfDetr",
        "RfDetr",
        DECODER
        | {"backbone_config": DINO, "c2f_num_blocks": 1, "group_detr": 2}
        | {"decoder_self_attention_heads": 2, "decoder_cross_attention_heads": 2},
        SQUARE,
    ),
}


def save_model(kind, folder, names=NAMES, processing=None, **settings):
    """`processing` and `settings` replace those of the processor and of the model."""
    import transformers

    model_prefix, processor_prefix, usual, size = KINDS[kind]
    config = getattr(transformers, f"{model_prefix}Config")(**usual | settings, id2label=dict(enumerate(names)))
    processor = getattr(transformers, f"{processor_prefix}ImageProcessor")(**{"size": size} | (processing or {}))
    pictures = [draw_scene(random.Random(seed)).picture for seed in range(4)]
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        network = getattr(transformers, f"{model_prefix}ForObjectDetection")(config).eval()
        _enliven(network, processor(pictures, return_tensors="pt"))
    path = Path(folder) / kind
    network.save_pretrained(path)
    processor.save_pretrained(path)
    return path


def _enliven(network, inputs):
    """The library starts many layers at zero, which would tie every score and put every box in one place.

    As in a trained model, rounding must change little: the backbone is nearly linear, and a query that only just
    gets picked stays faint, since all layers share a classifier and change their input but slightly.
    """
    is_detr, classifiers = network.config.model_type == "detr", []
    for name, layer in network.named_modules():
        if hasattr(layer, "running_var") or isinstance(layer, nn.LayerNorm):
            layer.weight.fill_(1)
            layer.bias.fill_(2.5 * hasattr(layer, "running_var"))
        elif isinstance(layer, nn.Embedding):
            layer.weight.normal_(std=2.0 if is_detr else 0.002)  # RF-DETR hands its own out by rank, which can tip
        elif isinstance(layer, nn.Linear | nn.Conv2d):
            pattern, gain = (SHARP_LAYERS, 3.0) if is_detr else (SLIGHT_LAYERS, 0.2)
            layer.weight.normal_(std=(gain if re.search(pattern, name) else 1.0) * layer.weight[0].numel() ** -0.5)
            if re.search("class|score_head", name):
                classifiers.append(layer)
                layer.weight.copy_(classifiers[0].weight)
                layer.bias.zero_()

    def measure(norm, given):
        norm.running_mean.copy_(given[0].mean((0, 2, 3)))
        norm.running_var.copy_(given[0].var((0, 2, 3)) + 0.1)

    hooks = [each.register_forward_pre_hook(measure) for each in network.modules() if hasattr(each, "running_var")]
    usual = network(**inputs).logits.mean((0, 1))
    for hook in hooks:
        hook.remove()
    for layer in classifiers:  # so that every class turns up
        layer.bias.copy_(-1 - usual)


TRANSFORMERS_MODELS: dict[str, Callable[[Path], Path]] = {kind: partial(save_model, kind) for kind in KINDS}


def library_predictions(path, picture):
    """Boxes, scores and the model's own class ids. They are put best first, and cut to the picture."""
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(path)
    network = transformers.AutoModelForObjectDetection.from_pretrained(path)
    with torch.no_grad():
        outputs = network(**processor(picture, return_tensors="pt"))
    [found] = processor.post_process_object_detection(outputs, FAINTEST, [picture.size[::-1]])
    best = found["scores"].argsort(descending=True)[:MOST]
    boxes = torch.minimum(found["boxes"].relu(), torch.tensor(picture.size * 2))
    return boxes[best], found["scores"][best], found["labels"][best]

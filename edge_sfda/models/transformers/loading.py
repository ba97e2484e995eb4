"""Reading a folder that `save_pretrained` wrote, as data alone, and saying what is wrong with any other."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from edge_sfda.errors import EdgeSfdaError, InputError
from edge_sfda.files import read_json
from edge_sfda.models.checkpoints.foreign import FETCH_AGAIN, what_it_is
from edge_sfda.models.transformers import hub
from edge_sfda.models.transformers.architectures import ARCHITECTURES, Architecture
from edge_sfda.models.transformers.library import companion, quietly, transformers

CONFIG, WEIGHTS, SHARD_INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
PICKLED_WEIGHTS, SHARDS = "pytorch_model.bin", "model-*.safetensors"
PROCESSORS = ("preprocessor_config.json", "processor_config.json")
GIVE_ANOTHER = "Give a DETR, RT-DETR, RT-DETRv2, D-FINE or RF-DETR for object detection."
# By the model's class and type.
OTHER_KINDS = {
    "(?i)owl|grounding|omdet": "a zero-shot detector",
    "Segmentation": "a segmentation model",
    "Classification": "a classifier",
    "ForObjectDetection": "a detector of another kind",
    "Backbone|Model ": "a model without a detection head",
}
# From these the library would look for a backbone or a kernel on the Hub.
FETCHING_KEYS = re.compile(r"backbone(_kwargs)?|use_(timm|pretrained)_backbone|_?attn_implementation.*")


def read_checkpoint(source: str) -> tuple[Architecture, Any, Any]:
    """With the library's model and its image processor."""
    remote = source.startswith(hub.PREFIX)
    folder = hub.download(source, [CONFIG]) if remote else Path(source)
    if not (folder / CONFIG).exists():
        raise InputError(f"{source} has no {CONFIG}, so it is not a transformers model. {GIVE_ANOTHER}")
    settings = read_json(folder / CONFIG, dict[str, Any], "a transformers configuration")
    architecture = _architecture(settings, source)
    settings = _self_contained(settings, source)
    if remote:  # only now, so that a model that is refused costs no download
        folder = hub.download(source, [CONFIG, *PROCESSORS, WEIGHTS, SHARD_INDEX, SHARDS])
    _require_files(folder, source)
    with quietly():
        companion("scipy")
        if (settings.get("backbone_config") or {}).get("model_type") == "timm_backbone":
            companion("timm")
        with _blaming(f"{source}/{PROCESSORS[0]}"):
            processor = getattr(transformers(), architecture.processor).from_pretrained(folder, local_files_only=True)
        return architecture, _network(architecture, settings, folder, source), processor


def _architecture(settings: dict[str, Any], source: str) -> Architecture:
    if settings.get("auto_map"):
        raise InputError(
            f"{source} needs code of its own (auto_map in its {CONFIG}), and that is never run. {GIVE_ANOTHER}"
        )
    kind, listed = str(settings.get("model_type", "")), settings.get("architectures")
    name = str(listed[0]) if isinstance(listed, list) and listed else ""
    if not kind:
        raise InputError(f"{source} is not a transformers model: its {CONFIG} has no model_type. {GIVE_ANOTHER}")
    if kind not in ARCHITECTURES or (name and not name.endswith("ForObjectDetection")):
        signs = (what for sign, what in OTHER_KINDS.items() if re.search(sign, f"{name} {kind}"))
        raise InputError(
            f"{source} is {next(signs, 'another kind of model')} ({name or kind}, says its {CONFIG}). {GIVE_ANOTHER}"
        )
    if settings.get("quantization_config"):
        raise InputError(f"{source} is quantised, and cannot be trained. Give the float model that it was made from.")
    return ARCHITECTURES[kind]


def _self_contained(settings: dict[str, Any], source: str) -> dict[str, Any]:
    """Older files only name their backbone. If it is timm's, the name says all."""
    backbone, name = settings.get("backbone_config"), settings.get("backbone")
    is_detr = settings["model_type"] == "detr"
    if not backbone and settings.get("use_timm_backbone", is_detr):
        given = settings.get("backbone_kwargs") or {}
        backbone = {
            "model_type": "timm_backbone",
            "backbone": name or "resnet50",
            "use_pretrained_backbone": False,
            "out_indices": given.get("out_indices", [1, 2, 3, 4] if is_detr else [2, 3, 4]),
            "output_stride": given.get("output_stride", 16 if settings.get("dilation") else None),
        }
    if backbone is not None and not isinstance(backbone, dict):
        raise InputError(f"{source}/{CONFIG} is damaged: its backbone_config is not an object. {FETCH_AGAIN}")
    elsewhere = backbone.get("backbone") if backbone else name
    if elsewhere and (not backbone or re.search("[:/]", str(elsewhere))):
        raise InputError(
            f"{source}/{CONFIG} leaves its backbone's layout to {elsewhere}, which would have to be downloaded. "
            "Describe the backbone under backbone_config, or give a plain timm name such as resnet50."
        )
    kept = {key: value for key, value in settings.items() if not FETCHING_KEYS.fullmatch(key)}
    if backbone:
        kept["backbone_config"] = {key: value for key, value in backbone.items() if "attn_implementation" not in key}
    if kept.get("anchor_image_size"):  # the same anchors are made for each input, whatever its size
        kept["anchor_image_size"] = None
    return kept


def _require_files(folder: Path, source: str) -> None:
    if (folder / "adapter_config.json").exists():
        raise InputError(f"{source} holds a PEFT adapter. Merge it with `merge_and_unload()`, and save the result.")
    if not any((folder / name).is_file() for name in (WEIGHTS, SHARD_INDEX)):
        pickled = f", only {PICKLED_WEIGHTS}" if (folder / PICKLED_WEIGHTS).exists() else ""
        raise InputError(
            f"{source} has no {WEIGHTS}{pickled}. Pickled weights are not read, as they can run code. "
            "If you trust them, load the model with `from_pretrained`, and write it again with `save_pretrained`."
        )
    if not any((folder / name).is_file() for name in PROCESSORS):
        raise InputError(
            f"{source} has no {PROCESSORS[0]}, which says how frames are resized and normalised. "
            "Call `save_pretrained` on the model's image processor too, with the same folder."
        )


def _network(architecture: Architecture, settings: dict[str, Any], folder: Path, source: str) -> Any:
    kind = getattr(transformers(), architecture.network)
    with _blaming(f"{source}/{CONFIG}"):
        config = kind.config_class.from_dict(settings)
    with _blaming(f"{source}/{WEIGHTS}", folder / WEIGHTS):
        network, report = kind.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            local_files_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are in the report
        )
    faults = {
        "missing": report["missing_keys"],
        "of another shape": [key for key, *_ in report["mismatched_keys"]],
        # Frozen norms count no batches.
        "unexpected": [key for key in report["unexpected_keys"] if not key.endswith("num_batches_tracked")],
    }
    if found := [f"{len(keys)} {fault}, such as {min(keys)}" for fault, keys in faults.items() if keys]:
        raise InputError(
            f"The tensors in {source}/{WEIGHTS} do not fit its {CONFIG}: {'; '.join(found)}. "
            "Give both files as one call of `save_pretrained` wrote them."
        )
    if (channels := next(each for each in network.modules() if isinstance(each, torch.nn.Conv2d)).in_channels) != 3:
        raise InputError(f"{source} takes {channels} channels, and only models for three (RGB) are supported.")
    return network


@contextmanager
def _blaming(name: str, file: Path | None = None) -> Iterator[None]:
    try:
        yield
    except (MemoryError, EdgeSfdaError):
        raise
    except Exception as error:  # a damaged file can make the library raise nearly anything
        kind = what_it_is(file) if file and file.is_file() and not isinstance(error, PermissionError) else None
        cause = " ".join(str(error).split())[:300].rstrip(".")
        advice = f"It is {kind}" if kind else f"{cause}. Copy it again, or write it again with `save_pretrained`."
        raise InputError(f"Cannot load {name}. {advice}") from error

"""A model repository as the Triton Inference Server reads it."""

import re
from pathlib import Path

from edge_sfda.files import replacing, sha256
from edge_sfda.runs.exports import TRITON_FOLDER, triton_copies
from edge_sfda_export.manifest import Manifest
from edge_sfda_export.tensors import TensorLayout

MODEL_NAME, CONFIG_FILE = "detector", "config.pbtxt"
TYPES = {"uint8": "TYPE_UINT8", "float32": "TYPE_FP32", "int32": "TYPE_INT32"}
FILES = {"onnxruntime_onnx": "model.onnx", "tensorrt_plan": "model.plan"}


def write_repository(out: Path, content: bytes, manifest: Manifest) -> Path:
    """Returns the folder to give as --model-repository."""
    folder, platform = out / TRITON_FOLDER / MODEL_NAME, _platform(manifest)
    (folder / "1").mkdir(parents=True, exist_ok=True)
    with replacing(folder / CONFIG_FILE) as config_draft, replacing(folder / "1" / FILES[platform]) as model_draft:
        config_draft.write_text("\n".join(_config(manifest)) + "\n")
        model_draft.write_bytes(content)
    for other in FILES.keys() - {platform}:
        (folder / "1" / FILES[other]).unlink(missing_ok=True)
    return folder.parent


def repository_fault(out: Path, checked: list[Manifest]) -> str | None:
    """Why the repository in `out`, if there is one, would not serve one of the `checked` files."""
    if not (out / TRITON_FOLDER).exists():
        return None
    if not (copies := triton_copies(out)):
        return f"{TRITON_FOLDER}/ holds no model"
    for copy in copies:
        digest, config = sha256(copy), copy.parent.parent / CONFIG_FILE
        manifest = next((each for each in checked if each.sha256 == digest), None)
        if not manifest or copy.name != FILES[_platform(manifest)]:
            return f"{copy.relative_to(out)} is stale or damaged, as it is no copy of a checked file"
        # Users add settings of their own, such as instance_group, and lay the file out as they like.
        stated = _tokens(config.read_text(errors="replace")) if config.is_file() else ""
        if not all(_tokens(entry) in stated for entry in _config(manifest, roles=False)[1:]):
            return f"{config.relative_to(out)} is missing, or does not describe {copy.name}"
    return None


def _platform(manifest: Manifest) -> str:
    return "tensorrt_plan" if manifest.platform else "onnxruntime_onnx"


def _config(manifest: Manifest, roles: bool = True) -> list[str]:
    tensors = [("input", each) for each in manifest.inputs] + [("output", each) for each in manifest.outputs]
    return [
        f'name: "{MODEL_NAME}"',
        f'platform: "{_platform(manifest)}"',
        "max_batch_size: 0",  # so that dims hold the batch axis
        *(f"{role} {_entry(tensor)}" if roles else _entry(tensor) for role, tensor in tensors),
    ]


def _entry(tensor: TensorLayout) -> str:
    return f'{{ name: "{tensor.name}" data_type: {TYPES[tensor.dtype]} dims: {list(tensor.shape)} }}'


def _tokens(text: str) -> str:
    return " ".join(re.findall(r"\w+|[{}]", re.sub(r"#.*", "", text)))

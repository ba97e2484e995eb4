"""A model repository as the Triton Inference Server reads it."""

from pathlib import Path

from edge_sfda.files import replacing
from edge_sfda_export.manifest import Manifest
from edge_sfda_export.tensors import TensorLayout

REPOSITORY, MODEL_NAME = "triton", "detector"
TYPES = {"uint8": "TYPE_UINT8", "float32": "TYPE_FP32", "int32": "TYPE_INT32"}
FILES = {"onnxruntime_onnx": "model.onnx", "tensorrt_plan": "model.plan"}


def write_repository(out: Path, content: bytes, manifest: Manifest) -> Path:
    """Returns the folder to give as --model-repository."""
    folder = out / REPOSITORY / MODEL_NAME
    platform = "tensorrt_plan" if manifest.platform else "onnxruntime_onnx"
    config = [
        f'name: "{MODEL_NAME}"',
        f'platform: "{platform}"',
        "max_batch_size: 0",  # so that dims hold the batch axis
        *(_entry("input", tensor) for tensor in manifest.inputs),
        *(_entry("output", tensor) for tensor in manifest.outputs),
    ]
    (folder / "1").mkdir(parents=True, exist_ok=True)
    with replacing(folder / "config.pbtxt") as config_draft, replacing(folder / "1" / FILES[platform]) as model_draft:
        config_draft.write_text("\n".join(config) + "\n")
        model_draft.write_bytes(content)
    for other in FILES.keys() - {platform}:
        (folder / "1" / FILES[other]).unlink(missing_ok=True)
    return folder.parent


def _entry(role: str, tensor: TensorLayout) -> str:
    return f'{role} {{ name: "{tensor.name}" data_type: {TYPES[tensor.dtype]} dims: {list(tensor.shape)} }}'

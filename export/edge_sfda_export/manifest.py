"""The `NAME.json` beside each exported file `NAME`."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from edge_sfda.files import read_json, sha256, write_json
from edge_sfda_export.parity import Parity, Precision
from edge_sfda_export.tensors import TensorLayout

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Platform:
    """What an engine is tied to."""

    tensorrt: str
    gpu: str | None

    def __str__(self) -> str:
        return f"TensorRT {self.tensorrt} on {self.gpu or 'no GPU'}"


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """Files from release 0.1.0 lack the fields that have defaults."""

    format_version: int = FORMAT_VERSION
    sha256: str
    model_sha256: str | None = None
    classes: tuple[str, ...]
    has_background: bool = True  # as the first of the classes
    frame_width: int
    frame_height: int
    pixel_range: tuple[float, float] | None = None
    inputs: tuple[TensorLayout, ...] = ()
    outputs: tuple[TensorLayout, ...] = ()
    precision: Precision = "fp32"
    proposals: int | None = None
    smooth_pooling: bool = False
    sensitive_layers: tuple[str, ...] = ()
    parity: Parity
    versions: dict[str, str] = field(default_factory=dict)
    # Of an engine:
    onnx_file: str | None = None
    onnx_sha256: str | None = None
    platform: Platform | None = None


def write_manifest(exported: Path, manifest: Manifest) -> None:
    write_json(manifest_path(exported), asdict(manifest))


def read_manifest(exported: Path) -> Manifest:
    return read_json(manifest_path(exported.resolve()), Manifest, "an export manifest")


def why_stale(exported: Path, manifest: Manifest, platform: Platform | None = None) -> str | None:
    """Why the manifest no longer vouches for the file, here."""
    if sha256(exported) != manifest.sha256:
        return "it has changed since its manifest was written"
    if platform and manifest.platform not in (None, platform):
        return f"it was built for {manifest.platform}, and this is {platform}"
    source = exported.resolve().parent / (manifest.onnx_file or "")
    if source.is_file() and sha256(source) != manifest.onnx_sha256:
        return f"{source.name} was exported again after it was built"
    return None


def manifest_path(exported: Path) -> Path:
    return exported.with_name(f"{exported.name}.json")

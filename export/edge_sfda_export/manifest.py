"""The `NAME.json` beside each exported file `NAME`."""

from dataclasses import asdict, dataclass
from pathlib import Path

from edge_sfda.files import read_json, write_json
from edge_sfda_export.parity import Parity

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format_version: int = FORMAT_VERSION
    sha256: str
    classes: tuple[str, ...]
    frame_width: int
    frame_height: int
    precision: str = "fp32"
    parity: Parity


def write_manifest(exported: Path, manifest: Manifest) -> None:
    write_json(_beside(exported), asdict(manifest))


def read_manifest(exported: Path) -> Manifest:
    return read_json(_beside(exported.resolve()), Manifest, "an export manifest")


def _beside(exported: Path) -> Path:
    return exported.with_name(f"{exported.name}.json")

"""What can be told about a run's exported files without torch or ONNX, so that a rollback stays quick."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from edge_sfda.errors import InputError
from edge_sfda.files import read_json, sha256

TRITON_FOLDER = "triton"
MANIFESTS = ("model*.onnx.json", "model.engine.json")


@dataclass(frozen=True)
class _Stamp:
    """The part of a manifest that every release has written."""

    sha256: str
    frame_width: int
    frame_height: int


def frame_sizes(run: Path) -> set[tuple[int, int]]:
    """The heights and widths that its exported files take."""
    return {(stamp.frame_height, stamp.frame_width) for stamp in _stamps(run).values()}


def changed_files(run: Path) -> list[Path]:
    """Exported files that are no longer what was checked."""
    stamps = _stamps(run)
    changed = [file for file, stamp in stamps.items() if sha256(file) != stamp.sha256]
    checked = {stamp.sha256 for stamp in stamps.values()}
    return changed + [copy for copy in triton_copies(run) if sha256(copy) not in checked]


def triton_copies(folder: Path) -> list[Path]:
    """Of every version, because the server takes the highest."""
    return sorted(path for path in (folder / TRITON_FOLDER).glob("*/*/model.*") if path.is_file())


def _stamps(run: Path) -> dict[Path, _Stamp]:
    stamps = {}
    for manifest in (path for pattern in MANIFESTS for path in sorted(run.glob(pattern))):
        with suppress(InputError):
            if manifest.with_suffix("").exists():
                stamps[manifest.with_suffix("")] = read_json(manifest, _Stamp, "an export manifest")
    return stamps

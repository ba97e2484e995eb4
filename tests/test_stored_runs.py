"""Run folders as earlier releases wrote them. Their weights are too large to keep, so a test puts some back."""

import json
import shutil
from pathlib import Path

import pytest

from edge_sfda_export.manifest import read_manifest

STORED = Path(__file__).parent / "stored"


def keys_of(value, above=""):
    children = value.items() if isinstance(value, dict) else ()
    return {above} | {key for name, child in children for key in keys_of(child, f"{above}/{name}")}


@pytest.mark.parametrize("release", ["0.1.0", "before-0.2.0"])
def test_a_stored_run_is_exported_served_and_adapted_from(release, cli, model, frames, tmp_path):
    old = shutil.copytree(STORED / release, tmp_path / "runs") / "0001"
    shutil.copy(model, old / "model.pth")
    (old.parent / "latest").symlink_to(old.name)
    record, manifest = (old / "run.json").read_text(), read_manifest(old / "model.onnx")
    assert (manifest.classes, manifest.has_background) == (("background", "person", "car"), True)

    assert cli("export")["files"][0]["parity"]["status"] == "passed"
    assert Path(cli("promote", "--force")["current"]).name == "0001"
    few = sorted(frames.iterdir())[:2]
    cli("adapt", "--model", old / "model.pth", "--images", *few, "--recipe", "mean-teacher", "--epochs", 1)

    assert (old / "run.json").read_text() == record
    new = json.loads((old.parent / "0002/run.json").read_text())
    assert json.loads(record).keys() <= new.keys()
    if release != "0.1.0":
        assert keys_of(json.loads(record)) <= keys_of(new)
        assert json.loads(record)["settings"].items() <= new["settings"].items()

"""What the docs show keeps working, and what users stored keeps opening."""

import re
import runpy
import shutil
from pathlib import Path

import pytest

from edge_sfda.models.registry import load_model
from edge_sfda.models.torchvision.model import untrained_model
from edge_sfda_export.manifest import read_manifest

TESTS = Path(__file__).parent


def models_are_built(names):
    names["small"].load_state_dict(untrained_model("fcos_mobilenet_v3_large_fpn", ("background", "a", "b")).weights)
    return not names["model"].training


@pytest.mark.parametrize(
    ("page", "worked"),
    [("torchvision.md", models_are_built), ("export.md", lambda names: names["count"] > 0)],
)
def test_the_snippets_run(page, worked, demo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs").symlink_to(demo / "runs")
    shutil.copy(demo / "test-fog/0000.png", "frame.png")
    snippets = re.findall(r"```python\n(.*?)```", (TESTS.parent / "docs" / page).read_text(), re.DOTALL)
    Path("snippet.py").write_text("".join(snippets))
    assert worked(runpy.run_path("snippet.py"))


def test_format_version_1_opens(model, tmp_path):
    run = shutil.copytree(TESTS / "stored/v1", tmp_path / "run")
    spec = load_model(shutil.copy(model, run / "model.pth")).spec
    manifest = read_manifest(run / "model.onnx")
    assert spec.classes == manifest.classes == ("background", "person", "car")
    assert (spec.min_size, manifest.frame_width, manifest.parity.status) == (96, 160, "passed")

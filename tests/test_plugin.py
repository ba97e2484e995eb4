"""Families from other packages, found through their entry points."""

import json
import re
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
import torch

from edge_sfda import train
from edge_sfda.training.recipes import FROM_SCRATCH
from edge_sfda_cli.scenes import write_scenes
from helpers import same_weights

EXAMPLE = Path(__file__).parent.parent / "examples/toy_family"
BARE = """
from edge_sfda.models.interface import Detector
from toy_family import ToyModel

class BareDetector(Detector):
    def __init__(self, toy):
        super().__init__()
        self.spec, self.toy = toy.spec, toy
    def input_size(self, frame_size):
        return self.toy.input_size(frame_size)
    def predict(self, images):
        return self.toy.predict(images)
    def loss(self, images, targets):
        return self.toy.loss(images, targets)

class BareModel(ToyModel):
    suffix = ".bare"
    @classmethod
    def read(cls, source, options):
        return BareDetector(super().read(source, options))
    def write(self, path):
        ToyModel(self.spec, self.module.toy).write(path)
"""


def install(site, name, entry):
    """What pip leaves in site-packages."""
    (info := site / f"{name}-1.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[edge_sfda.families]\n{name} = {entry}\n")


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """The example, installed and trained."""
    site = tmp_path_factory.mktemp("site")
    entry = re.search(r'"edge_sfda.families"]\n(\w+) = "(.+)"', (EXAMPLE / "pyproject.toml").read_text())
    install(site, *entry.groups())
    (site / "toy_family.py").symlink_to(EXAMPLE / "toy_family.py")
    install(site, "bare", "bare_family:BareModel")
    (site / "bare_family.py").write_text(BARE)
    write_scenes(site / "clear", 48, seed=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        torch.manual_seed(0)
        import_module("toy_family").save_untrained(site / "new.toy", ["person", "car"])
        recipe = replace(FROM_SCRATCH, mosaic=None)
        yield train(
            site / "clear", site / "clear.json", model=site / "new.toy", runs=site / "runs", recipe=recipe, device="cpu"
        ).model


def test_the_example_is_as_short_as_the_docs_say():
    assert len((EXAMPLE / "toy_family.py").read_text().splitlines()) < 100


def test_the_example_learns_adapts_and_exports(toy, cli, frames):
    labelled = ("--images", frames, "--labels", frames.with_suffix(".json"))
    assert cli("eval", "--model", toy, *labelled)["mAP50"] > 30
    write_scenes(Path("cam"), 40, seed=2)
    answer = cli("adapt", "--model", toy, "--images", "cam", "--epochs", "1", "--device", "cpu")
    assert answer["model"] == "runs/0001/model.toy" and answer["images_trained"] > 0
    [file] = cli("export")["files"]
    assert file["parity"]["status"] == "passed"
    own, exported = (cli("eval", "--model", each, *labelled)["mAP50"] for each in (answer["model"], file["path"]))
    assert exported == pytest.approx(own, abs=0.5)
    assert json.loads(Path("runs/0001/model.onnx.json").read_text())["classes"] == ["person", "car"]


def test_the_required_methods_are_enough_to_adapt_and_the_rest_is_refused(toy, cli, frames):
    Path("source.bare").write_bytes(toy.read_bytes())
    write_scenes(Path("cam"), 40, seed=2)
    for recipe in ("default", "paper"):
        answer = cli("adapt", "--model", "source.bare", "--images", "cam", "--recipe", recipe, "--epochs", "1")
        assert answer["model"].endswith("model.bare") and answer["epoch_losses"][0].keys() == {"box", "class"}
    assert not same_weights(*(import_module("toy_family").load_file(each) for each in (toy, answer["model"])))

    assert "does not support export" in cli("export", expect=2)["error"]
    labelled = ("--images", frames, "--labels", frames.with_suffix(".json"))
    sigma = ("--method", "sigma", "--target-images", "cam")
    assert "sigma does not support" in cli("train", "--model", "source.bare", *labelled, *sigma, expect=2)["error"]


@pytest.mark.parametrize("entry", ["no_such_module:Model", "failing_family:Model", "json:loads", "json:JSONDecoder"])
def test_a_broken_family_is_named_and_the_others_still_load(entry, toy, cli, frames, tmp_path, monkeypatch):
    (site := tmp_path / "site").mkdir()
    (site / "failing_family.py").write_text("raise RuntimeError('no licence server')")
    install(site, "acme", entry)
    monkeypatch.syspath_prepend(site)
    answer = cli("predict", "--model", toy, "--images", frames / "0000.png", "--out", "out")
    assert answer["detections"] > 0 and "family acme" in answer["stderr"]

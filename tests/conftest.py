import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from edge_sfda.device import headroom
from edge_sfda_cli.main import run
from edge_sfda_cli.scenes import write_scenes
from helpers import MOBILE, save_random_model

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def frames(tmp_path_factory):
    """Six street scenes, with their labels in `frames.json`."""
    folder = tmp_path_factory.mktemp("data") / "frames"
    write_scenes(folder, 6, seed=5)
    return folder


@pytest.fixture(scope="session")
def random_models(tmp_path_factory):
    """An untrained model of a given architecture that still finds plenty."""
    folder = tmp_path_factory.mktemp("models")

    def model(arch):
        path = folder / f"{arch}.pth"
        return path if path.exists() else save_random_model(path, arch)

    return model


@pytest.fixture(scope="session")
def model(random_models):
    return random_models(MOBILE)


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The folder of a full demo, which also gives the tests a trained model. See docs/development.md to keep it."""
    folder = Path(os.environ.get("EDGE_SFDA_TEST_DEMO") or tmp_path_factory.mktemp("demo"))
    if not (folder / "result.json").exists():
        command = [sys.executable, "-m", "edge_sfda_cli", "demo", "--json", "--out", folder]
        (folder / "result.json").write_bytes(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return folder


@pytest.fixture(scope="session")
def trained(demo):
    return demo / "factory" / "latest" / "model.pth"


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Run a command with --json in an empty folder, and return its one object."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments, expect=0):
        capfd.readouterr()
        code = run([*map(str, arguments), "--json"])
        out, err = capfd.readouterr()
        answer = json.loads(out)
        assert code == answer["exit_code"] == expect, err
        assert answer["ok"] == (expect == 0)
        return answer | {"stderr": err}

    return call


class Machine:
    """A fake /proc and /sys, with 8 GB."""

    def __init__(self, root):
        self.root = root
        self.set_free(7e9)

    def write(self, name, content):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(f"{content}\n")

    def set_free(self, size):
        self.write("proc/meminfo", f"MemTotal: 8000000 kB\nMemFree: 1 kB\nMemAvailable: {int(size) // 1024} kB")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(headroom, "ROOT", tmp_path / "machine")
    return Machine(headroom.ROOT)

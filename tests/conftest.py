import gc
import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

from custom_models import save_custom
from edge_sfda.device import headroom, sensors
from edge_sfda.memory.budget import Budget
from edge_sfda.models.interface import ExportOptions
from edge_sfda.models.registry import load_model
from edge_sfda_cli.main import run
from edge_sfda_cli.scenes import write_scenes
from edge_sfda_export.onnx.graph import trace
from helpers import MOBILE, save_random_model

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


IN_WORKER = "PYTEST_XDIST_WORKER" in os.environ


def pytest_collection_modifyitems(items):
    """The first worker makes the demo and then uses it, while the others run the tests that do without."""
    items.sort(key=lambda item: "demo" not in item.fixturenames)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("exhaustive") and not os.environ.get("EDGE_SFDA_TEST_EVERYTHING"):
        pytest.skip("needs EDGE_SFDA_TEST_EVERYTHING=1")
    torch.manual_seed(0)
    # Jobs collect garbage often, and walking every imported library each time took a quarter of some tests.
    gc.collect()
    gc.freeze()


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
def fcos(tmp_path_factory):
    """A small FCOS, put together as a user would."""
    return save_custom(tmp_path_factory.mktemp("fcos"), "small fcos")[0]


@pytest.fixture(scope="session")
def graphs(random_models):
    return cache(lambda arch: trace(load_model(random_models(arch)), (96, 160), ExportOptions(smooth_pooling=True)))


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The folder of a full demo, which also gives the tests a trained model. See docs/development.md to keep it."""
    base = tmp_path_factory.getbasetemp()
    folder = Path(os.environ.get("EDGE_SFDA_TEST_DEMO") or (base.parent if IN_WORKER else base) / "demo")
    with FileLock(folder.with_suffix(".lock")):  # the workers share it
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

    def set_heat(self, celsius):
        self.write("sys/class/thermal/thermal_zone1/temp", round(1000 * celsius))

    def become_jetson(self, rails=("VDD_IN", "VDD_CPU_GPU_CV", "VDD_SOC")):
        self.write("proc/device-tree/model", "NVIDIA Jetson Orin Nano\0")
        self.write("etc/nv_tegra_release", "# R36 (release), REVISION: 4.3, GCID: 1, BOARD: generic")
        self.write("var/lib/nvpmodel/status", "pmode:0001")
        modes = [
            "# < POWER_MODEL ID=1 NAME=example >",
            "< POWER_MODEL ID=0 NAME=15W >",
            "< POWER_MODEL ID=1 NAME=25W >",
        ]
        self.write("etc/nvpmodel.conf", "\n".join(modes))
        zones = [("cpu-thermal", 50000), ("tj-thermal", 61500), ("cv0-thermal", 120000), ("gpu-thermal", "")]
        for number, (name, reading) in enumerate(zones):
            self.write(f"sys/class/thermal/thermal_zone{number}/type", name)
            self.write(f"sys/class/thermal/thermal_zone{number}/temp", reading)
        for channel, (rail, milliamps) in enumerate(zip(rails, (1500, 500, 300), strict=True), 1):
            for name, value in (("in{}_label", rail), ("in{}_input", 5000), ("curr{}_input", milliamps)):
                self.write(f"sys/bus/i2c/drivers/ina3221/1-0040/hwmon/hwmon1/{name.format(channel)}", value)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(headroom, "ROOT", tmp_path / "machine")
    monkeypatch.setenv(sensors.ROOT_VARIABLE, str(headroom.ROOT))
    return Machine(headroom.ROOT)


@pytest.fixture
def starve(machine, monkeypatch):
    """Make free memory fall at the given passes, counted from now over all runs, and recover after each."""
    check, fates = Budget.check, []

    def checking(self):
        machine.set_free(1e7 if fates and fates.pop(0) else 7e9)
        try:
            check(self)
        finally:
            machine.set_free(7e9)

    monkeypatch.setattr(Budget, "check", checking)
    return lambda *passes: fates.extend(number in passes for number in range(1, max(passes) + 1))

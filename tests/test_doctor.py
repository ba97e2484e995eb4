import shutil
import sys
from types import SimpleNamespace

import pytest
import torch

from edge_sfda_cli.main import run


def faults(answer):
    assert all(check["fix"] for check in answer["checks"] if check["status"] != "ok")
    return {check["name"]: check["status"] for check in answer["checks"] if check["status"] != "ok"}


def test_a_healthy_machine_passes(cli, machine):
    assert faults(cli("doctor", "--device", "cpu")) == {}


def test_a_jetson_with_the_wrong_packages_is_told_each_fix(cli, machine, monkeypatch):
    machine.become_jetson()
    machine.write("etc/nv_tegra_release", "# R35 (release), REVISION: 4.1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for missing in ("tensorrt", "onnxruntime", "torchvision"):
        monkeypatch.setitem(sys.modules, missing, None)
    expected = dict.fromkeys(["jetpack", "cuda", "torchvision", "onnxruntime"], "fault") | {"tensorrt": "warning"}
    assert faults(cli("doctor", expect=3)) == expected


def test_a_full_disk_exits_4(cli, machine, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    assert faults(cli("doctor", "--device", "cpu", expect=4)) == {"disk": "fault"}


@pytest.mark.parametrize("value", ["1", "true"])
def test_options_come_from_variables_and_the_command_line_wins(value, cli, machine, monkeypatch, capfd):
    monkeypatch.setenv("EDGE_SFDA_JSON", value)
    monkeypatch.setenv("EDGE_SFDA_RUNS", "from the variable")
    assert run(["rollback"]) == 2 and '"error": "Nothing in from the variable' in capfd.readouterr().out
    assert "given" in cli("rollback", "--runs", "given", expect=2)["error"]

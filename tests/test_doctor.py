import shutil
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.torch_version import TorchVersion

from edge_sfda.device.cuda_provider import CUDA, has_cuda_provider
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


def test_jetpacks_own_torch_is_too_old_for_yolo_and_detr(cli, machine, monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.5.0a0+872d972e41.nv24.08"))
    answer = cli("doctor", "--device", "cpu")
    assert faults(answer) == {"families": "warning"}
    assert any("need torch 2.6" in check["found"] for check in answer["checks"])


def test_a_full_disk_exits_4(cli, machine, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    assert faults(cli("doctor", "--device", "cpu", expect=4)) == {"disk": "fault"}


@pytest.mark.parametrize("value", ["1", "true"])
def test_options_come_from_variables_and_the_command_line_wins(value, cli, machine, monkeypatch, capfd):
    monkeypatch.setenv("EDGE_SFDA_JSON", value)
    monkeypatch.setenv("EDGE_SFDA_RUNS", "from the variable")
    assert run(["rollback"]) == 2 and '"error": "Nothing in from the variable' in capfd.readouterr().out
    assert "given" in cli("rollback", "--runs", "given", expect=2)["error"]


def fail_with(message):
    return mock.Mock(side_effect=RuntimeError(message))


def test_a_torch_that_was_built_for_another_numpy_is_a_fault(cli, machine, monkeypatch):
    monkeypatch.setattr(torch, "from_numpy", fail_with("Numpy is not available"))
    answer = cli("doctor", "--device", "cpu", expect=3)
    assert faults(answer) == {"numpy": "fault"} and "numpy<2" in str(answer["checks"])


def test_any_command_gives_the_fix_for_a_torchvision_without_its_operators(cli, model, frames, monkeypatch):
    monkeypatch.setattr("torchvision.ops.boxes._assert_has_ops", fail_with("Couldn't load custom C++ ops."))
    answer = cli("predict", "--model", model, "--images", frames, "--out", "out", expect=3)
    assert "matched pair" in answer["error"] and "Traceback" not in answer["stderr"]


@pytest.mark.skipif(has_cuda_provider(), reason="this ONNX Runtime can use the GPU")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_cuda_provider_that_is_listed_but_does_not_run_is_not_trusted(cli, machine, monkeypatch):
    machine.become_jetson()
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: [CUDA, "CPUExecutionProvider"])
    assert not has_cuda_provider()
    assert "does not run" in str(cli("doctor", "--device", "cpu")["checks"])

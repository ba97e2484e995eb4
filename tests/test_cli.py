import errno
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import edge_sfda
from edge_sfda.device.select import select_device
from edge_sfda.errors import MissingDependencyError
from edge_sfda_cli.main import run


@pytest.mark.parametrize("arguments", [["--help"], ["adapt", "--help"], []])
def test_help_imports_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "edge_sfda_cli", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "Usage: edge-sfda" in done.stdout and "typer" in imported
    assert not imported & {"torch", "numpy", "onnx"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["adapt"], "--model"),
        (["fly"], "fly"),
        (["adapt", "--model", "m.pth", "--images", ".", "--epochs", "0"], "--epochs"),
        (["adapt", "--model", "m.pth", "--images", ".", "--recipe", "best"], "Unknown recipe"),
        (["adapt", "--model", "m.pth", "--images", "nowhere"], "nowhere does not exist"),
        (["export"], "no finished run"),
        (["export", "--model", "m.pth"], "--images"),
        (["export", "--device", "tpu"], "Unknown device"),
        (["export", "--precision", "fp8"], "Unknown precision"),
        (["export", "--proposals", "-3"], "--proposals"),
        (["export", "--layout", "flat"], "Unknown layout"),
        (["bench"], "no finished run"),
    ],
)
def test_bad_usage_exits_2_with_one_json_object(arguments, cause, cli):
    assert cause in cli(*arguments, expect=2)["error"]


@pytest.mark.parametrize(
    ("failure", "code"),
    [
        (ZeroDivisionError(), 1),
        (PermissionError(errno.EACCES, "Permission denied", "runs"), 2),
        (OSError(errno.ENOSPC, "No space left on device"), 4),
        (torch.OutOfMemoryError("CUDA out of memory"), 4),
    ],
)
def test_other_failures_have_their_exit_codes_and_stray_output_stays_out_of_the_json(failure, code, cli, monkeypatch):
    def fail(*_args, **_kwargs):
        print("a library talking")
        raise failure

    monkeypatch.setattr(edge_sfda, "adapt", fail)
    assert "a library talking" in cli("adapt", "--model", "m", "--images", "i", expect=code)["stderr"]


def test_the_summary_gives_a_next_command_that_a_shell_reads_back(model, frames, tmp_path, capsys):
    runs = str(tmp_path / "[red] $(cam) 'one'")
    assert run(["adapt", "--model", str(model), "--images", str(frames), "--runs", runs]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "Verdict: kept-source"
    assert shlex.split(lines[-1]) == ["Next:", "edge-sfda", "export", "--runs", runs]


def test_a_gpu_that_torch_cannot_use_is_an_error_and_no_gpu_is_not(machine, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert select_device("auto").type == "cpu"
    with pytest.raises(MissingDependencyError, match="no NVIDIA GPU"):
        select_device("cuda")
    machine.become_jetson()
    with pytest.raises(MissingDependencyError, match="JetPack"):
        select_device("auto")
    assert select_device("cpu").type == "cpu"


@pytest.mark.parametrize(
    ("options", "passed"),
    [
        ([], (None, None)),
        (["--images", "given"], (None, [Path("given")])),
        (["--out", "out"], ("src.pth", [Path("cam")])),
        (["--model", "src.pth", "--images", "given"], ("src.pth", [Path("given")])),
    ],
)
def test_export_ignores_the_variables_meant_for_adapt_but_never_its_own_options(options, passed, cli, monkeypatch):
    monkeypatch.setenv("EDGE_SFDA_MODEL", "src.pth")
    monkeypatch.setenv("EDGE_SFDA_IMAGES", "cam")
    monkeypatch.setattr("edge_sfda_export.export", export := mock.Mock(side_effect=MemoryError))
    cli("export", *options, expect=4)
    assert export.call_args.args[:2] == passed

"""Real signals, a real kill, a full disk, heat and the clock."""

import json
import random
import resource
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from edge_sfda import adapt
from edge_sfda.adaptation.recipes import DEFAULT
from edge_sfda.device import pacing
from edge_sfda.durations import parse_duration
from edge_sfda.engine import deadline
from edge_sfda.errors import InputError, SuspendedError
from edge_sfda.methods.pseudo_labels import PseudoLabeller
from edge_sfda.models.registry import load_model
from edge_sfda.runs.workspace import Workspace
from helpers import CPU, run_context, same_weights, scene

QUICK = ("--recipe", "mean-teacher", "--epochs", "1", "--device", "cpu")


@pytest.mark.exhaustive
def test_a_run_that_is_killed_again_and_again_ends_with_the_weights_of_an_unbroken_one(model, frames, tmp_path):
    command = [sys.executable, Path(__file__).with_name("killer.py"), "--model", model, "--images", frames]
    done = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True)
    assert json.loads(done.stdout) == [0, -9, 75, -9, -9, 75, -9, -9, -9, 0]
    whole, broken = (tmp_path / name / "latest" for name in ("whole", "broken"))
    assert json.loads((broken / "run.json").read_text())["resumed_from_step"] > 0
    assert same_weights(load_model(broken / "model.pth").weights, load_model(whole / "model.pth").weights)
    assert not list(tmp_path.rglob("*.partial")) and len(list(tmp_path.glob("broken/0*"))) == 1


def test_ctrl_c_reaches_the_caller_once_the_run_is_saved(cli, model, frames):
    def interrupt(stage, done, _total):
        if (stage, done) == ("Training", 2):
            signal.raise_signal(signal.SIGINT)

    cli("adapt", "--model", model, "--images", frames)
    with pytest.raises(KeyboardInterrupt):
        adapt(model, frames, recipe="mean-teacher", epochs=1, device="cpu", progress=interrupt)
    assert Path("runs/latest").readlink() == Path("0001") and "0002 is newer" in cli("export", expect=75)["error"]
    assert cli("adapt", "--model", model, "--images", frames, *QUICK, "--resume")["resumed_from_step"] == 2


def test_a_disk_that_fills_exits_4_and_keeps_the_last_good_state(cli, model, frames):
    command, usual = ("adapt", "--model", model, "--images", frames, *QUICK), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**7, usual[1]))
    try:
        assert "disk is full" in cli(*command, "--checkpoint-every", "0.1s", expect=4)["error"]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert sorted(path.name for path in Path("runs/0001").iterdir()) == [".edge-sfda", "checkpoint.pt", "sample"]
    assert cli(*command, "--resume")["run"] == "runs/0001"


def test_only_our_own_debris_is_swept(tmp_path):
    (tmp_path / "0001").mkdir()
    (tmp_path / "0002").mkdir()
    (tmp_path / "0002/.edge-sfda").touch()
    with Workspace(tmp_path).new_run() as run:
        (run / "run.json").touch()
        (run / ".model.pth.1.partial").touch()
    assert [path.name for path in sorted(tmp_path.glob("0*"))] == ["0001", "0002"]
    assert sorted(path.name for path in run.iterdir()) == [".edge-sfda", "run.json"]


def test_an_overwritten_frame_loses_its_earlier_labels(trained):
    def labeller():
        return PseudoLabeller(
            load_model(trained).detector(CPU), replace(DEFAULT.labelling, first_views=1), run_context().micro_batches
        )

    used, fresh = labeller(), labeller()
    used.label({0: scene(1)}, 0)
    [after], [expected] = (each.label({0: scene(2)}, 1) for each in (used, fresh))
    assert len(expected.target.boxes) and torch.equal(after.target.boxes, expected.target.boxes)


class Clock:
    """Each look at it takes a second, and sleeping takes no real time."""

    def __init__(self, tick=1.0):
        self.now, self.tick = 1.0, tick

    def monotonic(self):
        self.now += self.tick
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.mark.parametrize(("passes", "judged", "reason"), [(3, 0, "ran out"), (45, 2, "of its 300 steps")])
def test_a_time_budget_ends_in_time_with_a_gated_model(passes, judged, reason, trained, demo, tmp_path, monkeypatch):
    clock, check = Clock(tick=0.0), deadline.Deadline.check
    for module in ("engine.deadline", "adaptation.gated", "engine.loop"):
        monkeypatch.setattr(f"edge_sfda.{module}.time", clock)
    monkeypatch.setattr(deadline.Deadline, "check", lambda self: (check(self), clock.sleep(1)))  # a pass takes a second
    frames = sorted((demo / "camera").iterdir())[:36]
    record = adapt(trained, frames, runs=tmp_path, epochs=100, time_budget=f"{passes}s", device="cpu").record
    assert clock.now <= passes and record.verdict != "ungated" and reason in record.reasons[-1]
    assert len([each for each in record.findings.get("candidates", []) if each["gain"] > -1]) == judged


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("1h30m", 5400), ("1.5 min", 90), (7.0, 7)])
def test_durations(text, seconds):
    assert parse_duration(text, "--time-budget") == seconds


@pytest.mark.parametrize("text", ["10", "", "0s", "-5m", "5ms", "1,5h"])
def test_a_duration_needs_its_unit(text):
    with pytest.raises(InputError, match="--time-budget"):
        parse_duration(text, "--time-budget")


def test_a_hot_device_pauses_the_run_until_it_has_cooled(machine, model, frames, tmp_path):
    machine.become_jetson()
    steps, seen_while_warm = [], []

    def cool_slowly():
        for celsius in (80, 70):
            time.sleep(0.6)
            seen_while_warm.append(steps[-1])
            machine.set_heat(celsius)

    def heat_up(stage, done, _total):
        steps.append(done)
        if (stage, done) == ("Training", 2):
            machine.set_heat(90)
            threading.Thread(target=cool_slowly).start()

    run = adapt(model, frames, runs=tmp_path / "runs", recipe="mean-teacher", epochs=1, device="cpu", progress=heat_up)
    assert seen_while_warm == [2, 2] and run.record.paused_seconds > 0 and run.record.images_trained == 6


def test_a_device_that_never_cools_stops_the_run(machine, monkeypatch):
    machine.become_jetson()
    monkeypatch.setattr(pacing, "time", Clock())
    with pytest.raises(SuspendedError, match="62 °C"):
        pacing.Pacing(max_temperature=60).rest(lambda: None)


@pytest.mark.parametrize("share", [0.25, 0.5, 1.0])
def test_the_duty_cycle_is_the_share_of_time_at_work(share, machine, monkeypatch):
    clock, pace = Clock(tick=1e-9), pacing.Pacing(duty_cycle=share)
    monkeypatch.setattr(pacing, "time", clock)
    work = [0, *(random.Random(seed).uniform(0.1, 3) for seed in range(20))]
    for seconds in work:
        clock.sleep(seconds)
        pace.rest(lambda: None)
    assert sum(work) / (clock.now - 1) == pytest.approx(share, rel=1e-3)

"""The budget: reading what is free, choosing a plan, and staying inside it."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from edge_sfda import adapt
from edge_sfda.adaptation.recipes import DEFAULT, PAPER
from edge_sfda.adaptation.workload import AdaptingWorkload
from edge_sfda.data.frames.stills import to_picture
from edge_sfda.device.headroom import Pool, memory_pools
from edge_sfda.device.memory import PeakMemory, resident_bytes
from edge_sfda.errors import DoesNotFitError, InputError
from edge_sfda.memory import budget
from edge_sfda.memory import plan as memory_plan
from edge_sfda.memory.workload import Layout
from edge_sfda.models.registry import load_model
from helpers import CPU, RESNET, same_weights, scene

GB = 10**9


@pytest.mark.parametrize(("text", "size"), [("1.5GB", 1.5e9), ("900 mb", 9e8), ("2GiB", 2**31), (GB, GB), ("2G", 2e9)])
def test_budgets_are_read_in_decimal_units(text, size):
    assert budget.parse_budget(text) == size


@pytest.mark.parametrize("text", ["1.5", "lots", "-1GB", "0", "", "1,5GB"])
def test_a_budget_without_a_sensible_size_is_bad_usage(text):
    with pytest.raises(InputError, match="--memory-budget"):
        budget.parse_budget(text)


def test_cgroup_limits_count_at_any_level_and_in_both_versions(machine):
    machine.write("proc/self/cgroup", "4:cpu:/other\n3:memory:/docker/hidden\n0::/fleet/job")
    machine.write("sys/fs/cgroup/fleet/job/memory.max", "max")
    machine.write("sys/fs/cgroup/fleet/memory.max", 2000)
    machine.write("sys/fs/cgroup/fleet/memory.current", 1500)
    machine.write("sys/fs/cgroup/fleet/memory.stat", "anon 1200\nactive_file 100\ninactive_file 200")
    machine.write("sys/fs/cgroup/memory/memory.limit_in_bytes", 3000)
    machine.write("sys/fs/cgroup/memory/memory.usage_in_bytes", 1000)
    machine.write("sys/fs/cgroup/memory/memory.stat", "total_active_file 1\ntotal_inactive_file 2")
    machine.set_free(1_024_000)
    assert memory_pools() == [Pool(8_192_000_000, 1_024_000), Pool(3000, 2003), Pool(2000, 800)]


def test_a_run_that_the_free_memory_cannot_hold_is_refused_whatever_the_budget(cli, machine, model, frames):
    machine.set_free(0.4 * GB)
    for option in ([], ["--memory-budget", "50GB"]):
        answer = cli("adapt", "--model", model, "--images", frames, "--device", "cpu", *option, expect=4)
        assert "can safely be taken now" in answer["error"]
    assert not list(Path("runs").glob("0*"))


@pytest.fixture(scope="module")
def plan_for(random_models, tmp_path_factory):
    frame = tmp_path_factory.mktemp("frames") / "frame.jpg"
    Image.new("RGB", (1920, 1080)).save(frame)
    model = load_model(random_models(RESNET))
    model = replace(model, spec=replace(model.spec, min_size=600, max_size=1333))
    workloads = {recipe: AdaptingWorkload(model, [frame], recipe, CPU) for recipe in (PAPER, DEFAULT)}

    def plan(recipe, limit):
        allowed = SimpleNamespace(asked=limit, limit=limit, floor=GB, peak=SimpleNamespace(bytes=0))
        return memory_plan.choose_plan(workloads[recipe], allowed)

    plan.workloads = workloads
    return plan


@given(st.sampled_from([PAPER, DEFAULT]), st.integers(GB, 5 * GB))
def test_a_plan_fits_and_changes_the_recipe_only_when_nothing_else_would(plan_for, recipe, limit):
    with pytest.raises(DoesNotFitError) as refusal:
        plan_for(recipe, GB)
    smallest = refusal.value.smallest_budget_bytes
    unchanged = budget.parse_budget(str(refusal.value).split(", and ")[1].split()[0])
    if limit < smallest - memory_plan.FLOOR_JITTER:
        with pytest.raises(DoesNotFitError, match=budget.gigabytes(smallest)):
            plan_for(recipe, limit)
        return
    plan = plan_for(recipe, limit)
    assert plan.expected_bytes <= limit
    assert (plan_for.workloads[recipe].variants[plan.compromises] == recipe) == (not plan.compromises)
    assert not plan.compromises or limit < unchanged
    assert plan_for(recipe, 50 * GB).layout == Layout(600 * 1066, recompute=False, release="none")


def run_alone(*arguments):
    """The answer of a process of its own, and its peak as the kernel counted it."""
    # A child inherits the peak of a large parent, so a small one stands between.
    between = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:]); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", between, sys.executable, "-m", "edge_sfda_cli", *arguments, "--json"]
    answer, peak = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return json.loads(answer), 1024 * int(peak)


@pytest.mark.exhaustive
def test_the_smallest_budget_that_a_refusal_names_is_kept(random_models, frames, tmp_path):
    (tmp_path / "cam").mkdir()
    for number in range(2):
        Image.open(frames / f"000{number}.png").resize((3840, 2160)).save(tmp_path / f"cam/{number}.jpg")
    command = ["adapt", "--model", random_models(RESNET), "--images", tmp_path / "cam", "--runs", tmp_path / "runs"]
    command += ["--recipe", "paper", "--epochs", "1", "--device", "cpu", "--min-size", "192", "--max-size", "400"]
    refusal, _ = run_alone(*command, "--memory-budget", "100MB")
    assert refusal["exit_code"] == 4 and not list(tmp_path.glob("runs/0*"))
    smallest = refusal["smallest_budget_bytes"]
    answer, peak = run_alone(*command, "--memory-budget", str(smallest))
    assert answer["ok"] and 0.8 * smallest < peak <= smallest, answer
    assert answer["memory_plan"]["compromises"] == ["stem and heads frozen"]


@pytest.mark.parametrize(
    "lean",
    [Layout(1, recompute=False, release="none"), Layout(10**6, recompute=True, release="all", park_teacher=True)],
)
def test_a_leaner_layout_trains_the_same_weights(lean, model, frames, tmp_path, monkeypatch):
    schedule = replace(PAPER.schedule, epochs=2, batch_size=3, rate=1e-4)
    recipe = replace(PAPER, schedule=schedule, sampling=DEFAULT.sampling, labelling=replace(PAPER.labelling, nodes=8))
    runs = []
    for layout in (Layout(10**6, recompute=False, release="none"), lean):
        monkeypatch.setattr(AdaptingWorkload, "layouts", lambda *_, layout=layout: [layout])
        runs.append(adapt(model, frames, runs=tmp_path, recipe=recipe, device="cpu"))
    source, plain, leaner = (load_model(path).weights for path in (model, runs[0].model, runs[1].model))
    if lean.park_teacher:
        assert same_weights(plain, leaner)
        assert runs[1].record.bytes_written > 3 * runs[1].model.stat().st_size
        assert not (runs[1].folder / "teacher.pt").exists()
    else:
        moved, apart = (
            torch.cat([(plain[key] - own[key]).flatten() for key in own]).norm() for own in (source, leaner)
        )
        assert apart < 0.05 * moved


def test_the_run_is_first_to_die_and_reports_what_it_wrote(model, frames, tmp_path):
    before, during = budget.OOM_SCORE.read_text(), set()
    watch = lambda *_: during.add(budget.OOM_SCORE.read_text())  # noqa: E731
    run = adapt(
        model,
        frames,
        runs=tmp_path,
        recipe=replace(DEFAULT, gating=None, schedule=replace(DEFAULT.schedule, rate=1e-6)),  # or it goes blind
        epochs=1,
        checkpoint_every="1h",
        progress=watch,
    )
    assert (during, budget.OOM_SCORE.read_text()) == ({"1000\n"}, before)
    files = [path for path in run.folder.rglob("*") if path.is_file() and path.stem not in ("run", "report")]
    assert 0 < run.record.bytes_written - sum(path.stat().st_size for path in files) < 10**4  # the first checkpoint
    key = "roi_heads.box_head.fc6.weight"  # frozen, and held in half precision where the device has it
    assert torch.equal(load_model(run.model).weights[key], load_model(model).weights[key])


@pytest.mark.exhaustive
def test_sigma_keeps_the_smallest_budget_that_a_refusal_names(fcos, frames, tmp_path):
    command = ["train", "--images", frames, "--labels", frames.with_suffix(".json"), "--model", fcos, "--epochs", "1"]
    command += ["--method", "sigma", "--target-images", frames, "--runs", tmp_path, "--device", "cpu"]
    command += ["--min-size", "320", "--max-size", "640"]
    smallest = run_alone(*command, "--memory-budget", "100MB")[0]["smallest_budget_bytes"]
    answer, peak = run_alone(*command, "--memory-budget", str(smallest))
    assert answer["ok"] and 0.8 * smallest < peak <= smallest, answer
    assert answer["memory_plan"]["compromises"] == ["1 of a batch's images at a time"]


def test_the_contiguous_area_is_not_free_for_us(machine):
    machine.write("proc/meminfo", "MemTotal: 8000000 kB\nMemAvailable: 3000000 kB\nCmaFree: 250000 kB")
    assert memory_pools()[0].free == 2_750_000 * 1024


def test_gpu_memory_that_nothing_reports_counts_against_the_budget():
    allowed = budget.Budget(resident_bytes() + GB // 2, CPU, PeakMemory())
    with allowed.counting(GB), pytest.raises(DoesNotFitError, match="over the budget"):
        allowed.check()
    allowed.check()


@pytest.mark.exhaustive
def test_4k_frames_stay_inside_the_plan_of_adapt_and_the_estimate_of_export(model, tmp_path):
    (tmp_path / "cam").mkdir()
    for number in range(36):
        to_picture(scene(number)).resize((3840, 2160), Image.Resampling.NEAREST).save(tmp_path / f"cam/{number}.jpg")
    common = ["--runs", tmp_path / "runs", "--device", "cpu"]
    answer, peak = run_alone("adapt", "--model", model, "--images", tmp_path / "cam", "--epochs", "1", *common)
    assert answer["images_trained"] and peak <= answer["memory_plan"]["expected_bytes"]
    command = ["export", "--images", tmp_path / "cam/0.jpg", *common, "--memory-budget"]
    smallest = run_alone(*command, "100MB")[0]["smallest_budget_bytes"]
    answer, peak = run_alone(*command, str(smallest))
    assert answer["ok"] and 0.85 * smallest < peak <= smallest, answer

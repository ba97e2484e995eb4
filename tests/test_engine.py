"""Building engines, with TensorRT-RTX where it will do and stand-ins for what needs a GPU."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from edge_sfda.errors import CheckFailedError, DoesNotFitError, InputError
from edge_sfda_export import exporting
from edge_sfda_export.artifacts import ArtifactBuilder
from edge_sfda_export.manifest import Platform, read_manifest, write_manifest
from edge_sfda_export.runners import opening as runners
from edge_sfda_export.tensorrt.build import build_engine
from helpers import MOBILE, build_with_rtx


def test_an_engine_falls_back_to_fp32_and_is_never_called_checked_unless_it_ran(cli, demo, monkeypatch):
    trt, build = pytest.importorskip("tensorrt_rtx"), ArtifactBuilder.engine

    def failing_in_fp16(self, path, source, cache):
        if source.manifest.precision == "fp16":
            assert source.manifest.parity.status == "passed"
            raise CheckFailedError("its boxes differ.")
        return build(self, path, source, cache)

    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    monkeypatch.setattr(exporting, "_has_fast_fp16", lambda _: True)
    monkeypatch.setattr(ArtifactBuilder, "engine", failing_in_fp16)
    shutil.copytree(demo / "runs", "runs", symlinks=True)
    answer = cli("export", "--trt", "--device", "cpu", "--layout", "triton")
    assert [(Path(file["path"]).name, file["precision"], file["parity"]["status"]) for file in answer["files"]] == [
        ("model.onnx", "fp32", "passed"),
        ("model.engine", "fp32", "not-run"),
    ]
    assert "Falling back to fp32" in answer["stderr"] and not Path("runs/latest/model.fp16.onnx").exists()
    assert "tensorrt_plan" in Path("runs/latest/triton/detector/config.pbtxt").read_text()
    engine = Path("runs/latest/model.engine")
    assert "CUDA" in cli("bench", engine, "--device", "cpu", expect=3)["error"]

    monkeypatch.setattr(runners, "select_device", lambda _: torch.device("cuda"))
    manifest = read_manifest(engine)
    write_manifest(engine, replace(manifest, platform=Platform("10.3.0", "Orin")))
    with pytest.raises(InputError, match=r"built for TensorRT 10\.3\.0 on Orin.*Rebuild"):
        runners.open_runner(engine)
    write_manifest(engine, manifest)
    Path("runs/latest/model.onnx").write_text("another export")
    with pytest.raises(InputError, match=r"model\.onnx was exported again.*Rebuild"):
        runners.open_runner(engine)


def test_a_build_reports_progress_and_can_be_stopped(graphs):
    def stop(_stage, done, total):
        assert 0 < done <= total
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build_with_rtx(graphs(MOBILE).proto.SerializeToString(), stop)


@pytest.mark.parametrize(("accepted", "loaded"), [(True, [b"old"]), (False, [b"old", b""])])
def test_the_timing_cache_is_reused_or_begun_again_and_the_workspace_fits_the_budget(accepted, loaded, tmp_path):
    trt, cache = mock.MagicMock(IProgressMonitor=object, ILogger=object), tmp_path / "timings"
    trt.Builder().build_serialized_network.return_value = b"engine"
    config = trt.Builder().create_builder_config()
    config.set_timing_cache.return_value = accepted
    config.get_timing_cache().serialize.return_value = b"new"
    cache.write_bytes(b"old")
    assert build_engine(b"", trt, mock.MagicMock(left=lambda: 10**9), cache) == b"engine"
    assert [call.args[0] for call in config.create_timing_cache.call_args_list] == loaded
    assert cache.read_bytes() == b"new" and config.set_memory_pool_limit.call_args.args[1] < 10**9
    with pytest.raises(DoesNotFitError, match="--memory-budget"):
        build_engine(b"", trt, mock.Mock(left=lambda: 10**7, limit=10**9), cache)


def test_without_tensorrt_the_onnx_file_is_still_written(cli, model, frames, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    answer = cli("export", "--trt", "--model", model, "--images", frames, "--out", "out", expect=3)
    assert "pip install tensorrt" in answer["error"]
    assert json.loads(Path("out/model.onnx.json").read_text())["parity"]["status"] == "passed"


def test_on_a_gpu_the_builders_own_memory_is_counted_while_it_builds():
    trt, budget = mock.MagicMock(IProgressMonitor=object, ILogger=object), mock.MagicMock(left=lambda: 10**9)
    trt.Builder().build_serialized_network.return_value, budget.device = b"engine", torch.device("cuda")
    build_engine(bytes(10**6), trt, budget)
    workspace = trt.Builder().create_builder_config().set_memory_pool_limit.call_args.args[1]
    assert workspace + 2 * 10**6 < budget.counting.call_args.args[0] < 10**9

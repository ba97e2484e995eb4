from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

from edge_sfda.data.frames.collection import Frames
from edge_sfda.device.cuda_provider import has_cuda_provider
from edge_sfda.errors import MissingDependencyError
from edge_sfda.models.interface import ExportOptions
from edge_sfda.models.registry import load_model
from edge_sfda_export import export
from edge_sfda_export.camera import Camera
from edge_sfda_export.parity import TOLERANCES, Reference, check_parity
from edge_sfda_export.runners.onnx_runner import OnnxRunner
from helpers import ARCHS, CPU, MOBILE, detections, exhaustive, save_random_model, scene, stock_network


@pytest.fixture(scope="module")
def exports(random_models, frames, tmp_path_factory):
    done = {}

    def exported(arch):
        if arch not in done:
            [done[arch]] = export(random_models(arch), frames / "0000.png", tmp_path_factory.mktemp("export")).files
        return done[arch]

    return exported


@pytest.mark.parametrize("arch", [MOBILE, exhaustive(ARCHS[1]), ARCHS[2], exhaustive(ARCHS[3]), ARCHS[4]])
def test_every_architecture_exports_a_static_plain_graph_that_passes_parity(arch, exports):
    file = exports(arch)
    graph = onnx.load(file.path)
    assert file.parity.status == "passed"
    assert (graph.ir_version, [(each.domain, each.version) for each in graph.opset_import]) == (8, [("", 17)])
    dynamic = {"If", "Loop", "NonZero", "NonMaxSuppression", "RoiAlign", "GridSample"}
    assert not dynamic & {node.op_type for node in graph.graph.node}
    assert [onnx.helper.printable_value_info(each) for each in (*graph.graph.input, *graph.graph.output)] == [
        "%image[UINT8, 1x96x160x3]",
        "%boxes[FLOAT, 1x100x4]",
        "%scores[FLOAT, 1x100]",
        "%labels[INT32, 1x100]",
        "%count[INT32, 1]",
    ]


@pytest.mark.parametrize(
    ("size", "settings", "classes"), [((131, 203), {}, 25), ((900, 700), {"min_size": 640, "max_size": 900}, 3)]
)
def test_the_raw_tensors_are_torchvisions_detections_at_odd_sizes(size, settings, classes, cli):
    path = save_random_model(Path("model.pth"), MOBILE, [str(number) for number in range(classes)])
    picture = Image.fromarray(scene().permute(1, 2, 0).numpy()).resize(size[::-1])
    Path("cam").mkdir()
    picture.save("cam/a.png")
    flags = [part for name, value in settings.items() for part in (f"--{name.replace('_', '-')}", value)]
    cli("export", "--model", path, "--images", "cam", "--out", "out", *flags)

    pixels = np.array(picture)
    boxes, scores, labels, [count] = onnxruntime.InferenceSession("out/model.onnx").run(None, {"image": pixels[None]})
    stock = stock_network(MOBILE, classes, **settings).eval()
    stock.load_state_dict(torch.load(path, weights_only=True))
    with torch.no_grad():
        [expected] = stock([torch.from_numpy(pixels).permute(2, 0, 1) / 255])
    assert count == len(expected["scores"]) > 3
    np.testing.assert_allclose(scores[0, :count], expected["scores"], atol=1e-3)
    assert (torch.cdist(torch.from_numpy(boxes[0, :count]), expected["boxes"], p=torch.inf).amin(1) < 0.3).all()
    assert sorted(labels[0, :count]) == sorted(expected["labels"].tolist())
    assert not scores[0, count:].any()


class Replay:
    provider = "replay"

    def __init__(self, *rows):
        self.infer = lambda _frame: detections(*rows)


BOX = [10, 10, 50, 50, 0.8, 1]


@pytest.mark.parametrize(
    ("wanted", "runner", "status"),
    [
        ([BOX], Replay([10.1, 10, 50, 50, 0.801, 1], [0, 0, 5, 5, 0.051, 2]), "passed"),
        ([BOX], Replay(), "failed"),
        ([BOX], Replay(BOX, [60, 60, 90, 90, 0.3, 1]), "failed"),
        ([BOX], Replay([12, 10, 50, 50, 0.8, 1]), "failed"),
        ([BOX], Replay([10, 10, 50, 50, 0.7, 1]), "failed"),
        ([BOX], Replay([10, 10, 50, 50, 0.8, 2]), "failed"),
        ([], Replay([0, 0, 1, 1, float("nan"), 1]), "failed"),
        ([], Replay(), "not-run"),
    ],
)
def test_parity_verdicts(wanted, runner, status):
    assert check_parity(runner, [Reference(scene(), detections(*wanted))], TOLERANCES["fp32"]).status == status


def test_the_exported_file_scores_as_the_checkpoint_does(cli, demo):
    data = ("--images", demo / "test-fog", "--labels", demo / "test-fog.json", "--device", "cpu")
    first, second = (cli("eval", "--model", demo / "runs/latest" / name, *data) for name in ("model.pth", "model.onnx"))
    assert first["mAP50"] == pytest.approx(second["mAP50"], abs=0.2)


def test_bench_times_the_latest_runs_files(cli, demo, machine):
    machine.become_jetson()
    rows = cli("bench", "--runs", demo / "runs", "--calls", 7, "--device", "cpu")["results"]
    assert [(row["provider"], row["calls"]) for row in rows] == [("torch-cpu", 7), ("CPUExecutionProvider", 7)]
    assert all(0 < row["median_ms"] <= row["p95_ms"] <= row["p99_ms"] and row["fps"] > 0 for row in rows)
    assert [row["speed_up"] for row in rows] == [rows[0]["median_ms"] / row["median_ms"] for row in rows]
    assert all(row["peak_memory_bytes"] > 50e6 and row["load_seconds"] > 0 for row in rows)
    assert {(row["power_mode"], row["celsius"], row["watts"]) for row in rows} == {("25W", 61.5, 7.5)}


def test_an_export_that_cannot_fit_is_refused_before_it_starts(cli, model, frames):
    answer = cli("export", "--model", model, "--images", frames, "--out", "out", "--memory-budget", "1GB", expect=4)
    assert answer["smallest_budget_bytes"] > 1e9 and not Path("out").exists()


def test_calibration_and_the_check_share_no_frame(frames):
    camera = Camera(Frames(frames), calibrating=True)
    assert sorted(camera.calibration_paths + camera.check_paths) == sorted(frames.iterdir())
    assert len(camera.check_paths) == 3


def test_a_frame_of_another_size_is_refused_by_name(cli, exports):
    Path("cam").mkdir()
    Image.new("RGB", (64, 48)).save("cam/small.png")
    answer = cli("predict", "--model", exports(MOBILE).path, "--images", "cam", "--out", "out", expect=2)
    assert "small.png is 64×48" in answer["error"]


@pytest.mark.skipif(has_cuda_provider(), reason="this ONNX Runtime can use the GPU")
def test_onnx_runtime_never_falls_back_to_the_cpu_in_silence(exports):
    with pytest.raises(MissingDependencyError, match="onnxruntime-gpu"):
        OnnxRunner(exports(MOBILE).path, torch.device("cuda"))


def test_a_blind_model_exports_zero_rows(model):
    blind = load_model(model)
    blind.weights["rpn.head.cls_logits.bias"].fill_(-1e3)
    *_, scores, _, count = blind.detector(CPU).static_graph((96, 160), ExportOptions())(scene().permute(1, 2, 0)[None])
    assert count.tolist() == [0] and not scores.any()


def test_a_triton_repository_follows_the_file_that_it_was_copied_from(cli, model, frames):
    Image.open(frames / "0000.png").resize((200, 120)).save("larger.png")
    cli("export", "--model", model, "--images", frames / "0000.png", "--out", "out", "--layout", "triton")
    cli("export", "--model", model, "--images", "larger.png", "--out", "out")
    assert Path("out/triton/detector/1/model.onnx").read_bytes() == Path("out/model.onnx").read_bytes()
    assert "[1, 120, 200, 3]" in Path("out/triton/detector/config.pbtxt").read_text()


@pytest.mark.parametrize("size", [(5, 7), (500, 700)])
def test_a_reference_gives_back_its_frame_from_memory_or_from_a_file(size):
    frame = torch.randint(256, (3, *size), dtype=torch.uint8)
    reference = Reference(frame, detections())
    assert reference.frame.zero_().shape == frame.shape and reference.frame.equal(frame)

"""fp16, int8 and fitted proposals."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto
from PIL import Image
from torchvision.ops import roi_align

from edge_sfda.models.interface import ExportOptions
from edge_sfda.models.registry import load_model
from edge_sfda.ops.roi_align import axis_weights, smoothest_modes
from edge_sfda_export import evaluate, export
from edge_sfda_export.onnx.branching import with_branches
from edge_sfda_export.onnx.graph import trace
from edge_sfda_export.onnx.half_precision import to_fp16
from edge_sfda_export.onnx.quantisation import to_int8
from edge_sfda_export.proposals import fit_proposals
from edge_sfda_export.runners.onnx_runner import OnnxRunner
from helpers import ARCHS, CPU, MOBILE, build_with_rtx, detections, exhaustive, scene


@pytest.fixture(scope="module")
def int8(demo, tmp_path_factory):
    out = tmp_path_factory.mktemp("int8")
    return export(runs=demo / "runs", out=out, precision="int8", proposals="fit", layout="triton", device="cpu")


def test_int8_with_fitted_proposals_scores_nearly_as_the_checkpoint_does(int8, demo):
    [file] = int8.files
    assert (file.path.name, file.parity.status) == ("model.int8.onnx", "passed") and int8.proposals < 150
    before = json.loads((demo / "result.json").read_text())["mAP50_after"]
    assert evaluate(file.path, demo / "test-fog", demo / "test-fog.json", device="cpu").mAP50 > before - 2


def test_onnx_runtime_really_runs_the_int8_layers_in_int8(int8, tmp_path):
    def operators(graph):
        inner = [name for node in graph.node for attribute in node.attribute for name in operators(attribute.g)]
        return [node.op_type for node in graph.node] + inner

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    onnxruntime.InferenceSession(int8.files[0].path, options)
    written, fused = (operators(onnx.load(path).graph) for path in (int8.files[0].path, tmp_path / "fused.onnx"))
    weights = written.count("DequantizeLinear") - written.count("QuantizeLinear")
    assert fused.count("QLinearConv") + fused.count("QGemm") == weights > 0


def test_groups_of_empty_proposals_are_skipped_by_branches_that_change_no_result(model):
    graph = trace(load_model(model), (96, 160), ExportOptions(smooth_pooling=True, skip_empty=True))
    branched = with_branches(graph.proto, graph.flags)
    assert [node.op_type for node in branched.graph.node].count("If") == 4
    plain, skipping = (OnnxRunner(each.SerializeToString(), CPU).infer(scene()) for each in (graph.proto, branched))
    assert len(plain) > 3
    torch.testing.assert_close(vars(skipping), vars(plain))


def test_the_triton_repository_describes_the_file_that_it_holds(int8):
    folder = int8.triton_repository / "detector"
    assert (folder / "1/model.onnx").read_bytes() == int8.files[0].path.read_bytes()
    assert (folder / "config.pbtxt").read_text().splitlines() == [
        'name: "detector"',
        'platform: "onnxruntime_onnx"',
        "max_batch_size: 0",
        'input { name: "image" data_type: TYPE_UINT8 dims: [1, 96, 160, 3] }',
        'output { name: "boxes" data_type: TYPE_FP32 dims: [1, 100, 4] }',
        'output { name: "scores" data_type: TYPE_FP32 dims: [1, 100] }',
        'output { name: "labels" data_type: TYPE_INT32 dims: [1, 100] }',
        'output { name: "count" data_type: TYPE_INT32 dims: [1] }',
    ]


def test_int8_is_not_calibrated_on_frames_that_show_nothing(cli, trained):
    Path("cam").mkdir()
    for name in "abcd":
        Image.new("RGB", (160, 96)).save(f"cam/{name}.png")
    answer = cli("export", "--model", trained, "--images", "cam", "--out", "out", "--precision", "int8", expect=2)
    assert "too little" in answer["error"] and not list(Path("out").iterdir())


@pytest.mark.parametrize("arch", [MOBILE, ARCHS[3]])
def test_fp16_keeps_box_arithmetic_in_float32(arch, graphs):
    proto = onnx.shape_inference.infer_shapes(to_fp16(graphs(arch)), strict_mode=True, check_type=True)
    halves = {each.name for each in proto.graph.value_info if each.type.tensor_type.elem_type == TensorProto.FLOAT16}
    in_half = [node for node in proto.graph.node if node.output[0] in halves]
    assert {node.name for node in in_half} >= {layer.name for layer in graphs(arch).hidden_layers}
    assert not {node.op_type for node in in_half} & {"Exp", "Softmax", "TopK", "Min", "Max", "Sub", "Clip", "Floor"}
    assert not any("bbox_pred" in node.name for node in in_half)


def test_fp16_is_refused_when_activations_would_overflow(cli, model, frames):
    huge = load_model(model)
    for key, factor in (("backbone.body.2.block.0.1", 1e5), ("backbone.body.2.block.1.0", 1e-5)):
        for name in {f"{key}.weight", f"{key}.bias"} & huge.weights.keys():
            huge.weights[name] *= factor
    huge.save(Path("huge.pth"))
    answer = cli("export", "--model", "huge.pth", "--images", frames, "--out", ".", "--precision", "fp16", expect=5)
    assert "activations reach" in answer["error"]


@pytest.mark.parametrize(("arch", "precision"), [(MOBILE, "int8"), exhaustive(ARCHS[3], "fp16")])
def test_tensorrt_builds_each_precision(arch, precision, graphs):
    graph = graphs(arch)
    limits = {name: 8.0 for layer in graph.hidden_layers for name in (layer.input[0], layer.output[0])}
    weights = {layer.input[1] for layer in graph.hidden_layers}
    content = (to_fp16(graph) if precision == "fp16" else to_int8(graph.proto, weights, limits)).SerializeToString()
    assert len(content) / 2 < len(build_with_rtx(content)) < graph.proto.ByteSize()


class Ranked:
    """Finds one confident box for each of the given ranks that is within the limit."""

    stock_regions, device = 1000, CPU

    def __init__(self, ranks):
        self.ranks = ranks

    def stored_image(self, frame):
        return frame

    def detect_from_fewer(self, _image, counts):
        return [detections(*([9 * at, 0, 9 * at + 8, 8, 0.9, 1] for at in self.ranks if at <= n)) for n in counts]


@pytest.mark.parametrize(
    ("ranks", "frames", "fewest", "most"),
    [([1, 2], 10, 34, 48), ([1, 100], 10, 200, 256), ([1, 700], 10, 1000, 1000), ([1], 3, 1000, 1000)],
)
def test_fitted_proposals_have_headroom_and_need_evidence(ranks, frames, fewest, most):
    assert fewest <= fit_proposals(Ranked(ranks), [scene()] * frames) <= most


def test_too_few_proposals_fail_the_check(cli, demo):
    shutil.copytree(demo / "runs", "runs", symlinks=True)
    good = Path("runs/latest/model.onnx").read_bytes()
    assert "--proposals" in cli("export", "--proposals", 1, expect=5)["error"]
    assert Path("runs/latest/model.onnx").read_bytes() == good


def test_smooth_modes_hold_nearly_all_that_a_small_box_pools():
    level, box, modes = torch.randn(1, 32, 10, 13), torch.tensor([[3.2, 4.1, 5.0, 6.6]]), smoothest_modes(4)
    rows, columns = (modes.T @ modes @ each[0] for each in axis_weights(box, (10, 13)))
    exact = roi_align(level, [box], 7, 1.0, 2)
    np.testing.assert_allclose(modes @ modes.T, np.eye(4), atol=1e-5)
    assert 0 < (rows @ level @ columns.T - exact).norm() < 0.15 * exact.norm()  # on white noise, the hardest case

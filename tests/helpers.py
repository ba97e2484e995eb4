import random

import pytest
import torch
from torchvision.models import get_model
from torchvision.transforms.functional import pil_to_tensor

import random_model
from edge_sfda.data.batching import PIXELS_PER_PASS, MicroBatcher
from edge_sfda.device.memory import PeakMemory
from edge_sfda.engine.context import RunContext
from edge_sfda.memory.budget import Budget
from edge_sfda.progress import silent
from edge_sfda.structures import Detections
from edge_sfda_cli.scenes import draw_scene
from edge_sfda_export.tensorrt.build import build_engine

MOBILE = "fasterrcnn_mobilenet_v3_large_320_fpn"
RESNET = "fasterrcnn_resnet50_fpn"
FCOS_RESNET = "fcos_resnet50_fpn"
ARCHS = [MOBILE, "fasterrcnn_mobilenet_v3_large_fpn", RESNET, "fasterrcnn_resnet50_fpn_v2", FCOS_RESNET]
CLASSES = random_model.CLASSES
SIZES = {"min_size": 96, "max_size": 160}
CPU = torch.device("cpu")


def scene(seed=0):
    return pil_to_tensor(draw_scene(random.Random(seed)).picture)


def stock_network(arch, classes=3, **settings):
    return get_model(arch, weights=None, weights_backbone=None, num_classes=classes, **(SIZES | settings))


def save_random_model(path, arch, classes=CLASSES):
    return random_model.save_random_model(
        path, arch, [scene(seed) / 255 for seed in range(4)], **SIZES, classes=classes
    )


def run_context(device=CPU):
    return RunContext(device, MicroBatcher(PIXELS_PER_PASS[device.type]))


def build_with_rtx(content, progress=silent):
    return build_engine(content, pytest.importorskip("tensorrt_rtx"), Budget(None, CPU, PeakMemory()), None, progress)


def detections(*rows):
    """From rows of x1, y1, x2, y2, score, label."""
    table = torch.tensor(rows, dtype=torch.float32).view(-1, 6)
    return Detections(table[:, :4], table[:, 4], table[:, 5].long())


def random_boxes(count, extent, seed):
    rng = torch.Generator().manual_seed(seed)
    corners = torch.rand(count, 2, 2, generator=rng).sort(1).values * torch.tensor(extent)
    return corners.flatten(1)


def same_weights(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[key].float(), other[key].float()) for key in one)


def assert_finds(found, network):
    """`found` is what the torchvision network finds in the first scene."""
    with torch.no_grad():
        [expected] = network([scene() / 255])
    assert len(found) == len(expected["scores"]) > 3
    torch.testing.assert_close(found.scores, expected["scores"], atol=1e-3, rtol=0)
    assert (torch.cdist(found.boxes, expected["boxes"], p=torch.inf).amin(1) < 0.1).all()
    assert sorted(found.labels.tolist()) == sorted(expected["labels"].tolist())


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)

"""Our arrangement of the detectors against stock torchvision."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models.detection._utils import Matcher
from torchvision.ops import box_iou

from edge_sfda.adaptation.mean_teacher import MeanTeacher, TrainingSet
from edge_sfda.adaptation.recipes import PAPER
from edge_sfda.data.frames.collection import Frames
from edge_sfda.models.interface import Sampling
from edge_sfda.models.registry import load_model
from edge_sfda.models.torchvision import matching
from edge_sfda.models.torchvision.faster_rcnn import stages
from edge_sfda.structures import Target
from helpers import (
    ARCHS,
    CPU,
    MOBILE,
    RESNET,
    assert_finds,
    random_boxes,
    run_context,
    same_weights,
    scene,
    stock_network,
)
from stock_irg import StockIrg


@pytest.mark.parametrize("arch", ARCHS)
def test_detections_and_saved_weights_are_the_stock_models(arch, random_models):
    model = load_model(random_models(arch))
    detector, stock = model.detector(CPU), stock_network(arch).eval()
    stock.load_state_dict(detector.weights())
    assert same_weights(detector.weights(), model.weights)
    assert_finds(detector.observe([scene() / 255])[0][0], stock)
    assert_finds(model.stock(CPU)(scene()), stock)


@pytest.mark.parametrize("size", [(96, 160), (333, 500), (481, 271), (50, 999)])
def test_input_size_is_the_stock_transforms(size, model):
    [expected] = stock_network(MOBILE).eval().transform([torch.zeros(3, *size)])[0].image_sizes
    assert load_model(model).detector(CPU).input_size(size) == expected


@pytest.mark.parametrize("arch", [MOBILE, RESNET])
def test_a_paper_step_has_the_losses_and_gradients_of_irg_on_stock_torchvision(
    arch, random_models, frames, monkeypatch
):
    monkeypatch.setattr(stages, "FEW_ANCHORS", 1000)  # the ResNet has more, as it does at real sizes
    path = random_models(arch)
    ours = MeanTeacher(load_model(path), [TrainingSet.whole(Frames(frames))], PAPER, run_context())
    stock = StockIrg(path, arch, 96)
    for own, theirs in zip(ours.graph.parameters(), stock.graph.parameters(), strict=True):
        theirs.data.copy_(own.data)
    weak, strong = scene(), (scene() / 255 + 0.05 * torch.randn(3, 96, 160)).clamp(0, 1)

    # Rounding reorders proposals that tie, and with them the samples. Give both the same ones.
    proposals = []
    stock.student.rpn.register_forward_hook(lambda _module, _inputs, output: proposals.append(output[0]))
    torch.manual_seed(3)
    expected = stock.loss(weak / 255, strong)
    [example] = ours.labeller.label({0: weak}, epoch=0)
    monkeypatch.setattr(ours.student, "_propose", lambda *_: proposals[0])
    torch.manual_seed(3)
    loss = sum(ours.losses([replace(example, image=strong)]).values())

    assert len(example.target.boxes) > 0
    assert loss.item() == pytest.approx(expected.item(), abs=1e-4)
    gradients = torch.autograd.grad(loss, ours.parameters())
    wanted = torch.autograd.grad(expected, [parameter for parameter in stock.parameters() if parameter.requires_grad])
    gradients = [own if own.shape == other.shape else own.T for own, other in zip(gradients, wanted, strict=True)]
    ours_flat, wanted_flat = (torch.cat([each.flatten() for each in group]).double() for group in (gradients, wanted))
    # A ReLU input that rounds to the other side of zero moves a gradient by more than rounding does.
    assert (ours_flat - wanted_flat).norm() / wanted_flat.norm() < 2e-3


def test_ignored_areas_are_not_trained_as_background(model):
    detector, none = load_model(model).detector(CPU), torch.zeros(0, 4)
    [(found, _)] = detector.observe([scene() / 255])

    def class_loss(ignored):
        target = Target(none, torch.zeros(0, dtype=torch.int64), ignored)
        return detector.losses([scene() / 255], [target], Sampling(), [none])[0]["class"]

    assert class_loss(found.above(0.3).boxes) < 0.8 * class_loss(none)


def flat_gradients(student):
    boxes = torch.tensor([[0.0, 0, 30, 40], [100, 50, 160, 96]])
    targets = [Target(boxes[:count], torch.tensor([1, 2])[:count], boxes[:0]) for count in (2, 1)]
    torch.manual_seed(0)
    found, _ = student.losses([scene(0) / 255, scene(1) / 255], targets, Sampling(8, 20), [boxes[:0]] * 2)
    trained = [parameter for parameter in student.parameters() if parameter.requires_grad]
    return torch.cat([each.flatten() for each in torch.autograd.grad(sum(found.values()), trained)])


@pytest.mark.parametrize("arch", [MOBILE, "fasterrcnn_resnet50_fpn_v2"])
def test_sparse_anchors_and_recomputing_keep_the_gradients(arch, random_models, monkeypatch):
    detector = load_model(random_models(arch)).detector(CPU)
    plain = flat_gradients(detector.trainable_copy([]))
    monkeypatch.setattr(stages, "FEW_ANCHORS", 0)
    lean = flat_gradients(detector.trainable_copy([], recompute=True))
    assert (lean - plain).norm() < 1e-4 * plain.norm()


@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="needs bfloat16 in hardware")
def test_a_compact_model_scores_regions_as_the_plain_one_does(trained):
    model, images = load_model(trained), [scene(seed) / 255 for seed in range(4)]
    compact = model.arranged(CPU, compact=True)
    assert compact.weights["roi_heads.box_head.fc6.weight"].dtype == torch.bfloat16
    regions = [seen.regions for _, seen in model.detector(CPU).observe(images, 21)]
    nothing = [Target(own[:0], torch.zeros(0, dtype=torch.int64), own[:0]) for own in regions]
    plain, rough = (
        each.detector(CPU).losses(images, nothing, Sampling(4), regions)[1].logits.softmax(1)
        for each in (model, compact)
    )
    assert plain[:, 1:].max() > 0.5
    torch.testing.assert_close(rough, plain, atol=0.05, rtol=0)


@given(st.integers(0, 10_000), st.integers(1, 30))
def test_matching_a_few_objects_at_a_time_is_torchvisions(seed, count):
    objects, anchors = random_boxes(count, (50, 50), seed), random_boxes(200, (50, 50), seed + 1)
    with mock.patch.object(matching, "PAIRS_AT_ONCE", 800):
        best, matches, is_closest = matching.overlaps(objects, anchors)
    expected = Matcher(0.7, 0.3, allow_low_quality_matches=True)(box_iou(objects, anchors))
    assert torch.equal(torch.where((best >= 0.7) | is_closest, matches, torch.where(best < 0.3, -1, -2)), expected)

"""Our arrangement of Faster R-CNN against stock torchvision."""

from dataclasses import replace

import pytest
import torch

from edge_sfda.adaptation.mean_teacher import MeanTeacher
from edge_sfda.adaptation.recipes import PAPER
from edge_sfda.data.frames import FrameFolder
from edge_sfda.detectors.model import load_model
from edge_sfda.detectors.protocol import Sampling
from edge_sfda.structures import Target
from helpers import ARCHS, CPU, MOBILE, RESNET, same_weights, scene, stock_network
from stock_irg import StockIrg


@pytest.mark.parametrize("arch", ARCHS)
def test_detections_and_saved_weights_are_the_stock_models(arch, random_models):
    model = load_model(random_models(arch))
    detector, stock = model.detector(CPU), stock_network(arch).eval()
    stock.load_state_dict(detector.weights())
    assert same_weights(detector.weights(), model.weights)
    with torch.no_grad():
        [expected] = stock([scene() / 255])
    [(found, _)] = detector.observe([scene() / 255])
    assert len(found) == len(expected["scores"]) > 3
    torch.testing.assert_close(found.scores, expected["scores"], atol=1e-3, rtol=0)
    assert (torch.cdist(found.boxes, expected["boxes"], p=torch.inf).amin(1) < 0.1).all()


@pytest.mark.parametrize("size", [(96, 160), (333, 500), (481, 271), (50, 999)])
def test_input_size_is_the_stock_transforms(size, model):
    [expected] = stock_network(MOBILE).eval().transform([torch.zeros(3, *size)])[0].image_sizes
    assert load_model(model).detector(CPU).input_size(size) == expected


@pytest.mark.parametrize("arch", [MOBILE, RESNET])
def test_a_paper_step_has_the_losses_and_gradients_of_irg_on_stock_torchvision(
    arch, random_models, frames, monkeypatch
):
    path = random_models(arch)
    ours = MeanTeacher(load_model(path), FrameFolder(frames), [], PAPER, CPU)
    stock = StockIrg(path, arch, 96)
    for own, theirs in zip(ours.graph.parameters(), stock.graph.parameters(), strict=True):
        theirs.data.copy_(own.data)
    weak, strong = scene(), (scene() / 255 + 0.05 * torch.randn(3, 96, 160)).clamp(0, 1)

    # Rounding reorders proposals that tie, and with them the samples. Give both the same ones.
    proposals = []
    stock.student.rpn.register_forward_hook(lambda _module, _inputs, output: proposals.append(output[0]))
    torch.manual_seed(3)
    expected = stock.loss(weak / 255, strong)
    [example] = ours.labeller.label({path: weak}, epoch=0)
    monkeypatch.setattr(ours.student, "_propose", lambda *_: proposals[0])
    torch.manual_seed(3)
    loss = sum(ours.losses([replace(example, image=strong)]).values())

    assert len(example.target.boxes) > 0
    assert loss.item() == pytest.approx(expected.item(), abs=1e-4)
    gradients = torch.autograd.grad(loss, ours.parameters())
    wanted = torch.autograd.grad(expected, [parameter for parameter in stock.parameters() if parameter.requires_grad])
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

import pytest
import torch

from edge_sfda.memory.probe import LiveTensors, Probe
from edge_sfda.models.registry import load_model
from edge_sfda.structures import Target
from helpers import CPU


def test_live_tensors_are_counted_until_they_are_freed():
    with LiveTensors([]) as tensors:
        first = torch.zeros(1000)
        view = first[:10]
        del first
        (torch.zeros(500), view.sum())
    assert (tensors.peak, tensors.live) == (4000 + 2000 + 4, 4000)


def test_the_probe_foretells_a_real_pass_of_another_size_and_draws_no_random_numbers(fcos):
    model, before = load_model(fcos), torch.get_rng_state()
    foretold = Probe(model, CPU).learning(["stem"], recompute=False)(512 * 704)
    assert torch.equal(before, torch.get_rng_state())

    student, image = model.detector(CPU).trainable_copy(["stem"]), torch.rand(3, 512, 704)
    box = torch.tensor([[8.0, 8, 60, 60]])
    with LiveTensors([image, *student.state_dict().values()], [each.shape for each in student.parameters()]) as real:
        sum(student.loss([image], [Target(box, torch.tensor([1]), box[:0])]).values()).backward()
    assert foretold == pytest.approx(real.peak, rel=0.05)

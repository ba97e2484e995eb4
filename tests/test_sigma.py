"""Each part of SIGMA on its own, against its formula written out plainly."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from edge_sfda.device.distributed import SINGLE_PROCESS
from edge_sfda.device.memory import resident_bytes
from edge_sfda.memory.allocator import host_allocator, release_unused
from edge_sfda.memory.probe import LiveTensors
from edge_sfda.methods.sigma.aligner import WIDTH, Aligner, Attention
from edge_sfda.methods.sigma.bank import MemoryBank, spectral_halves
from edge_sfda.methods.sigma.discriminators import domain_errors, node_discriminator, reverse_gradient
from edge_sfda.methods.sigma.matching import Affinity, match, quadratic_loss, sinkhorn
from edge_sfda.methods.sigma.nodes import MOST_NODES, Nodes, at_random, dealt_in_two, draw_nodes, strided
from edge_sfda.methods.sigma.settings import SigmaSettings
from edge_sfda.models.interface import Sampling
from edge_sfda.models.registry import load_model
from edge_sfda.structures import Sites, Target
from helpers import CPU, scene

SEEDS = st.integers(0, 10_000)


def noise(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def sites_of(levels, scores):
    """Each site's feature is its row."""
    return Sites([], torch.arange(len(scores)).float()[:, None], levels, torch.ones_like(levels), scores)


def test_nodes_are_thinned_by_level_with_one_background_for_eight():
    scores = torch.cat([torch.ones(250), torch.zeros(100), torch.ones(16), torch.tensor([0.3, torch.nan, 0, 0, 0, 0])])
    sites = sites_of((torch.arange(len(scores)) >= 350).long(), scores)
    source, target = draw_nodes(sites, strided, SINGLE_PROCESS), draw_nodes(sites, at_random, SINGLE_PROCESS)
    assert source.labels.tolist() == [1] * 125 + [0] * 15 + [1] * 16 + [0] * 2
    assert source.features[:125, 0].tolist() == list(range(0, 250, 2)) and source.features[-2:, 0].tolist() == [
        369,
        371,
    ]
    assert target.labels.tolist() == [1] * 100 + [0] * 12 + [1] * 16 + [0] * 2
    assert len(draw_nodes(sites_of(torch.arange(995) // 199, torch.ones(995)), strided, SINGLE_PROCESS)) == MOST_NODES


def test_an_object_is_never_background_just_because_another_class_scores_low(fcos):
    model, key = load_model(fcos), "head.classification_head.cls_logits.bias"
    detector = model.changed({key: model.weights[key] + torch.tensor([0, -50, 2])}).detector(CPU)
    sites = detector.unlabelled_sites([scene() / 255], Sampling())
    nodes = draw_nodes(sites, at_random, SINGLE_PROCESS)
    rows = torch.cdist(nodes.features, sites.features).argmin(1)
    assert set(nodes.labels.tolist()) == {0, 2} and sites.scores[rows[nodes.labels == 0]].max() < 0.05


def test_source_locations_take_the_smallest_box_that_holds_them_and_suits_their_level(fcos):
    boxes = torch.tensor([[4.0, 4, 60, 60], [20, 20, 36, 36], [0, 0, 160, 96]])
    target = Target(boxes, torch.tensor([1, 2, 1]), torch.tensor([[100.0, 4, 124, 20]]))
    _, sites = load_model(fcos).detector(CPU).labelled_sites([scene() / 255], [target], Sampling())
    finest = sites.labels[sites.levels == 0].view(12, 20)  # a location is at 8 times its row and column
    expected = torch.zeros(12, 20, dtype=torch.int64)
    expected[1:8, 1:8], expected[3:5, 3:5], expected[1:3, 13:16] = 1, 2, -1
    assert torch.equal(finest, expected) and (sites.labels[sites.levels == 1] == 1).any()


def test_each_class_is_dealt_evenly_into_two_graphs():
    one, other = dealt_in_two(Nodes(torch.arange(8.0)[:, None], torch.tensor([2, 1, 2, 1, 1, 1, 0, 0])))
    assert one.labels.tolist() == other.labels.tolist() == [0, 1, 1, 2]
    assert sorted(torch.cat([one.features, other.features])[:, 0].tolist()) == list(range(8))


def test_gradient_reversal_keeps_values_and_turns_the_gradient_round():
    values = torch.tensor([1.0, -2.0], requires_grad=True)
    reversed_values = reverse_gradient(values, 0.02)
    assert torch.equal(reversed_values, values)
    torch.testing.assert_close(
        torch.autograd.grad(reversed_values @ torch.tensor([3.0, 5.0]), values)[0], torch.tensor([-0.06, -0.1])
    )


def test_one_step_helps_the_discriminator_and_moves_the_features_against_it():
    discriminator, features = node_discriminator(8, 16), torch.randn(30, 8, requires_grad=True)
    before = domain_errors(discriminator, features, True, 1.0).mean()
    torch.testing.assert_close(
        before, nn.functional.binary_cross_entropy_with_logits(discriminator(features), torch.ones(30, 1))
    )
    before.backward()
    assert domain_errors(discriminator, features - features.grad, True, 1.0).mean() > before
    torch.optim.SGD(discriminator.parameters(), 0.01).step()
    assert domain_errors(discriminator, features, True, 1.0).mean() < before


def test_a_missing_class_is_completed_from_its_own_domains_bank():
    bank, own = MemoryBank(4, 16), Nodes(torch.randn(3, 16), torch.tensor([0, 1, 1]))
    other = Nodes(100 + 3 * torch.randn(505, 16), torch.tensor([1] + [2] * 500 + [3] * 4))
    whole = bank.complete(own, other, lambda drawn: 2 * drawn)
    assert whole.labels.bincount().tolist() == [1, 2, 500, 4] and torch.equal(whole.features[:3], own.features)
    many, few = (whole[whole.labels == label].features / 2 - bank.rows[label] for label in (2, 3))
    assert many.mean(0).abs().max() < 0.5 and many.std() == pytest.approx(3, rel=0.05)
    assert few.std() == pytest.approx(0.01, rel=0.3)


def test_the_bank_moves_toward_the_cluster_that_its_row_is_in():
    bank, near, far = MemoryBank(2, 2), torch.tensor([3.0, 4.0]), torch.tensor([-30.0, 0.0])
    bank.rows[:] = torch.tensor([5.0, 0.0])
    members = torch.cat([near.expand(3, 2), near + 0.01 * torch.randn(15, 2), far + 0.01 * torch.randn(15, 2)])
    bank.update(Nodes(members, torch.tensor([0] * 3 + [1] * 30)))
    torch.testing.assert_close(bank.rows, torch.tensor([[4.2, 1.6]] * 2), atol=0.02, rtol=0)  # the cosine is 0.6


@given(SEEDS, st.integers(11, 30), st.integers(0, 4))
def test_two_separate_clouds_are_the_two_clusters(seed, size, extra):
    side = torch.arange(2 * size + extra) < size
    halves = spectral_halves(noise(seed, len(side), 8) + 20 * side[:, None], size)
    assert torch.equal(halves == halves[0], side)


@given(SEEDS, st.integers(1, 40), st.sampled_from([0.0, 1.0, 1e4, math.nan]))
def test_the_bank_stays_finite_and_bounded(seed, count, spread):
    bank = MemoryBank(1, 8)
    bank.rows[0] = -1000  # far from every node, and pointing away from them
    for step in range(3):
        bank.update(Nodes(1 + spread * noise(seed + step, count, 8), torch.zeros(count, dtype=torch.int64)))
    assert bank.rows.abs().max() < 1e5


def test_a_row_alone_in_its_cluster_takes_the_plain_mean(monkeypatch):
    monkeypatch.setattr(
        "edge_sfda.methods.sigma.bank.spectral_halves", lambda points, _: torch.arange(len(points)) == 0
    )
    bank, members = MemoryBank(1, 8), 1 + 0.1 * torch.randn(30, 8)
    bank.rows[0] = -1
    bank.update(Nodes(members, torch.zeros(30, dtype=torch.int64)))
    torch.testing.assert_close(bank.rows[0], members.mean(0))


def test_attention_is_torchs_single_head():
    block, stock = Attention().eval(), nn.MultiheadAttention(WIDTH, 1).eval()
    for kind in ("weight", "bias"):
        getattr(stock, f"in_proj_{kind}").data = torch.cat(
            [getattr(each, kind) for each in (block.query, block.key, block.value)]
        )
    stock.out_proj = block.output
    nodes, context = (Nodes(torch.randn(count, WIDTH), torch.zeros(count)) for count in (5, 7))
    (found, edges), (message, weights) = (
        block(nodes, context),
        stock(nodes.features, context.features, context.features),
    )
    torch.testing.assert_close((found.features, edges), (block.norm(nodes.features + message), weights))


def test_affinity_has_the_values_and_gradients_of_the_network_on_concatenated_pairs():
    layer = Affinity(16).double()
    source, target = (torch.randn(count, 16, dtype=torch.float64, requires_grad=True) for count in (150, 70))
    pairs = torch.cat(torch.broadcast_tensors(layer.source(source)[:, None], layer.target(target)), 2)
    expected, found = layer.output(layer.hidden(pairs).relu())[:, :, 0], layer(source, target)
    torch.testing.assert_close(found, expected)
    inputs = [source, target, *layer.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), inputs) for each in (found, expected)))


def test_matching_600_nodes_to_600_takes_under_100_mb():
    layer, nodes = Affinity(WIDTH), torch.randn(2, 600, WIDTH, requires_grad=True)
    with LiveTensors([]):  # loads the code that it needs
        match(layer(*nodes[:, :9]), torch.eye(9), "single")[1].backward()
    release_unused()
    with host_allocator(release="none"), LiveTensors([]) as tensors:
        before = resident_bytes()
        match(layer(*nodes), torch.eye(600), "single")[1].backward()
        grown = resident_bytes() - before  # this allocator gives nothing back
    assert 7e6 < tensors.peak < 100e6 and grown < 100e6 and nodes.grad.any()


@given(SEEDS, st.integers(1, 12), st.integers(1, 12), st.sampled_from([1.0, 10.0, 200.0]))
def test_sinkhorn_is_the_log_space_iteration_with_slack(seed, rows, columns, spread):
    scores = (spread * noise(seed, rows, columns)).double().requires_grad_()
    padded = nn.functional.pad(scores, (0, 1, 0, 1))
    for _ in range(20):
        padded = torch.cat([padded[:-1].log_softmax(1), padded[-1:]])
        padded = torch.cat([padded[:, :-1].log_softmax(0), padded[:, -1:]], 1)
    expected, found = padded[:-1, :-1].exp(), sinkhorn(scores)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), scores) for each in (found, expected)))


def test_sinkhorns_marginals_are_one_but_for_the_slack():
    square = sinkhorn(10 + torch.randn(30, 30), rounds=200)
    for sums in (square.sum(0), square.sum(1)):
        assert (sums > 0.99).all() and (sums < 1.001).all()
    tall = sinkhorn(10 + torch.randn(60, 20), rounds=200)  # forty rows have no partner
    assert tall.sum(1).max() <= 1 and tall.sum(0).tolist() == pytest.approx([1] * 20, abs=0.01)


@pytest.mark.parametrize("kind", ["single", "bce", "mse"])
def test_a_planted_matching_is_recovered(kind):
    """The affinity learns on fresh graphs, and is then tried on another."""
    layer, kinds = Affinity(16), torch.randn(6, 16)
    optimizer = torch.optim.Adam(layer.parameters(), 3e-3)
    for _ in range(150):
        planted = torch.randperm(6)
        affinity = layer(kinds[planted] + 0.1 * torch.randn(6, 16), kinds + 0.1 * torch.randn(6, 16))
        assignment, loss = match(affinity, torch.eye(6)[planted], kind)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert torch.equal(assignment.argmax(1), planted)


def test_the_matching_losses_by_hand(monkeypatch):
    assignment, same = torch.tensor([[0.6, 0.2, 0.1], [0.3, 0.1, 0.5]]), torch.tensor([[1.0, 1, 0], [0, 0, 1]])
    monkeypatch.setattr("edge_sfda.methods.sigma.matching.sinkhorn", lambda _: assignment)
    assert match(assignment, same, "single")[1] == pytest.approx((0.16 + 0.25) / 2 + 0.11 / 0.5)
    assert match(assignment, torch.ones(2, 3), "single")[1] == pytest.approx((0.16 + 0.25) / 2)
    assert match(assignment.logit(), same, "mse")[1] == pytest.approx((0.16 + 0.64 + 0.01 + 0.09 + 0.01 + 0.25) / 6)
    assert match(assignment.logit(), same, "bce")[1] == pytest.approx(-math.log(0.6 * 0.2 * 0.9 * 0.7 * 0.9 * 0.5) / 6)


def test_the_quadratic_loss_vanishes_where_a_matching_keeps_the_edges():
    edges, matching = torch.rand(5, 5), torch.eye(5)[[1, 2, 3, 4, 0]]
    moved = matching.T @ edges @ matching
    assert quadratic_loss(matching, edges, moved) < 1e-7 and quadratic_loss(torch.eye(5), edges, moved) > 0.1


def test_which_losses_a_batch_gets(fcos):
    aligner = Aligner(load_model(fcos).detector(CPU), SigmaSettings())
    nodes, none = Nodes(torch.randn(12, 64), torch.arange(12) % 3), torch.zeros(0, dtype=torch.int64)
    assert aligner.graph_losses(nodes[torch.arange(5)], nodes) == {} and aligner.matrices() == {}
    assert aligner.graph_losses(nodes, nodes[none]).keys() == {"node_class", "matching", "quadratic"}
    losses = aligner.graph_losses(nodes, nodes[nodes.labels == 1])
    maps = [torch.randn(1, 64, 2, 2)] * 5
    losses |= aligner.map_losses(maps, list(maps))
    sum(losses.values()).backward()
    assert [name for name, parameter in aligner.named_parameters() if parameter.grad is None] == []
    assert aligner.matrices()["same_class"] == torch.eye(3).repeat_interleave(4, 0).repeat_interleave(4, 1).tolist()

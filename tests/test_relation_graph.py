"""Each loss on a case small enough to work by hand."""

from math import exp, log

import torch
from pytest import approx

from edge_sfda.methods.relation_graph import GraphSettings, RelationGraph, contrast, distillation, edges, related_pairs
from edge_sfda.structures import Instances

ONE_IMAGE = torch.ones(3, 3, dtype=torch.bool)


def test_edges_are_squared_scores_that_sum_to_one():
    scores = torch.tensor([[1.0, -2, 2], [0, 3, 4], [0, 0, 0]])
    expected = torch.tensor([[1 / 9, 4 / 9, 4 / 9], [0, 9 / 25, 16 / 25], [0, 0, 0]])
    torch.testing.assert_close(edges(scores, ONE_IMAGE), expected)


def test_positives_are_the_node_and_the_upper_half_of_its_range():
    scores = torch.tensor([[0.0, 5, 10], [-4, -9, -6], [7, 7, 7]])
    assert related_pairs(scores, ONE_IMAGE).int().tolist() == [[1, 0, 1], [1, 1, 1], [0, 0, 1]]


def test_distillation_is_kl_from_a_fixed_target():
    target = torch.tensor([[log(3), 0], [0, 0]], requires_grad=True)  # (3/4, 1/4) and (1/2, 1/2)
    logits = torch.zeros(2, 2, requires_grad=True)
    loss = distillation(target, logits).mean()
    loss.backward()
    assert loss.item() == approx((0.75 * log(1.5) + 0.25 * log(0.5)) / 2)
    assert logits.grad.flatten().tolist() == approx([-0.125, 0.125, 0, 0])
    assert target.grad is None


def test_contrast_is_each_nodes_mean_log_chance_of_its_positives():
    anchors, partners = torch.tensor([[2.0, 0], [0, 5]]), torch.tensor([[3.0, 4], [4, 3]])  # cosines 0.6 and 0.8
    related = torch.tensor([[True, True], [False, True]])
    total = log(exp(0.6 / 0.07) + exp(0.8 / 0.07))
    first, second = total - 0.7 / 0.07, total - 0.6 / 0.07
    assert contrast(anchors, partners, related, ONE_IMAGE[:2, :2]).tolist() == approx([first, second], rel=1e-5)


def test_images_in_a_batch_keep_separate_graphs():
    graph, classify = RelationGraph(8, GraphSettings(1.0, 0.5)), torch.nn.Linear(8, 3)
    for layer in graph.convolutions:
        torch.nn.init.normal_(layer.weight, std=0.1)
    student, teacher = (Instances(torch.zeros(8, 4), torch.randn(8, 8), torch.randn(8, 3)) for _ in range(2))
    together = graph.losses(student, teacher, [3, 0, 5], (classify, classify))
    first, second = (
        graph.losses(student[rows], teacher[rows], [len(rows)], (classify, classify))
        for rows in torch.arange(8).split([3, 5])
    )
    for name, loss in together.items():
        torch.testing.assert_close(loss, (first[name] + second[name]) / 3)

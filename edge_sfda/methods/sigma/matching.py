"""Steps 10 to 12: how alike each source node is to each target node, and the losses on that."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edge_sfda.methods.sigma.settings import Matching

HIDDEN_WIDTH = 512
PAIRS_AT_ONCE = 4096
SINKHORN_ROUNDS = 20
EPSILON = 1e-5


class Affinity(nn.Module):
    """A two-layer network on every concatenated pair of nodes, without the pairs.

    Its first layer is linear, so each node passes through its own half, and a pair is the sum of two results.
    Those sums are made a few rows at a time, and again in the backward pass.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.source, self.target = nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False)
        self.hidden, self.output = nn.Linear(2 * width, HIDDEN_WIDTH), nn.Linear(HIDDEN_WIDTH, 1)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        for_source, for_target = self.hidden.weight.chunk(2, 1)
        rows = F.linear(self.source(source), for_source, self.hidden.bias)
        columns = F.linear(self.target(target), for_target)
        return _PairScores.apply(rows, columns, self.output.weight[0]) + self.output.bias


class _PairScores(torch.autograd.Function):
    """relu(row + column) @ weight for every pair. Checkpointed chunks would fragment the heap by 700 MB."""

    @staticmethod
    def forward(context: Any, rows: Tensor, columns: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(rows, columns, weight)
        scores = rows.new_empty(len(rows), len(columns))
        for part, hidden in _hidden_layers(rows, columns):
            scores[part] = hidden @ weight
        return scores

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows, columns, weight = context.saved_tensors
        by_row, by_column, by_weight = map(torch.zeros_like, (rows, columns, weight))
        for part, hidden in _hidden_layers(rows, columns):
            by_weight += gradient[part].flatten() @ hidden.flatten(0, 1)
            passed = hidden.sign_().mul_(gradient[part, :, None])
            by_row[part] = passed.sum(1)
            by_column += passed.sum(0)
        return by_row * weight, by_column * weight, by_weight


def _hidden_layers(rows: Tensor, columns: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """A few rows' pairs at a time, all in one buffer."""
    step = max(1, PAIRS_AT_ONCE // len(columns))
    buffer = rows.new_empty(min(step, len(rows)), *columns.shape)
    for first in range(0, len(rows), step):
        part = slice(first, first + step)
        yield part, torch.add(rows[part, None], columns, out=buffer[: len(rows[part])]).relu_()


def sinkhorn(scores: Tensor, rounds: int = SINKHORN_ROUNDS) -> Tensor:
    """Rows and then columns are normalised in turn, with a slack row and column of zero scores that never are.

    Only a factor for each row and column changes, so the backward pass keeps vectors, not a matrix for each round.
    """
    top = scores.detach().amax(1).clamp(min=0).double()
    kernel, slack = (scores - top[:, None]).exp(), (-top).exp()
    columns = kernel.new_ones(kernel.shape[1])
    for _ in range(rounds):
        rows = 1 / (kernel @ columns + slack)
        columns = 1 / (rows @ kernel + 1)
    return (rows[:, None] * kernel * columns).to(scores.dtype)


def match(affinity: Tensor, same_class: Tensor, kind: Matching) -> tuple[Tensor, Tensor]:
    """The soft assignment of source nodes to target nodes, and its loss."""
    if kind == "bce":
        return affinity.sigmoid(), F.binary_cross_entropy_with_logits(affinity, same_class)
    if kind == "mse":
        return affinity.sigmoid(), F.mse_loss(affinity.sigmoid(), same_class)
    # A fresh network's affinities differ by very little, so the guard must be smaller still.
    centred = affinity - affinity.mean()
    assignment = sinkhorn(centred * (centred.square().mean() + EPSILON**2).rsqrt())
    best, wrong = (assignment * same_class).amax(1), assignment * (1 - same_class)
    return assignment, (1 - best).square().mean() + wrong.square().sum() / wrong.detach().sum().clamp(min=EPSILON)


def quadratic_loss(assignment: Tensor, source_edges: Tensor, target_edges: Tensor) -> Tensor:
    """Matched nodes should have matched neighbours."""
    return (source_edges.detach() @ assignment - assignment @ target_edges.detach()).abs().mean()

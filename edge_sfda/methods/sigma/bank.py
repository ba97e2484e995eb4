"""Steps 5 and 7: a domain's memory of each class, from which the classes that a batch lacks are drawn."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edge_sfda.methods.sigma.nodes import Nodes

FEWEST_FOR_SPREAD, FALLBACK_SPREAD = 5, 0.01
CLUSTERED_ABOVE = 20  # nodes


class MemoryBank(nn.Module):
    rows: Tensor

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.register_buffer("rows", torch.randn(classes, width))

    def complete(self, own: Nodes, other: Nodes, projection: nn.Module) -> Nodes:
        """`own`, with as many drawn nodes of each class that it lacks as `other` has."""
        features, labels = [own.features], [own.labels]
        for label in sorted(set(other.labels.tolist()) - set(own.labels.tolist())):
            real = other[other.labels == label]
            spread = real.features.detach().std(0) if len(real) >= FEWEST_FOR_SPREAD else FALLBACK_SPREAD
            features.append(projection(self.rows[label] + spread * torch.randn_like(real.features)))
            labels.append(real.labels)
        return Nodes(torch.cat(features), torch.cat(labels))

    @torch.no_grad()
    def update(self, nodes: Nodes) -> None:
        for label in nodes.labels.unique().tolist():
            row, members = self.rows[label], nodes.features[nodes.labels == label]
            members = members[members.isfinite().all(1)]
            if len(members) > CLUSTERED_ABOVE:
                sides = spectral_halves(torch.cat([row[None], members]), len(members) // 2)
                near = members[sides[1:] == sides[0]]
                members = near if len(near) else members  # the row may be alone in its cluster
            if len(members):
                mean = members.mean(0)
                row.lerp_(mean, 1 - F.cosine_similarity(row, mean, 0).clamp(0, 1))


def spectral_halves(points: Tensor, neighbours: int) -> Tensor:
    """(n,) which of two spectral clusters of their nearest-neighbour graph each point is in."""
    nearest = torch.cdist(points, points).topk(neighbours, largest=False).indices
    links = points.new_zeros(len(points), len(points)).scatter_(1, nearest, 0.5)
    links = (links + links.T).fill_diagonal_(0)
    root = links.sum(1).sqrt()
    # The leading eigenvector is `root`, which tells nothing. Moved to the far end, it cannot mix with the next.
    trivial = F.normalize(root, dim=0)
    _, vectors = torch.linalg.eigh(links / root / root[:, None] - 2 * trivial.outer(trivial))
    return _two_means(vectors[:, -1] / root)


def _two_means(values: Tensor) -> Tensor:
    """On a line, trying every cut gives the exact answer."""
    ordered = values.sort().values
    below = torch.arange(1, len(values), device=values.device)
    between = (ordered - ordered.mean()).cumsum(0)[:-1].square() / (below * (len(values) - below))
    return values > ordered[between.argmax()]

"""The layers that SIGMA adds while training, and its losses. None of them is shipped."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edge_sfda.methods.sigma.bank import MemoryBank
from edge_sfda.methods.sigma.discriminators import domain_errors, map_discriminator, node_discriminator, plain_norm
from edge_sfda.methods.sigma.matching import Affinity, match, quadratic_loss
from edge_sfda.methods.sigma.nodes import Nodes, dealt_in_two, evenly
from edge_sfda.methods.sigma.settings import SigmaSettings
from edge_sfda.models.interface import SiteDetector

WIDTH, DROPOUT, INITIAL_SPREAD = 256, 0.1, 0.01
FEWEST_NODES, SHOWN_NODES = 6, 40


class Attention(nn.Module):
    """Steps 6 and 8. Its weights are the graph's edges."""

    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.output = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.dropout, self.norm = nn.Dropout(DROPOUT), nn.LayerNorm(WIDTH)

    def forward(self, nodes: Nodes, context: Nodes) -> tuple[Nodes, Tensor]:
        scores = self.query(nodes.features) @ self.key(context.features).T / math.sqrt(WIDTH)
        edges = self.dropout(scores.softmax(1))
        message = self.dropout(self.output(edges @ self.value(context.features)))
        return Nodes(self.norm(nodes.features + message), nodes.labels), edges


class Aligner(nn.Module):
    def __init__(self, detector: SiteDetector, settings: SigmaSettings) -> None:
        super().__init__()
        self.settings, classes = settings, len(detector.spec.classes)
        self.node_discriminator = node_discriminator(detector.site_width, WIDTH)
        self.map_discriminators = nn.ModuleList(map_discriminator(detector.map_width) for _ in detector.map_strides)
        self.to_graph = nn.Sequential(
            nn.Linear(detector.site_width, WIDTH),
            plain_norm(WIDTH),
            nn.ReLU(),
            nn.Linear(WIDTH, WIDTH),
            plain_norm(WIDTH),
        )
        self.source_bank, self.target_bank = MemoryBank(classes, WIDTH), MemoryBank(classes, WIDTH)
        self.from_bank = nn.Linear(WIDTH, WIDTH)
        self.classifier = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, classes))
        self.affinity = Affinity(WIDTH)
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                nn.init.normal_(layer.weight, std=INITIAL_SPREAD)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        self.within, self.across = Attention(), Attention()  # they keep PyTorch's initialisation
        self._last: tuple[Tensor, Tensor, Tensor] | None = None

    def map_losses(self, source: list[Tensor], target: list[Tensor]) -> dict[str, Tensor]:
        errors = [
            domain_errors(discriminator, level, maps is source, self.settings.reversal).mean()
            for maps in (source, target)
            for discriminator, level in zip(self.map_discriminators, maps, strict=True)
        ]
        return {"map_domain": self.settings.map_domain_weight * torch.stack(errors).sum()}

    def graph_losses(self, source: Nodes, target: Nodes) -> dict[str, Tensor]:
        settings, losses = self.settings, {}
        if len(source) < FEWEST_NODES:
            return {}
        if len(target):
            errors = [
                domain_errors(self.node_discriminator, nodes.features, nodes is source, settings.reversal)
                for nodes in (source, target)
            ]
            losses["node_domain"] = settings.node_domain_weight * torch.cat(errors).mean()
            source, target = self._in_graph(source), self._in_graph(target)
            source, target = (
                self.source_bank.complete(source, target, self.from_bank),
                self.target_bank.complete(target, source, self.from_bank),
            )
        else:  # in place of a warm-up
            source, target = dealt_in_two(self._in_graph(source))

        (source, source_edges), (target, target_edges) = self.within(source, source), self.within(target, target)
        self.source_bank.update(source)
        self.target_bank.update(target)
        (source, _), (target, _) = self.across(source, target), self.across(target, source)

        logits = self.classifier(torch.cat([source.features, target.features]))
        labels = torch.cat([source.labels, target.labels]).to(logits.device)
        same_class = (labels[: len(source), None] == labels[len(source) :]).float()
        affinity = self.affinity(source.features, target.features)
        assignment, mismatch = match(affinity, same_class, settings.matching)
        self._last = affinity.detach(), source.labels, target.labels
        return losses | {
            "node_class": settings.node_weight * F.cross_entropy(logits, labels),
            "matching": settings.matching_weight * mismatch,
            "quadratic": quadratic_loss(assignment, source_edges, target_edges),
        }

    def matrices(self) -> dict[str, list[list[float]]]:
        """Some of the last graphs' affinities, by class, and which of those pairs share a class."""
        if self._last is None:
            return {}
        affinity, source, target = self._last
        rows, columns = (evenly(labels.argsort(stable=True), SHOWN_NODES) for labels in (source, target))
        shown = affinity.cpu()[rows][:, columns].double()
        shown = (shown - shown.min()) / (shown.max() - shown.min())
        return {
            "affinity": shown.nan_to_num().round(decimals=3).tolist(),
            "same_class": (source[rows, None] == target[columns]).float().tolist(),
        }

    def _in_graph(self, nodes: Nodes) -> Nodes:
        return Nodes(self.to_graph(nodes.features), nodes.labels)

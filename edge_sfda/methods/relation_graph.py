"""The instance relation graph (IRG) and its two losses.

From VS, Oza and Patel, "Instance Relation Graph Guided Source-Free Domain Adaptive Object Detection",
CVPR 2023, with the settings of the authors' code. docs/recipes.md has the formulas.

The R nodes of a batch are processed together; `same_image` (R, R) keeps each image's graph separate.
Everything here is float32, because squared relation scores overflow float16.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edge_sfda.structures import Instances, row_shares

HIDDEN_WIDTH = 512
TEMPERATURE = 0.07
RELATED_ABOVE = 0.5  # of the range of a node's scores
EPSILON = 1e-12

Classifier = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class GraphSettings:
    distillation: float  # the weight of that loss
    contrast: float
    narrowing: int = 1  # divides the width of every inner layer


class RelationGraph(nn.Module):
    def __init__(self, width: int, settings: GraphSettings) -> None:
        super().__init__()
        self.settings = settings
        inner, hidden = width // settings.narrowing, HIDDEN_WIDTH // settings.narrowing
        self.query, self.key = nn.Linear(width, inner), nn.Linear(width, inner)
        self.convolutions = nn.ModuleList()
        for inputs, outputs in pairwise([width, hidden, hidden, width]):
            layer = nn.Linear(inputs, outputs)
            nn.init.xavier_normal_(layer.weight, gain=0.02)
            nn.init.zeros_(layer.bias)
            self.convolutions.append(layer)
        self.anchor_head, self.partner_head = _projection_head(width, inner), _projection_head(width, inner)

    def losses(
        self,
        student: Instances,
        teacher: Instances,
        nodes_per_image: list[int],
        classifiers: Sequence[Classifier],
    ) -> dict[str, Tensor]:
        """`classifiers` are the student's and the teacher's."""
        images = torch.repeat_interleave(torch.tensor(nodes_per_image)).to(student.features.device)
        same_image, shares = images[:, None] == images, row_shares(nodes_per_image).to(images.device)
        student_scores, student_nodes = self(student.features, same_image)
        _, teacher_nodes = self(teacher.features, same_image)
        related = related_pairs(student_scores.detach(), same_image)
        anchors, partners = self.anchor_head(student.features), self.partner_head(student.features)
        distilled = (
            distillation(teacher.logits, student.logits)
            + distillation(student.logits, classifiers[0](student_nodes))
            + distillation(teacher.logits, classifiers[1](teacher_nodes))
        )
        return {
            "graph_distillation": self.settings.distillation * (shares @ distilled),
            "graph_contrast": self.settings.contrast * (shares @ contrast(anchors, partners, related, same_image)),
        }

    @torch.no_grad()
    def matrices(self, nodes: Tensor) -> dict[str, list[list[float]]]:
        """How one image's nodes relate: by their features alone, by the learnt edges, and as positive pairs."""
        together = nodes.new_ones(len(nodes), len(nodes), dtype=torch.bool)
        scores, _ = self(nodes, together)
        found = {
            "similarity": F.normalize(nodes) @ F.normalize(nodes).T,
            "edges": edges(scores, together),
            "related": related_pairs(scores, together),
        }
        return {name: matrix.double().nan_to_num().round(decimals=4).tolist() for name, matrix in found.items()}

    def forward(self, nodes: Tensor, same_image: Tensor) -> tuple[Tensor, Tensor]:
        """(R, R) relation scores, and the (R, D) nodes after they have passed along the edges."""
        scores = self.query(nodes) @ self.key(nodes).T
        weights = edges(scores, same_image)
        for layer in self.convolutions:
            nodes = layer(weights @ nodes).relu()
        return scores, nodes


def edges(scores: Tensor, same_image: Tensor) -> Tensor:
    strength = scores.square() * same_image
    return strength / strength.sum(1, keepdim=True).clamp(min=EPSILON)


def related_pairs(scores: Tensor, same_image: Tensor) -> Tensor:
    """Each node's positives: itself, and those in the upper half of its range of scores."""
    lowest = scores.where(same_image, torch.inf).amin(1, keepdim=True)
    highest = scores.where(same_image, -torch.inf).amax(1, keepdim=True)
    related = (scores - lowest) / (highest - lowest + EPSILON) > RELATED_ABOVE
    return (related & same_image).fill_diagonal_(True)


def distillation(target_logits: Tensor, logits: Tensor) -> Tensor:
    """Each node's KL divergence from a fixed target."""
    wanted = target_logits.detach().log_softmax(1)
    return (wanted.exp() * (wanted - logits.log_softmax(1))).sum(1)


def contrast(anchors: Tensor, partners: Tensor, related: Tensor, same_image: Tensor) -> Tensor:
    similarity = F.normalize(anchors) @ F.normalize(partners).T / TEMPERATURE
    log_chance = similarity.where(same_image, -torch.inf).log_softmax(1)
    return -log_chance.where(related, 0).sum(1) / related.sum(1)


def _projection_head(width: int, inner: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, inner), nn.ReLU(), nn.Linear(inner, inner))

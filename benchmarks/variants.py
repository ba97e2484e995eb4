"""The recipes that the benchmarks compare, and models that the gate should refuse."""

from dataclasses import replace

import torch

from edge_sfda.adaptation.recipes import DEFAULT, PAPER, RECIPES
from edge_sfda.methods.views import PLAIN
from edge_sfda.models.model import Model

ABLATIONS = {
    "no-graph": replace(DEFAULT, graph=None),
    "paper-graph-weights": replace(DEFAULT, graph=PAPER.graph),
    "no-norms": replace(DEFAULT, gating=replace(DEFAULT.gating, teacher_norm_depths=())),
    "no-voting": replace(DEFAULT, labelling=replace(DEFAULT.labelling, views=(PLAIN,), first_views=1, votes=1)),
    "no-unsure": replace(DEFAULT, labelling=replace(DEFAULT.labelling, unsure_above=DEFAULT.labelling.threshold)),
    "no-mosaic": replace(DEFAULT, mosaic=None),
    "no-masking": replace(DEFAULT, disturbance="light"),
    "heads-trained": replace(DEFAULT, frozen=("stem",)),
    "no-pull-back": replace(DEFAULT, gating=replace(DEFAULT.gating, pull_back=0.0)),
}
VARIANTS = RECIPES | ABLATIONS


def ruined_models(source: Model) -> dict[str, Model]:
    rng = torch.Generator().manual_seed(0)

    def shifted(layer: str, rows: int | slice, amount: float) -> Model:
        key = f"roi_heads.box_predictor.{layer}.bias"
        bias = source.weights[key].float().clone()
        bias[rows] += amount
        return replace(source, weights=source.weights | {key: bias})

    shaken = {
        key: value.float() * (1 + 0.15 * torch.randn(value.shape, generator=rng)).to(value.device)
        for key, value in source.weights.items()
        if value.dim() == 4
    }
    return {
        "noisy weights": replace(source, weights=source.weights | shaken),
        "timid": shifted("cls_score", 0, 5.0),
        "rash": shifted("cls_score", 0, -4.0),
        "a class lost": shifted("cls_score", 1, -20.0),
        "boxes displaced": shifted("bbox_pred", slice(1, None, 4), 3.0),
    }

"""The recipes that the benchmarks compare."""

from dataclasses import replace

from edge_sfda.adaptation.recipes import DEFAULT, PAPER, RECIPES
from edge_sfda.methods.views import PLAIN

ABLATIONS = {
    "no-graph": replace(DEFAULT, graph=None),
    "paper-graph-weights": replace(DEFAULT, graph=PAPER.graph),
    "no-norms": replace(DEFAULT, gating=replace(DEFAULT.gating, teacher_norm_depths=())),
    "no-voting": replace(DEFAULT, labelling=replace(DEFAULT.labelling, views=(PLAIN,), first_views=1, votes=1)),
    "no-unsure": replace(DEFAULT, labelling=replace(DEFAULT.labelling, unsure_above=DEFAULT.labelling.threshold)),
    "no-mosaic": replace(DEFAULT, mosaic=None),
    "no-masking": replace(DEFAULT, disturbance="light"),
    "heads-trained": replace(DEFAULT, frozen=("stem",)),
    "no-anchoring": replace(DEFAULT, gating=replace(DEFAULT.gating, anchoring=0.0)),
    "no-pull-back": replace(DEFAULT, gating=replace(DEFAULT.gating, pull_back=0.0)),
}
VARIANTS = RECIPES | ABLATIONS

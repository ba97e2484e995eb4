from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from edge_sfda.methods.confidence import measured_scale, rescaled
from edge_sfda.models.spec import ScoreScale
from helpers import detections

UNKNOWN = SimpleNamespace(usual_scale=None)


def test_a_timid_models_best_boxes_become_sure():
    scale = measured_scale(UNKNOWN, [0.1] * 18 + [0.76] * 3)
    found = rescaled(detections([0, 0, 9, 9, 0.76, 1], [0, 0, 9, 9, 0.1, 1], [0, 0, 9, 9, 0.005, 1]), scale)
    # Odds of 19 over 19/6, so all odds grow sixfold: 1/9 becomes 2/3, and 1/199 stays too faint.
    assert found.scores.tolist() == pytest.approx([0.95, 0.4])


def test_noise_never_becomes_sure():
    assert measured_scale(UNKNOWN, [0.03] * 20)(torch.tensor(0.03)) < 0.35
    assert measured_scale(UNKNOWN, [0.0] * 20)(torch.tensor(0.01)) < 0.15


def test_a_stated_scale_is_not_measured_again():
    assert measured_scale(SimpleNamespace(usual_scale=ScoreScale(2.0)), [0.3] * 20) == ScoreScale()


@given(st.floats(-0.5, 1.5))
def test_raising_every_score_changes_no_confidence(shift):
    scores = torch.linspace(0.05, 0.85, 21)
    raised = (scores.logit() + shift).sigmoid()
    confidences = [measured_scale(UNKNOWN, each.tolist())(each) for each in (scores, raised)]
    torch.testing.assert_close(*confidences, atol=1e-4, rtol=0)

from unittest.mock import patch

import pytest
import torch
from sklearn.isotonic import IsotonicRegression
from torch.testing import assert_close

import d2r
from d2r.rankers.net.recalibration import Recalibration

GRID = torch.linspace(0, 1, 1001)


def fitted(count, chance, weight=1.0):
    scores, draws = torch.rand(2, count, generator=torch.Generator().manual_seed(0))
    right, recalibration = draws < chance(scores), Recalibration()
    recalibration.fit(scores, right, torch.full((count,), weight, dtype=torch.float64))
    return recalibration, scores, right


def test_with_many_boxes_it_agrees_with_isotonic_regression():
    recalibration, scores, right = fitted(200_000, lambda score: (score + score**3) / 2)
    reference = IsotonicRegression(out_of_bounds="clip").fit(scores, right).predict(GRID)
    assert (recalibration(GRID) - torch.from_numpy(reference)).abs().max() < 0.03


@pytest.mark.parametrize(("count", "weight", "most"), [(0, 1, 1e-6), (1000, 0, 1e-6), (20, 1, 0.05)])
def test_with_little_evidence_it_stays_near_the_identity(count, weight, most):
    assert (fitted(count, torch.square, weight)[0](GRID) - GRID).abs().max() < most


def test_it_keeps_the_order_and_the_range_whatever_the_outcomes():
    mapped = fitted(10_000, lambda score: 1 - score)[0](GRID)
    assert (mapped.diff() > 0).all() and mapped[0] == 0 and 0.999 < mapped[-1] <= 1


def test_a_fit_recalibrates_its_scores_and_its_thresholds_alike():
    found, truth = d2r.simulate(100)
    fuser = d2r.fit(found, truth, progress=False)
    with patch.object(Recalibration, "fit"):
        plain = d2r.fit(found, truth, progress=False)
    mapping, scores = fuser.stages[-1].recalibration, plain(found).scores
    assert (mapping(scores) - scores).abs().max() > 0.01
    assert_close(fuser(found).scores, mapping(scores))
    assert_close(fuser.operating_points.scores[0], mapping(plain.operating_points.scores[0]))

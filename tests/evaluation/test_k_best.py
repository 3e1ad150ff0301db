import pytest
import torch

import d2r
from d2r.evaluation.k_best import in_truth_order, k_best, recall_against_k


def test_k_best_recall_and_truth_order_on_a_known_scene():
    shared = {"images": d2r.Images([1, 2]), "classes": d2r.Classes({1: "cat"})}
    near, exact, far = [0.0, 0, 10, 8], [0.0, 0, 10, 10], [50.0, 50, 60, 60]
    ones = torch.ones(4, dtype=torch.int64)
    truth = d2r.GroundTruth(
        boxes=torch.tensor([exact] * 2), labels=ones[:2], image=torch.arange(2), crowd=ones[:2] == 0, **shared
    )
    found = d2r.Detections(
        boxes=torch.tensor([near, far, far, exact]),
        scores=torch.tensor([-0.5, 2, 1, 0.1]),
        labels=ones,
        image=torch.tensor([0, 0, 0, 1]),
        **shared,
    )
    assert k_best(found, 1).scores.tolist() == pytest.approx([2, 0.1])
    assert recall_against_k(found, truth, [1, 2, 3]) == {1: 0.5, 2: 0.5, 3: 1}
    assert in_truth_order(found, truth).scores.tolist() == pytest.approx([0.8, 0, 0, 1])
    with pytest.raises(d2r.InputError, match="k must be"):
        k_best(found, 0)

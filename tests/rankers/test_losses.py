import math
from dataclasses import replace
from itertools import product

import pytest
import torch

from d2r.errors import InputError
from d2r.rankers import losses
from d2r.rankers.pairs import ap_change, graded_pairs, swap_pairs
from d2r.rankers.targets import Targets


def scene(rows, seed=0, device="cpu", partners=1000):
    random = torch.Generator().manual_seed(seed)
    overlap = (torch.rand(rows, generator=random) * 1.6 - 0.6).relu().round(decimals=1)
    outcomes = (overlap[:, None] > torch.tensor([0.5, 0.75])).to(torch.int8)
    outcomes[torch.rand(rows, generator=random) < 0.1] = -1
    lists = torch.randint(2, (rows,), generator=random)
    scores = torch.randn(rows, generator=random, dtype=torch.float64) + overlap
    columns = (overlap, outcomes, lists, torch.tensor([rows, rows + 7]))
    return scores.to(device), Targets(*(column.to(device) for column in columns), partners=partners)


def average_precision(labels, objects):
    return sum(sum(labels[:rank]) / rank for rank, true in enumerate(labels, 1) if true) / objects


def swapped(labels, a, b):
    labels = list(labels)
    labels[a], labels[b] = labels[b], labels[a]
    return labels


def test_change_in_ap_equals_swapping_and_recomputing(device):
    true = torch.rand(30, generator=torch.Generator().manual_seed(1)) < 0.4
    lists, objects = torch.tensor([0] * 12 + [1] * 18), torch.tensor([9, 14])
    pairs = [(a, b) for a, b in product(range(30), repeat=2) if lists[a] == lists[b]]
    expected = []
    for a, b in pairs:
        own = slice(0, 12) if a < 12 else slice(12, 30)
        before, after = true.tolist()[own], swapped(true.tolist(), a, b)[own]
        count = int(objects[lists[a]])
        expected.append(average_precision(after, count) - average_precision(before, count))
    columns = (true, lists, *torch.tensor(pairs).T, objects)
    assert ap_change(*(column.to(device) for column in columns)).tolist() == pytest.approx(expected)


def test_lambdarank_equals_the_sum_over_all_pairs_and_thresholds(device):
    scores, targets = scene(40, device=device)
    s, expected = scores.tolist(), 0.0
    for level, label in product(range(2), range(2)):
        rows = [i for i in range(40) if targets.lists[i] == label and targets.outcomes[i, level] >= 0]
        rows.sort(key=lambda i: -s[i])
        true, count = targets.outcomes[rows, level].tolist(), int(targets.objects[label])
        for a, b in product(range(len(rows)), repeat=2):
            if true[a] > true[b]:
                change = average_precision(swapped(true, a, b), count) - average_precision(true, count)
                expected += abs(change) / 2 * math.log1p(math.exp(s[rows[b]] - s[rows[a]]))
    assert losses.lambdarank(scores, targets).sum().item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("loss", "cost"),
    [(losses.ranksvm, lambda d: max(0, 1 + d)), (losses.ranknet, lambda d: math.log1p(math.exp(d)))],
)
def test_overlap_losses_equal_the_sum_over_all_pairs(loss, cost, device):
    scores, targets = scene(40, device=device)
    s, overlap, expected = scores.tolist(), targets.overlap.tolist(), 0.0
    for label in range(2):
        rows = [i for i in range(40) if targets.lists[i] == label and targets.outcomes[i, 0] >= 0]
        expected += sum(cost(s[i] - s[j]) for i in rows for j in rows if overlap[j] > overlap[i]) / len(rows)
    assert loss(scores, targets).sum().item() == pytest.approx(expected, rel=1e-5)


def test_pointwise_losses_by_hand():
    outcomes = torch.tensor([[1], [0], [-1]], dtype=torch.int8)
    targets = Targets(torch.tensor([0.9, 0.45, 0.8]), outcomes, torch.zeros(3).long(), torch.tensor([1]))
    scores = torch.tensor([0.25, 0.5, -9.0])
    assert losses.hinge(scores, targets).tolist() == [0.75, 1.5, 0]
    expected = [math.log1p(math.exp(-0.25)), math.log1p(math.exp(0.5)), 0]
    assert losses.logistic(scores, targets).tolist() == pytest.approx(expected)
    assert losses.squared_epsilon_insensitive(scores, targets).tolist() == pytest.approx([0.55**2, 0, 0])


def test_lambdas_are_the_derivatives_of_lambdarank():
    scores, targets = scene(60, partners=4)
    gradient, hessian = losses.lambdas(scores, targets)

    def total(values):
        return losses.lambdarank(values, targets).sum()

    torch.testing.assert_close(gradient, torch.autograd.functional.jacobian(total, scores))
    torch.testing.assert_close(hessian, torch.autograd.functional.hessian(total, scores).diag())


@pytest.mark.parametrize("loss", [losses.ranksvm, losses.lambdarank])
def test_sampling_is_unbiased(loss):
    scores, targets = scene(400)
    sampled = [loss(scores, replace(targets, partners=6, seed=seed)).sum() for seed in range(40)]
    assert torch.stack(sampled).std() > 0
    assert torch.stack(sampled).mean().item() == pytest.approx(loss(scores, targets).sum().item(), rel=0.02)


def test_a_long_list_gets_few_pairs_and_two_misses_make_none():
    scores, targets = scene(50_000)
    pairs = graded_pairs(targets.overlap, targets.lists, partners=4)
    assert len(pairs.better) <= 4 * 50_000
    assert (targets.overlap[pairs.better] > targets.overlap[pairs.worse]).all()
    assert (targets.lists[pairs.better] == targets.lists[pairs.worse]).all()
    assert len(swap_pairs(scores, targets.outcomes, targets.lists, targets.objects, 4).better) <= 8 * 50_000
    assert not len(graded_pairs(torch.zeros(9), torch.zeros(9).long()).better)


@pytest.mark.parametrize("name", losses.LOSSES)
def test_no_rows(name):
    assert losses.loss_named(name)(*scene(0)).shape == (0,)


def test_unknown_loss():
    with pytest.raises(InputError, match="unknown loss 'huber'"):
        losses.loss_named("huber")

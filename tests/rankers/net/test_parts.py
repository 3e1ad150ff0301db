from dataclasses import replace

import pytest
import torch
from pytorch_lightning import Trainer
from torch.nn.functional import binary_cross_entropy_with_logits
from torchvision.ops import box_iou

import d2r
from d2r.rankers.net.losses import outcome_loss
from d2r.rankers.net.model import IOU_KNOTS, Network
from d2r.rankers.net.neighbours import MAX_DETECTORS, Neighbours, dense_search, sparse_search
from d2r.rankers.net.stage import WEIGHTS
from d2r.rankers.net.statistics import STATISTICS, detector_statistics, known_classes
from d2r.training.pretraining.episodes import Task
from d2r.training.pretraining.module import Pretraining


def pool_of(found):
    pool = d2r.fit(found, method="nms", progress=False).pool(found)[0]
    return pool.with_(scores=pool.scores.clamp(0.01, 1))


def test_the_weights_are_small():
    assert WEIGHTS.stat().st_size < 500_000


def test_neighbours_equal_those_of_a_full_matrix():
    pool = pool_of(d2r.simulate(12, classes=3, objects=10, size=200, seed=2)[0])
    pool = pool.with_(scores=torch.rand(len(pool), generator=torch.Generator().manual_seed(0)))
    overlap = box_iou(pool.boxes, pool.boxes).fill_diagonal_(0) * (pool.image[:, None] == pool.image)
    other_class = pool.labels[:, None] != pool.labels
    preference = torch.where(
        other_class, 0.03, 1 + 7 * ((pool.scores > pool.scores[:, None]) & (overlap > 0.5))
    )
    strength = pool.scores * overlap**3 * (overlap > 0.2) * preference
    neighbours = Neighbours(pool)
    index, mask = neighbours.rows, neighbours.mask
    for slot, offered in enumerate([*(pool.source == source for source in range(3)), other_class]):
        top, rows = (strength * offered).max(1)
        assert (top > 0).sum() > 50
        assert torch.equal(mask[slot], (top > 0).float())
        assert torch.equal(index[slot], torch.where(top > 0, rows, torch.arange(len(pool))))


@pytest.mark.parametrize("detectors", [1, 3, 12])
def test_the_dense_and_the_sparse_search_agree(detectors):
    pool = pool_of(d2r.simulate(6, detectors=detectors, classes=2, objects=25, size=200, seed=detectors)[0])
    pool = pool.with_(boxes=(pool.boxes / 4).round(), scores=(4 * pool.scores).ceil() / 4)  # many ties
    for image in range(pool.image_count):
        one = pool.on_images(torch.tensor([image]))
        assert dense_search(one)[0].count_nonzero() > 5
        torch.testing.assert_close(dense_search(one), sparse_search(one), rtol=0, atol=0)


def test_many_detectors_share_few_slots_and_keep_their_vote():
    def top_score(count, silent=0):
        found = {
            "boxes": torch.tensor([[0.0, 0, 50, 50]]),
            "scores": torch.tensor([0.6]),
            "labels": torch.tensor([1]),
        }
        results = {f"{k}": [found if k >= silent else torch.zeros(0, 6)] for k in range(count)}
        return d2r.fuse(results)[0]["scores"][0].item()

    assert len(Neighbours(pool_of(d2r.simulate(3, detectors=20)[0])).rows) == MAX_DETECTORS + 1
    assert top_score(40) == pytest.approx(top_score(8), abs=0.1)
    assert top_score(40, silent=28) < top_score(40) - 0.15


def test_statistics_show_the_loose_the_blind_and_the_twin():
    found = d2r.simulate(300, detectors=4, classes=1)[0]
    keen, half = found["keen"], found["sharp-2"].take(found["sharp-2"].boxes[:, 0] < 280)
    twin = replace(found["sharp"], boxes=found["sharp"].boxes + 0.1)
    pool = pool_of({"a": found["sharp"], "b": twin, "c": keen, "d": half})
    table = dict(
        zip(STATISTICS, detector_statistics(pool, torch.ones(4, 1, dtype=torch.bool)).T, strict=True)
    )
    assert table["misplacement"].argmax() == 2
    assert table["recall"].argmin() == 3
    assert table["misplacement from its nearest"][:2].max() < table["misplacement from its nearest"][2:].min()


def test_a_detector_lacks_a_class_only_on_evidence():
    seen = torch.tensor([[True, True], [True, False]])
    for images, expected in ((1, True), (50, False)):
        pool = pool_of(d2r.simulate(images, detectors=2, classes=2, objects=2, clutter=3)[0])
        assert known_classes(pool, seen)[1, 1] == expected


def test_the_outcome_loss_is_cross_entropy_and_its_ranking_part_ignores_a_shift():
    random = torch.Generator().manual_seed(0)
    logits = torch.randn(len(IOU_KNOTS), 4000, generator=random)
    outcomes = logits.sigmoid().bernoulli(generator=random).to(torch.int8)
    expected = binary_cross_entropy_with_logits(logits[:, 1:], outcomes[:, 1:].float(), reduction="sum")
    outcomes[:, 0] = -1
    torch.testing.assert_close(outcome_loss(logits, outcomes), 2 * expected / len(logits))
    assert outcome_loss(logits + 1, outcomes) > 1.1 * outcome_loss(logits, outcomes)
    shifted, plain = (outcome_loss(values, outcomes, 1.0).item() for values in (logits + 1, logits))
    assert shifted == pytest.approx(plain, rel=1e-3)


def test_the_score_keeps_the_order_of_the_ranking():
    ranking = torch.linspace(0.001, 0.99, 500)
    assert (Network().probability(ranking, torch.ones(500), torch.ones(2), 0.0).diff() > 0).all()


def test_pretraining_lowers_the_loss():
    torch.manual_seed(0)
    module = Pretraining([Task.of(*d2r.simulate(200), 1.0)])
    batches = [batch for batch, _ in zip(module.train_dataloader(), range(10), strict=False)]

    def loss():
        torch.manual_seed(1)
        return sum(module.training_step(batch, 0).item() for batch in batches)

    before = loss()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(accelerator="cpu", max_steps=60, **quiet).fit(module)
    assert loss() < 0.95 * before

import copy
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import d2r
from d2r.pipeline.stage import Stage
from d2r.pipeline.suppress import Suppress


@pytest.fixture(scope="module")
def unseen():
    """More images of the detectors that ``fitted`` learned."""
    return d2r.simulate(1000, seed=5)


def delivered(fuser, unseen, point, iou=None):
    found, truth = unseen
    return d2r.evaluate(fuser(found, min_score=point.min_score, iou=iou), truth, iou=iou or 0.5, threshold=0)


@pytest.mark.parametrize(
    "target", [{"precision": 0.9}, {"recall": 0.7}, {"beta": 2}, {"precision": 0.8, "iou": 0.75}], ids=str
)
def test_a_threshold_keeps_its_promise_on_unseen_images(fitted, unseen, target):
    point = fitted.threshold(**target)
    result = delivered(fitted, unseen, point, target.get("iou"))
    for name in ("precision", "recall"):
        low, high = getattr(point, f"{name}_interval")
        assert low <= result[name] <= high < low + 0.15
        assert 0 <= getattr(point, name) - target.get(name, getattr(point, name)) + 1e-6 < 0.02
    assert not point.caveat


def test_the_default_cut_is_near_the_best_f1_and_beta_favours_recall(fitted, unseen):
    best = d2r.evaluate(fitted(unseen[0]), unseen[1]).F1
    assert best - 0.01 < delivered(fitted, unseen, fitted.threshold()).F1
    recalls = [fitted.threshold(beta=beta).recall for beta in (0.3, 1, 3)]
    assert recalls[0] < recalls[1] < recalls[2]


def test_a_point_unpacks_as_three_numbers(fitted):
    point = fitted.threshold(0.8, 0.75)
    assert tuple(point) == point[:] == (point.min_score, point.precision, point.recall)


def grid(hits, labels=None, repeats=1):
    """One detector with an (I, K) grid of boxes. Scores fall along K; boxes are right where ``hits``."""
    images, boxes = hits.shape
    scores = (
        torch.linspace(0.95, 0.05, boxes) + torch.rand(images, 1, generator=seeded()) * 0.9 / boxes - 0.04
    )
    scores, hits = (each.repeat_interleave(repeats, 1) for each in (scores.clamp(0.001, 1), hits))
    left = 20.0 * torch.arange(boxes * repeats)[:, None]
    corners = left * torch.tensor([1, 0, 1, 0]) + torch.tensor([0, 0, 10, 10])
    labels = torch.ones_like(hits, dtype=torch.int64) if labels is None else labels.expand_as(hits)
    results = [{"boxes": corners, "scores": s, "labels": c} for s, c in zip(scores, labels, strict=True)]
    targets = [{"boxes": corners[hit], "labels": c[hit]} for hit, c in zip(hits, labels, strict=True)]
    return {"a": d2r.Detections.from_list(results)}, d2r.GroundTruth.from_list(targets)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def chance(images, seed=1):
    return torch.rand(images, 10, generator=seeded(seed)) < torch.linspace(1, 0.1, 10)


def plain_fit(data, stages=None, **options):
    return d2r.fit(*data, stages or [Suppress()], progress=False, **options)


def test_all_labelled_images_count_and_the_figures_are_the_evaluator_s():
    found, truth = data = grid(chance(100))
    fuser = plain_fit(data)
    point = fuser.threshold(0.8)
    result = d2r.evaluate(fuser(found), truth, threshold=point.min_score)
    assert (point.precision, point.recall) == pytest.approx((result.precision, result.recall), abs=1e-6)
    assert "on 100 labelled images" in fuser.summary()


def width(point):
    return point.precision_interval[1] - point.precision_interval[0]


def test_images_and_groups_are_the_independent_units():
    hits = chance(100)
    point = plain_fit(grid(hits)).threshold(0.8)
    kept = point.recall * int(hits.sum()) / point.precision
    assert width(point) == pytest.approx(2 * 1.96 * math.sqrt(0.8 * 0.2 / kept), rel=0.15)
    assert width(plain_fit(grid(hits, repeats=4)).threshold(0.8)) > 0.8 * width(point)
    videos = grid(hits.repeat_interleave(4, 0))
    grouped = plain_fit(videos, groups={image: image // 4 for image in range(400)})
    assert width(grouped.threshold(0.8)) > 0.8 * width(point) > 1.2 * width(plain_fit(videos).threshold(0.8))


class Memorises(Stage):
    """Knows each box of its fit images by its score, and moves the right ones to the top."""

    def fit(self, pool, held_out):
        self.register_buffer("right", pool.scores[pool.outcomes(d2r.Protocol.named("voc07"))[:, 0] == 1])

    def forward(self, pool):
        return pool.with_(scores=(pool.scores + torch.isin(pool.scores, self.right)) / 2)


def test_no_image_s_labels_reach_the_model_that_is_measured_on_it():
    found, truth = data = grid(chance(100))
    fuser = plain_fit(data, [Memorises()])
    assert d2r.evaluate(fuser(found), truth).F1 > 0.9
    honest = plain_fit(data).threshold(recall=0.8).precision
    assert fuser.threshold(recall=0.8).precision == pytest.approx(honest, abs=0.04)


def test_by_class_each_common_class_reaches_the_target_and_a_rare_one_stays_near_the_common_cut():
    def scene(images, seed):
        labels = torch.arange(images)[:, None] % 2 + 1
        labels[0] = 3
        hits = chance(images, seed) & ((labels == 1) | chance(images, seed + 1))
        hits[0] = torch.arange(10) == 0
        return grid(hits, labels)

    fuser, (found, truth) = plain_fit(scene(800, 1)), scene(1500, 3)
    common, point = fuser.threshold(0.8), fuser.threshold(0.8, per_class=True)
    cuts = point.min_score
    assert cuts[2] > cuts[None] == common.min_score > cuts[1]
    assert cuts[3] == pytest.approx(common.min_score, abs=0.1)  # alone, its one image would ask for 0.9

    def precisions(min_score):
        kept = fuser(found, min_score=min_score)
        parts = [(kept.take(kept.labels == c), truth.take(truth.labels == c)) for c in (1, 2)]
        return [d2r.evaluate(*part, threshold=0).precision for part in parts]

    assert precisions(cuts) == pytest.approx([0.8, 0.8], abs=0.03) != precisions(common.min_score)
    assert point.precision == pytest.approx(0.8, abs=0.02)


def test_too_few_labels_are_told(caplog):
    fuser = plain_fit(grid(chance(8)))
    assert "too few labels" in fuser.threshold(0.8).caveat and "too few labels" in caplog.text
    assert "too few labels" in fuser.summary()
    assert width(plain_fit(grid(chance(3))).threshold(0.8)) == pytest.approx(1)


def test_without_labels_the_figures_are_sums_of_scores_and_say_so(caplog):
    found, _ = grid(chance(50))
    fuser = d2r.fit(found, method="nms")
    point, scores = fuser.threshold(0.8), fuser(found).scores
    kept = scores[scores >= point.min_score]
    assert point[1:] == pytest.approx((float(kept.mean()), float(kept.sum() / scores.sum())), abs=1e-4)
    assert point.precision_interval is None and "estimated from the scores" in caplog.text
    with pytest.raises(d2r.InputError, match=r"no thresholds at IoU 0\.75"):
        fuser.threshold(0.8, 0.75)


def test_a_saved_fuser_keeps_everything(fitted, tmp_path):
    fitted.save(tmp_path / "fuser.d2r")
    for other in (d2r.Fuser.load(tmp_path / "fuser.d2r"), copy.deepcopy(fitted).half()):
        assert other.threshold(recall=0.6, per_class=True) == fitted.threshold(recall=0.6, per_class=True)


def test_a_format_1_fuser_keeps_its_thresholds():
    from safetensors.torch import load_file

    path = Path(__file__).parents[1] / "saved/format-1/net.d2r"
    tables = [load_file(path)[f"operating_points.{name}"][0] for name in ("scores", "precision", "recall")]
    fuser, last = d2r.Fuser.load(path), (tables[1] >= 0.8).nonzero()[-1, 0]
    assert tuple(fuser.threshold(0.8)) == tuple(float(table[last]) for table in tables)
    assert fuser.threshold(beta=2).recall >= fuser.threshold(beta=1).recall > 0.3
    with pytest.raises(d2r.InputError, match="fit it again"):
        fuser.threshold(0.8, per_class=True)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"precision": 90}, "at most 1"),
        ({"recall": math.nan}, "at most 1"),
        ({"beta": 0}, "beta must be above 0"),
        ({"precision": 0.9, "recall": 0.9}, "one of"),
        ({"precision": 0.9, "iou": 0.33}, "iou=0.33"),
        ({"recall": 1, "iou": 0.95}, "no threshold reached recall 1"),
    ],
)
def test_a_target_that_cannot_be_met_is_named(fitted, target, message):
    with pytest.raises(d2r.InputError, match=message):
        fitted.threshold(**target)


def test_scores_that_are_no_probabilities_give_no_estimate():
    found, truth = grid(chance(20))
    fuser = plain_fit(({"a": replace(found["a"], scores=found["a"].scores / 2)}, truth), hold_out=0)
    with pytest.raises(d2r.InputError, match="without held-out"):
        fuser.threshold(0.5)

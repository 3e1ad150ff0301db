from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import d2r
from d2r.fusion.replicates import joined_shards, merge


def test_equal_replicates_give_the_result_of_one(fitted, results):
    merged = fitted(results | {"keen": [results["keen"]] * 3, "sharp": [results["sharp"]] * 3})
    assert all(result.pop("replicate").eq(0).all() for result in merged)
    assert_close(merged, fitted(results))


def test_merging_averages_and_counts_a_missing_box_as_zero():
    def columns(boxes, scores, labels):
        rows = torch.arange(len(scores))
        listed = {"boxes": boxes, "scores": scores, "labels": labels}
        return {name: torch.tensor(values) for name, values in listed.items()} | {
            "image": 0 * rows,
            "index": rows,
        }

    first = columns([[0.0, 0, 10, 10], [50, 50, 60, 60]], [0.2, 0.5], [1, 1])
    second = columns([[50.0, 50, 60, 60], [0, 0, 10, 14]], [0.4, 0.6], [2, 1])
    merged = merge([first, second], refine=True)
    assert_close(merged["boxes"], torch.tensor([[0.0, 0, 10, 13], [50, 50, 60, 60], [50, 50, 60, 60]]))
    assert_close(merged["scores"], torch.tensor([0.4, 0.25, 0.2]))
    assert (merged["replicate"].tolist(), merged["index"].tolist()) == ([1, 0, 1], [1, 1, 0])
    assert merge([first, second], refine=False)["boxes"][0].tolist() == [0, 0, 10, 14]


def test_noisy_replicates_together_beat_one(fitted):
    found, truth = d2r.simulate(150, seed=4)
    random = torch.Generator().manual_seed(0)
    runs = {
        name: [replace(t, boxes=t.boxes + 3 * torch.randn(len(t), 4, generator=random)) for _ in range(4)]
        for name, t in found.items()
    }
    one = fitted({name: tables[0] for name, tables in runs.items()})
    merged, alone = d2r.evaluate(fitted(runs), truth), d2r.evaluate(one, truth)
    assert merged.mAP > alone.mAP + 0.02 and merged.AP50 > alone.AP50 - 0.005


def test_disjoint_tables_are_shards(fitted, simulated):
    found, truth = simulated
    shards = {name: [t.subset(range(1, 61)), t.subset(range(61, 121))] for name, t in found.items()}
    assert_close(fitted(shards).columns(), fitted(found).columns())
    fits = [d2r.fit(given, truth, "naive1", progress=False).state_dict() for given in (shards, found)]
    assert_close(*fits)
    with pytest.raises(d2r.InputError, match="both have boxes on image"):
        d2r.fit(found | {"keen": [found["keen"]] * 2}, truth)


def test_shards_keep_their_further_columns_and_all_the_images_that_they_cover(simulated):
    table = simulated[0]["keen"]
    table = replace(table, extras={"track": torch.arange(len(table))})
    whole = joined_shards("keen", [table.subset(ids).covering(ids) for ids in (range(1, 61), range(61, 121))])
    assert whole.covers.ids == list(range(1, 121))
    assert_close(whole.columns(), table.columns())


def test_shards_with_unlike_masks_are_refused_by_name(simulated):
    parts = [simulated[0]["keen"].subset([image]) for image in (1, 2)]
    parts = [replace(p, extras={"masks": torch.zeros(len(p), side)}) for side, p in enumerate(parts, 1)]
    with pytest.raises(d2r.InputError, match="masks"):
        joined_shards("keen", parts)


def test_replicate_counts_must_agree(fitted, results):
    with pytest.raises(d2r.InputError, match="same number"):
        fitted(results | {"keen": [results["keen"]] * 2, "sharp": [results["sharp"]] * 3})

from dataclasses import replace

import pytest

import d2r
from d2r.fusion.drift import DriftWatch, check_drift
from d2r.ops.groups import rank_in_group


@pytest.fixture(scope="module")
def later():
    return d2r.simulate(200, seed=7)[0]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("sharp", lambda t: replace(t, scores=100 * t.scores), "scores run from"),
        ("sharp", lambda t: replace(t, scores=t.scores.logit()), "scores run from"),
        ("shifted", lambda t: replace(t, scores=t.scores.sigmoid()), "scores run from"),
        ("sharp", lambda t: t.take(t.scores > 0.25), "cut at a score of 0.25"),
        ("sharp", lambda t: replace(t, boxes=t.boxes / 640), "coordinates are 0.001"),
        ("sharp", lambda t: replace(t, boxes=t.boxes / 2), "coordinates .* unlike the other sources"),
        (
            "sharp",
            lambda t: replace(t, boxes=t.boxes - t.boxes.roll(2, 1) * t.boxes.new([0, 0, 1, 1])),
            ".*inverted",
        ),
    ],
)
def test_plain_drift_is_refused_in_a_file_but_not_in_a_few_images(fitted, later, name, change, message):
    changed = change(later[name])
    with pytest.raises(d2r.InputError, match=f"^{name}: {message}"):
        check_drift(fitted.layout, {"keen": later["keen"], name: changed})
    check_drift(fitted.layout, later | {name: changed.subset(range(5))})


def test_other_scenes_are_no_reason_to_refuse(fitted, later):
    busy = d2r.simulate(60, objects=40, seed=8)[0]
    capped = {name: t.take(rank_in_group(t.scores, t.image) < 15) for name, t in busy.items()}
    larger = {name: replace(t, boxes=4 * t.boxes) for name, t in later.items()}
    for found in (
        later,
        busy,
        capped,
        larger,
        d2r.simulate(200, objects=0.1, seed=8)[0],
        later | {"keen": None},
    ):
        assert check_drift(fitted.layout, found) is None


def test_a_stream_is_judged_as_a_whole(fitted, later):
    watch, cut = DriftWatch(fitted.layout), later["sharp"].take(later["sharp"].scores > 0.25)
    for _ in range(100):
        watch.add({"sharp": cut})
    with pytest.raises(d2r.InputError, match="cut at"):
        watch.check()
    watch.add(later)
    watch.check()
    assert sum(map(len, watch.samples[1, 0].rows)) < 41_000 < watch.samples[1, 0].boxes

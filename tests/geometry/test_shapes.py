"""Rotated boxes, 3D boxes and segments against shapely and torchvision."""

import math

import pytest
import shapely
import torch
import torchvision
from shapely import affinity
from torchvision.ops import box_convert, box_iou

from d2r import ops
from d2r.geometry import CUBOID, ROTATED, SEGMENT, SHAPES
from d2r.ops.graph import join

OTHERS = pytest.mark.parametrize("geometry", [ROTATED, CUBOID, SEGMENT], ids=lambda geometry: geometry.name)
ORIENTED = pytest.mark.parametrize("geometry", [ROTATED, CUBOID], ids=lambda geometry: geometry.name)


def scatter(geometry, count, seed=0, field=30.0):
    values = torch.rand(count, 7, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    centre, sides, turns = field * values[:, :3], 1 + 25 * values[:, 3:6] ** 2, 4 * values[:, 6:] - 2
    if geometry == SEGMENT:
        return torch.stack([centre[:, 0], centre[:, 0] + sides[:, 0]], 1)
    if geometry == ROTATED:
        return torch.cat([centre[:, :2], sides[:, :2], 360 * turns], 1)
    return torch.cat([centre * torch.tensor([1, 1, 0.1]), sides, math.tau * turns], 1)


def prism(geometry, box):
    """A shapely footprint, bottom and top."""
    if geometry == SEGMENT:
        return shapely.box(box[0], 0, box[1], 1), 0, 1
    if geometry == ROTATED:
        box = [*box[:2], 0, *box[2:4], 1, -math.radians(box[4])]
    x, y, z, length, width, height, yaw = box
    upright = shapely.box(-length / 2, -width / 2, length / 2, width / 2)
    return (
        affinity.translate(affinity.rotate(upright, yaw, use_radians=True), x, y),
        z - height / 2,
        z + height / 2,
    )


def shapely_iou(geometry, a, b):
    values = []
    for pair in zip(a.tolist(), b.tolist(), strict=True):
        (p, low_p, high_p), (q, low_q, high_q) = (prism(geometry, box) for box in pair)
        shared = p.intersection(q).area * max(min(high_p, high_q) - max(low_p, low_q), 0)
        values.append(shared / (p.area * (high_p - low_p) + q.area * (high_q - low_q) - shared))
    return torch.tensor(values, dtype=torch.float64)


@OTHERS
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 3e-6)])
def test_iou_is_shapelys(geometry, dtype, tolerance):
    a, b = (scatter(geometry, 1000, seed).to(dtype) for seed in (0, 1))
    b[:400] = geometry.decode(0.2 * torch.rand_like(a[:400]) - 0.1, a[:400])
    found, expected = geometry.iou(a, b), shapely_iou(geometry, a, b)
    assert (found - expected).abs().max() < tolerance
    assert (expected == 0).sum() > 100 and not found[expected == 0].any()


@pytest.mark.skipif(torchvision.__version__ < "0.27", reason="has no rotated IoU")
def test_rotated_boxes_are_torchvisions():
    a, b = scatter(ROTATED, 60).float(), scatter(ROTATED, 50, seed=1).float()
    assert ROTATED.iou(a[:, None], b).allclose(box_iou(a, b, fmt="cxcywhr"), atol=1e-4)
    assert ROTATED.corners(a).flatten(1).allclose(box_convert(a, "cxcywhr", "xyxyxyxy"), atol=1e-4)


@ORIENTED
@pytest.mark.parametrize("degrees", [0, 1e-4, 30, 45, 90, 180, -270])
@pytest.mark.parametrize(
    ("sides", "shift", "other_sides", "expected"),
    [
        pytest.param((8, 2), (0, 0), (8, 2), 1, id="identical"),
        pytest.param((8, 2), (8, 0), (8, 2), 0, id="touching ends"),
        pytest.param((8, 2), (8, 2), (8, 2), 0, id="touching corners"),
        pytest.param((8, 2), (4, 0), (8, 2), 1 / 3, id="on one line"),
        pytest.param((8, 2), (1, 0.25), (2, 1), 1 / 8, id="nested"),
        pytest.param((8, 2), (2, 0.5), (4, 1), 1 / 4, id="nested in a corner"),
        pytest.param((1000, 0.1), (0, 0.05), (1000, 0.1), 1 / 3, id="thin"),
        pytest.param((1000, 1e-4), (0, 0), (1000, 1e-4), 1, id="very thin"),
        pytest.param((8e-5, 2e-5), (4e-5, 0), (8e-5, 2e-5), 1 / 3, id="tiny"),
        pytest.param((8, 2), (1e9, 1e8), (8, 2), 0, id="far apart"),
    ],
)
def test_awkward_pairs_in_float32(geometry, degrees, sides, shift, other_sides, expected):
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    centre = cos * shift[0] - sin * shift[1], sin * shift[0] + cos * shift[1]
    pair = torch.tensor(
        [
            [*at, *size, -degrees] if geometry == ROTATED else [*at, 0, *size, 1, math.radians(degrees)]
            for at, size in (((0.0, 0.0), sides), (centre, other_sides))
        ],
        requires_grad=True,
    )
    iou = geometry.iou(pair, pair.flip(0))
    assert iou.tolist() == pytest.approx([expected] * 2, abs=1e-3 if sides[0] > 100 else 1e-6)
    assert iou.max() <= 1 and torch.autograd.grad(iou.sum(), pair)[0].isfinite().all()


@ORIENTED
def test_boxes_far_from_the_origin_keep_their_iou_in_float32(geometry):
    a, b = (scatter(geometry, 200, seed, field=8).float() for seed in (0, 1))
    a[:, :2] += 4e6
    b[:, :2] += 4e6
    assert (geometry.iou(a, b) - shapely_iou(geometry, a, b)).abs().max() < 3e-6


@OTHERS
def test_an_empty_or_inverted_box_overlaps_nothing(geometry):
    boxes = scatter(geometry, 50).float()
    inverted = geometry.decode(-torch.tensor(geometry.outward), boxes)
    for bad in (inverted, torch.zeros_like(boxes)):
        assert not geometry.valid(bad).any() and not geometry.area(bad).any()
        assert not torch.cat(
            [geometry.iou(bad, boxes), geometry.iou(boxes, bad), geometry.iou(bad, bad)]
        ).any()


@OTHERS
def test_iou_has_the_right_gradient(geometry):
    a, b = (scatter(geometry, 12, seed, field=5) for seed in (0, 1))
    if geometry != SEGMENT:
        b[:4, -1] = a[:4, -1]
    assert torch.autograd.gradcheck(geometry.iou, (a.requires_grad_(), b.requires_grad_()))


@OTHERS
@pytest.mark.parametrize(("count", "field", "above"), [(150, 30, 0), (500, 120, 0), (500, 8, 0.4)])
@pytest.mark.parametrize("origin", [0, 1e6])
def test_the_sweep_loses_no_pair(geometry, count, field, above, origin):
    boxes, group = scatter(geometry, count, field=field).float(), torch.arange(count) % 2
    boxes[:, :2] += origin
    expected = (geometry.iou(boxes[:, None], boxes) > above + 1e-6) & (group[:, None] == group)
    within = join(ops.overlaps(boxes, group, above, geometry))
    between = join(ops.overlaps_between(boxes, group, boxes, group, above, geometry))
    for pairs, wanted in ((within, expected.triu(1) | expected.tril(-1)), (between, expected)):
        found = torch.zeros_like(expected).index_put_((pairs.first, pairs.second), torch.tensor(True))
        assert found.sum() == len(pairs.iou) > 50
        assert not (wanted & ~(found | found.T if pairs is within else found)).any()


@pytest.mark.parametrize("geometry", [ROTATED, CUBOID, SEGMENT], ids=list(SHAPES)[1:])
def test_decode_reverses_encode_and_outward_grows_every_side(geometry):
    boxes, anchors = scatter(geometry, 200), scatter(geometry, 200, seed=1)
    assert geometry.iou(geometry.decode(geometry.encode(boxes, anchors), anchors), boxes).min() > 1 - 1e-9
    grown = geometry.decode(0.5 * boxes.new_tensor(geometry.outward), boxes)
    assert geometry.sides(grown).allclose(2 * geometry.sides(boxes))
    assert geometry.coverage(boxes, grown).min() > 1 - 1e-9


@ORIENTED
@pytest.mark.parametrize("quarters", [1, 2, -1, 7])
def test_equivalent_angles_give_one_form_and_the_same_offsets(geometry, quarters):
    boxes, anchors = scatter(geometry, 200), scatter(geometry, 200, seed=1)
    geometry.sides(boxes)[:20] = 3  # squares
    other = geometry.turned(boxes, torch.full((200,), float(quarters), dtype=torch.float64))
    assert shapely_iou(geometry, geometry.canonical(other), boxes).min() > 1 - 1e-9
    assert geometry.canonical(other).allclose(geometry.canonical(boxes))
    assert geometry.encode(other, anchors).allclose(geometry.encode(boxes, anchors))

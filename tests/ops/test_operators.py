import pytest
import torch
import torchvision

import d2r
from d2r import ops
from d2r.geometry.aligned import Aligned
from d2r.ops import graph
from d2r.ops.groups import best_first, rank_in_group

A = [20.0, 20, 60, 60]


def scene(count, side, seed, groups=3, device="cpu"):
    random = torch.Generator().manual_seed(seed)
    corner = (torch.rand(count, 2, generator=random) * side - side / 2).round()
    boxes = torch.cat([corner, corner + (10 + 40 * torch.rand(count, 2, generator=random)).round()], 1)
    scores, group = torch.rand(count, generator=random), torch.randint(groups, (count,), generator=random)
    return boxes.to(device), scores.to(device), group.to(device)


def torchvision_nms(boxes, scores, group, threshold):
    rows = [(group == value).nonzero()[:, 0] for value in group.unique()]
    return torch.cat([own[torchvision.ops.nms(boxes[own], scores[own], threshold)] for own in rows])


# few boxes, a sweep, a sweep in strips, and a heap that overlaps everywhere
SCENES = [(100, 100), (600, 1000), (3000, 400), (900, 10)]


@pytest.fixture(params=[1 << 18, 1000], ids=["one block", "many blocks"])
def blocks(request, monkeypatch):
    monkeypatch.setattr(graph, "pairs_per_block", lambda device: request.param)


@pytest.mark.parametrize(("count", "side"), SCENES)
@pytest.mark.parametrize("above", [0.0, 0.33])
def test_graph_lists_each_overlapping_pair_once(count, side, above, blocks, device):
    boxes, _, group = scene(count, side, 0, device=device)
    table = torchvision.ops.box_iou(boxes, boxes) * (group[:, None] == group)
    first, second, iou = graph.join(ops.overlaps(boxes, group, above))
    listed = torch.minimum(first, second) * count + torch.maximum(first, second)
    assert listed.sort().values.equal((table.triu(1) > above).flatten().nonzero()[:, 0])
    torch.testing.assert_close(iou, table[first, second])


def test_a_column_of_boxes_is_not_taken_for_a_heap():
    measured = []

    class Counting(Aligned):
        def intersection(self, a, b):
            measured.append(shared := super().intersection(a, b))
            return shared

    boxes = torch.tensor(A) + 10 * torch.arange(5000)[:, None] * torch.tensor([0, 1, 0, 1])
    pairs = graph.join(ops.overlaps(boxes, torch.zeros(5000, dtype=torch.int64), 0.5, Counting()))
    assert len(pairs.iou) == 4999 and sum(map(torch.numel, measured)) < 30 * 5000


@pytest.mark.parametrize(("count", "side"), SCENES)
def test_best_overlap_is_the_first_maximum_of_the_matrix(count, side, blocks, device):
    (a, _, group_a), (b, _, group_b) = (
        scene(count, side, 1, device=device),
        scene(300, side, 2, device=device),
    )
    expected, row = (torchvision.ops.box_iou(a, b) * (group_a[:, None] == group_b)).max(1)
    overlap, found = ops.best_overlap(a, group_a, b, group_b)
    torch.testing.assert_close(overlap, expected)
    assert found.equal(row.masked_fill(expected == 0, -1))


@pytest.mark.parametrize(("count", "side"), [*SCENES, (4000, 5)])
@pytest.mark.parametrize("threshold", [0.13, 0.53])
def test_nms_equals_torchvision_and_leaves_its_inputs(count, side, threshold, device):
    inputs = scene(count, side, 3, device=device)
    copies = [column.clone() for column in inputs]
    assert ops.nms(*inputs, threshold).equal(torchvision_nms(*inputs, threshold))
    assert all(map(torch.equal, inputs, copies))


def test_nms_equals_torchvision_on_real_boxes(real_data):
    found = d2r.read_detections(real_data / "coco-detr/detections/detr-640.json").take(slice(20_000))
    inputs = (
        found.boxes,
        found.scores - 1e-12 * torch.arange(len(found)).double(),
        found.image * 100 + found.labels,
    )
    assert ops.nms(*inputs, 0.5).equal(torchvision_nms(*inputs, 0.5))


@pytest.mark.parametrize("step", [4.0, 10.0])
def test_nms_settles_a_long_chain(step, device):
    left = step * torch.arange(1000.0, device=device)
    boxes = torch.stack([left, 0 * left, left + 40, 0 * left + 40], 1)
    assert ops.nms(boxes, -left).equal(torchvision.ops.nms(boxes, -left, 0.5))


def test_nms_ignores_order_and_scale():
    boxes, scores, group = scene(800, 300, 4)
    order = torch.randperm(800, generator=torch.Generator().manual_seed(0))
    assert order[ops.nms(boxes[order] * 1024, scores[order], group[order])].equal(
        ops.nms(boxes, scores, group)
    )


@pytest.mark.parametrize(
    ("boxes", "scores", "threshold", "kept"),
    [
        ([A, A], [0.9, 0.9], 0.5, [0]),
        ([A, A], [-2.0, -1.0], 0.5, [1]),
        ([[0, 0, 10, 10], [0, 0, 10, 2]], [0.9, 0.8], 0.2, [0, 1]),
        ([[5, 5, 5, 5]] * 2, [0.9, 0.8], 0.0, [0, 1]),
        ([[0, 0, 300, 300]] * 2, [0.9, 0.8], 0.5, [0]),
        ([], [], 0.5, []),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_nms_edge_cases(boxes, scores, threshold, kept, dtype, device):
    boxes, scores = (torch.tensor(column, dtype=dtype, device=device) for column in (boxes, scores))
    with torch.autocast(device.type):
        assert ops.nms(boxes.view(-1, 4), scores, threshold=threshold).tolist() == kept


def test_greedy_match_equals_going_down_the_list(device):
    left, right = torch.randint(60, (2, 400), generator=torch.Generator().manual_seed(0))
    used, expected = set(), []
    for edge, ends in enumerate(zip(left.tolist(), (right + 60).tolist(), strict=True)):
        if used.isdisjoint(ends):
            used.update(ends)
            expected.append(edge)
    assert ops.greedy_match(left.to(device), right.to(device), 60, 60).tolist() == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_ties_go_to_the_earlier_row(dtype, device):
    scores = torch.tensor([-0.0, 1.0, 0.0, -3.0, 1.0, -2.0], dtype=dtype, device=device)
    group = torch.tensor([1, 1, 1, 0, 1, 0], device=device)
    assert best_first(scores, group).tolist() == [5, 3, 1, 4, 0, 2]
    assert rank_in_group(scores, group).tolist() == [2, 0, 3, 1, 1, 0]

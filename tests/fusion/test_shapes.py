"""Rotated boxes, 3D boxes and segments through every method and every public entry."""

import json
import math
from dataclasses import replace
from functools import cache

import pytest
import torch
from torch.testing import assert_close

import d2r
from d2r.cli import main
from d2r.geometry import CUBOID, SHAPES
from d2r.rankers.methods import METHODS
from tests.shaped import ORIENTED, OTHER_SHAPES, simulate

QUICK = {"net": {"epochs": 1}, "wbf": {"tune": False}, "nms": {"tune": False}}
QUICK["lambdamart"] = {"rounds": 1, "bags": 1, "subsets": 1, "trees": 20}


@cache
def fitted(shape, method="net"):
    return d2r.fit(*simulate(shape), method, progress=False, **QUICK.get(method, {}))


def each(found, change):
    return {name: replace(table, boxes=change(table.boxes)) for name, table in found.items()}


@OTHER_SHAPES
@pytest.mark.parametrize("method", METHODS)
def test_every_method_fuses_and_is_saved_with_its_shape(shape, method, tmp_path):
    found, truth = simulate(shape, seed=1)
    fitted(shape, method).save(tmp_path / "fuser.d2r")
    fuser = d2r.Fuser.load(tmp_path / "fuser.d2r")
    fused = fuser(found)
    assert fused.geometry.name == fuser.layout.shape == shape
    assert fused.boxes.equal(fitted(shape, method)(found).boxes)
    assert min(d2r.evaluate(own, truth).AP50 for own in found.values()) < d2r.evaluate(fused, truth).AP50
    with pytest.raises(d2r.InputError, match=f"has aligned boxes, but the fuser's are {shape}"):
        fuser(d2r.simulate(2)[0])


@OTHER_SHAPES
def test_a_batch_gives_the_scores_and_gradients_of_its_images_alone(shape):
    lists = {name: table.to_list()[:3] for name, table in simulate(shape, seed=1)[0].items()}
    results = [result for own in lists.values() for result in own]
    for result in results:
        result["boxes"] = result["boxes"].clone().requires_grad_()
    boxes = [result["boxes"] for result in results]
    alone = [fitted(shape)({name: own[at : at + 1] for name, own in lists.items()})[0] for at in range(3)]
    alone, together = (torch.cat([r["scores"] for r in fused]) for fused in (alone, fitted(shape)(lists)))
    assert_close(together, alone, atol=1e-5, rtol=0)
    expected = torch.autograd.grad(alone.sum(), boxes)
    assert any(gradient.any() for gradient in expected)
    assert_close(torch.autograd.grad(together.sum(), boxes), expected, atol=1e-3, rtol=1e-3)


@OTHER_SHAPES
def test_arrays_fuse_like_tables_and_beat_the_best_detector_without_labels(shape):
    found, truth = simulate(shape)
    arrays = {
        name: [
            torch.column_stack([own["boxes"], own["scores"], own["labels"]]).numpy()
            for own in table.to_list()
        ]
        for name, table in found.items()
    }
    fused = d2r.fuse(arrays, shape=shape)
    assert_close(torch.cat([own["boxes"] for own in fused]), d2r.fuse(found).boxes)
    assert d2r.evaluate(fused, truth).mAP > max(d2r.evaluate(own, truth).mAP for own in found.values())
    with pytest.raises(d2r.InputError, match=f"needs shape='{shape}'"):
        d2r.fuse(arrays)


@OTHER_SHAPES
def test_a_threshold_gives_about_its_precision(shape):
    found, truth = simulate(shape, seed=1)
    cut = fitted(shape).threshold(precision=0.8).min_score
    assert d2r.evaluate(fitted(shape)(found), truth, threshold=cut).precision > 0.7


@ORIENTED
@pytest.mark.parametrize("method", ["net", "wbf", "nms", "detect2rank"])
def test_no_result_depends_on_how_an_angle_is_written(shape, method):
    found, geometry, random = simulate(shape, seed=1)[0], SHAPES[shape], torch.Generator().manual_seed(0)
    turned = each(
        found, lambda b: geometry.turned(b, torch.randint(-5, 6, (len(b),), generator=random).double())
    )
    first, second = map(fitted(shape, method), (found, turned))
    assert_close(first.scores, second.scores)
    assert geometry.iou(first.boxes, second.boxes).min() > 1 - 1e-5


@pytest.mark.parametrize("quarters", [1, 2])
@pytest.mark.parametrize("yaw", [0.3, -2.0, math.pi])
def test_the_heading_is_the_majority_s_and_the_axis_the_mean(quarters, yaw):
    boxes = torch.tensor([[20, 5, 0, 4, 2, 1.5, yaw + noise] for noise in (0, 0.02, -0.02)])
    boxes[0] = CUBOID.turned(boxes[0], torch.tensor(float(quarters)))
    neighbour = torch.tensor(
        [20 - 2.2 * math.sin(yaw), 5 + 2.2 * math.cos(yaw), 0, 4, 2, 1.5, yaw + math.pi, 1, 0]
    )
    found = {
        name: [torch.stack([torch.cat([box, torch.tensor([score, 0])]), neighbour])]
        for name, box, score in zip("abc", boxes, (0.3, 0.2, 0.2), strict=True)
    }
    for (fused,) in (d2r.Fuser.general(found, "3d")(found), d2r.weighted_boxes_fusion(found, shape="3d")):
        box = fused["boxes"][CUBOID.iou(fused["boxes"], boxes[1]) > 0.5][0]
        assert box[3:5].tolist() == pytest.approx([4, 2], abs=0.2)
        assert math.remainder(box[6] - yaw, math.tau) == pytest.approx(0, abs=0.02)


@pytest.mark.parametrize(("shape", "lengths"), [("3d", 6), ("segment", 2)])
@pytest.mark.parametrize("unit", [1 / 1024, 1024])
def test_the_unit_of_length_does_not_matter(shape, lengths, unit):
    found, truth = simulate(shape)

    def scaled(boxes):
        return torch.cat([unit * boxes[:, :lengths], boxes[:, lengths:]], 1)

    assert_close(d2r.fuse(each(found, scaled)).boxes, scaled(d2r.fuse(found).boxes), rtol=1e-4, atol=1e-4)
    found, objects = each(found, scaled), replace(truth, boxes=scaled(truth.boxes))
    score = d2r.evaluate(d2r.fit(found, objects, epochs=1, progress=False)(found), objects).mAP
    assert score == pytest.approx(d2r.evaluate(fitted(shape)(simulate(shape)[0]), truth).mAP, abs=0.005)


@pytest.mark.parametrize("shape", ["3d", "segment"])
def test_pixels_are_refused_for_boxes_that_are_not_on_an_image(shape):
    with pytest.raises(d2r.InputError, match=f"{shape} boxes"):
        d2r.fit(*simulate(shape), backbone="resnet18", progress=False)


@pytest.mark.parametrize("shape", ["3d", "segment"])
def test_an_ensemble_passes_clouds_and_videos_on_as_they_are(shape):
    lists = {name: simulate(shape)[0][name].to_list() for name in ("sharp", "keen")}
    detectors = {
        name: lambda inputs, own=own: [own[int(file[0])] for file in inputs] for name, own in lists.items()
    }
    fused = d2r.Ensemble(detectors, shape=shape)(["3.bin", "5.bin"])
    expected = d2r.Fuser.general(lists, shape)({name: [own[3], own[5]] for name, own in lists.items()})
    assert_close([own["boxes"] for own in fused], [own["boxes"] for own in expected])


def test_a_flipped_view_mirrors_a_rotated_box():
    def detector(images):
        """The box from the brightest pixel to the next brightest."""
        (y1, y2), (x1, x2) = torch.unravel_index(images[0][0].flatten().topk(2).indices, images[0].shape[1:])
        box = [
            (x1 + x2 + 1) / 2,
            (y1 + y2 + 1) / 2,
            math.hypot(x2 - x1, y2 - y1),
            2,
            -math.degrees(math.atan2(y2 - y1, x2 - x1)),
        ]
        return [{"boxes": torch.tensor([box]), "scores": [0.9], "labels": [0], "shape": "rotated"}]

    image = torch.zeros(3, 40, 60)
    image[:, 5, 10], image[:, 20, 30] = 1, 0.5
    plain, mirrored = detector([image])[0], d2r.View(detector, flip=True)([image])[0]
    assert SHAPES["rotated"].iou(plain["boxes"], mirrored["boxes"]).item() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(("shape", "format"), [("rotated", "dota"), ("3d", "kitti"), ("segment", "csv")])
def test_the_commands(shape, format, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    found, truth = simulate(shape)
    for name, table in found.items():
        d2r.write_detections(table, f"{name}.{format}", format=format)
    d2r.write_truth(truth, f"truth.{format}", format=format)
    for manifest in tmp_path.glob("*/.d2r"):  # as another program would have written them
        manifest.unlink()
    sources, stated = [f"{name}={name}.{format}" for name in found], ["--shape", "3d"] * (shape == "3d")
    labels = ["--truth", f"truth.{format}", *stated]

    def run(*arguments):
        status = main(list(arguments))
        return (status or 0, *capsys.readouterr())

    assert run("fit", *sources, *labels, "--option", "epochs=1", "--out", "fuser.d2r")[0] == 0
    assert run("fuse", "fuser.d2r", *sources, "--out", f"a.{format}", "--out-format", format)[0] == 0
    assert run("fuse", *sources, *stated, "--out", "b.parquet")[0] == 0
    scores = json.loads(run("evaluate", *sources, f"a=a.{format}", "b.parquet", *labels, "--json")[1])
    assert min(scores[name]["mAP"] for name in "ab") > max(scores[name]["mAP"] for name in found)
    status, _, error = run("fuse", "fuser.d2r", *sources, "--shape", "aligned", "--out", "c.csv")
    assert status == 1 and f"fuses {shape} boxes, not aligned" in error


@OTHER_SHAPES
def test_compare_and_its_page(shape, tmp_path):
    found, truth = simulate(shape)
    result = d2r.compare(
        {name: found[name] for name in ("sharp", "keen")}, truth, "net", epochs=1, progress=False
    )
    result.save_report(tmp_path / "page.html")
    assert result["net"].mAP > result["keen"].mAP and "tuned WBF" in (tmp_path / "page.html").read_text()

import re
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import d2r
from d2r.fusion.description import restore
from d2r.geometry import ALIGNED, ROTATED, SEGMENT
from d2r.rankers.net.grid import Grid

WHOLE = torch.arange(200.0).view(-1, 4)


def grid_of(objects, geometry=ALIGNED):
    grid = Grid(geometry)
    grid.fit(objects)
    return grid


@pytest.mark.parametrize(
    ("objects", "geometry", "step"),
    [
        (WHOLE, ALIGNED, 1),
        (2 * WHOLE.view(-1, 2), SEGMENT, 2),
        (torch.cat([6 * WHOLE, WHOLE[:1] + 0.3]), ALIGNED, 6),
        (640 * (WHOLE / 640).round(decimals=5), ALIGNED, 1),  # as from YOLO files
        (WHOLE * 0.37, ALIGNED, 0),
        (10 * WHOLE[:1].repeat(500, 1), ALIGNED, 0),  # a fixed camera on one object
        (WHOLE[:0], ALIGNED, 0),
        (WHOLE.view(-1, 5), ROTATED, 0),
    ],
)
def test_the_step_is_the_largest_that_many_different_labels_show(objects, geometry, step):
    assert grid_of(objects, geometry).step == step


def test_it_rounds_without_a_jump_and_passes_gradients():
    start = torch.linspace(-5, 5, 10_001)
    boxes = torch.stack([start, start + 20], 1).requires_grad_()
    rounded = grid_of(2 * WHOLE.view(-1, 2), SEGMENT)(boxes)
    near = (start - 2 * (start / 2).round()).abs() < 0.8
    assert_close(rounded[near], 2 * (boxes[near] / 2).round())
    assert -1e-5 < rounded.diff(dim=0).min() <= rounded.diff(dim=0).max() < 0.006
    assert (torch.autograd.grad(rounded.sum(), boxes)[0] == 1).all()


def test_no_box_collapses_and_normalised_ones_stay():
    low, sides = 3 * torch.rand(2, 10_000, 2, generator=torch.Generator().manual_seed(0))
    boxes = torch.cat([low, low + sides + 1e-3], 1)
    assert ALIGNED.valid(grid_of(WHOLE)(boxes)).all()
    assert grid_of(WHOLE)(boxes / 7).equal(boxes / 7)


@pytest.fixture(scope="module")
def coarse():
    def on_grid(found, truth):
        truth = replace(truth, boxes=8 * (truth.boxes / 8).round())
        return found, truth.take(ALIGNED.valid(truth.boxes))

    return d2r.fit(*on_grid(*d2r.simulate(100)), progress=False), *on_grid(*d2r.simulate(100, seed=1))


def test_a_fit_gains_by_the_grid_of_its_labels_and_saves_it(coarse, tmp_path):
    fuser, found, truth = coarse
    fuser.save(tmp_path / "fuser.d2r")
    loaded = d2r.Fuser.load(tmp_path / "fuser.d2r")
    assert loaded(found).boxes.equal(fuser(found).boxes)
    loaded.stages[-1].grid.step = 0
    assert d2r.evaluate(fuser(found), truth).mAP > d2r.evaluate(loaded(found), truth).mAP + 0.003


def test_a_state_without_a_grid_or_a_recalibration_has_neither(coarse):
    state = coarse[0].state_dict()
    state = {key: state[key] for key in state if not re.search("grid|recalibration", key)}
    fuser = restore(d2r.Fuser, coarse[0].describe(), state)
    assert fuser.stages[-1].grid.step == 0 and (fuser.stages[-1].recalibration.slopes == 1).all()


def test_the_onnx_file_has_the_grid(coarse, tmp_path):
    assert coarse[0].stages[-1].grid.step == 8
    coarse[0].export(tmp_path / "fuser.onnx")  # which refuses a graph that differs from the fuser
    assert (tmp_path / "fuser.onnx").exists()

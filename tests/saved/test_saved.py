"""Fusers saved by earlier code must open and give the same boxes. Add files here; never replace one.

`python -m tests.saved.test_saved` writes those that the present format version lacks.
"""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import d2r
from d2r.fusion.migrations import FORMAT_VERSION
from d2r.geometry import SHAPES
from d2r.rankers.methods import METHODS
from tests import shaped

HERE = Path(__file__).parent
CURRENT = HERE / f"format-{FORMAT_VERSION}"
FIELDS = ("boxes", "scores", "labels")
KEPT = {method: (method, "aligned") for method in METHODS}
KEPT |= {f"net-{shape}": ("net", shape) for shape in SHAPES if shape != "aligned"}


def fuse(fuser, stored, device="cpu"):
    found = {name: [{field: stored[f"{name}.{field}"] for field in FIELDS}] for name in fuser.sources}
    return {field: column.cpu() for field, column in fuser.to(device)(found)[0].items()}


@pytest.mark.parametrize("path", sorted(HERE.glob("*/*.d2r")), ids=lambda path: str(path.relative_to(HERE)))
def test_a_saved_fuser_gives_its_saved_output(path, device):
    stored = load_file(path.with_suffix(".safetensors"))
    fused = fuse(d2r.Fuser.load(path), stored, device)
    assert len(fused["boxes"]) > 5
    for field in (*FIELDS, "source", "index"):
        torch.testing.assert_close(fused[field], stored[field], atol=1e-3, rtol=1e-4)


def test_every_method_and_shape_has_a_saved_fuser():
    assert {path.stem for path in CURRENT.glob("*.d2r")} >= {*KEPT, "net-unlabelled", "net-on-a-grid"}


def keep(path, fuser, found):
    scene = {name: table.take(table.image < 3) for name, table in found.items()}  # laid over each other
    inputs = {
        f"{name}.{field}": getattr(table, field).clone() for name, table in scene.items() for field in FIELDS
    }
    if not path.exists():
        fuser.save(path)
        save_file(
            inputs | {k: v.contiguous() for k, v in fuse(fuser, inputs).items()},
            path.with_suffix(".safetensors"),
        )


if __name__ == "__main__":
    CURRENT.mkdir(exist_ok=True)
    for name, (method, shape) in KEPT.items():
        found, truth = d2r.simulate(200, classes=3) if shape == "aligned" else shaped.simulate(shape)
        options = {"bags": 2, "trees": 8} if method == "lambdamart" else {}
        keep(CURRENT / f"{name}.d2r", d2r.fit(found, truth, method, progress=False, **options), found)
    found, truth = d2r.simulate(200, classes=3)
    whole_pixels = replace(truth, boxes=truth.boxes.round())
    keep(CURRENT / "net-on-a-grid.d2r", d2r.fit(found, whole_pixels, progress=False), found)
    keep(CURRENT / "net-unlabelled.d2r", d2r.fit(found, progress=False), found)

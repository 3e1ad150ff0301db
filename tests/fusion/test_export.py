"""The padded form and the ONNX file give the fuser's boxes."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import d2r
from d2r.cli import main

FIELDS = ("boxes", "scores", "labels")
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def fuser():
    found, truth = d2r.simulate(120, classes=3)
    return d2r.fit(found, truth, epochs=2, progress=False)


@pytest.fixture(scope="module")
def exported(fuser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    fuser.save(folder / "fuser.d2r")
    assert main(["export", str(folder / "fuser.d2r"), "--out", str(folder / "fuser.onnx")]) == 0
    return folder / "fuser.onnx"


def images(count, classes=3, **options):
    """For each image, a dict of bare results by source."""
    found = d2r.simulate(count, classes=classes, seed=3, **options)[0]
    lists = {name: table.to_list() for name, table in sorted(found.items())}
    return [
        {name: {field: own[at][field] for field in FIELDS} for name, own in lists.items()}
        for at in range(count)
    ]


def columns(image):
    results = [(at, result) for at, result in enumerate(image.values()) if result is not None]
    joined = {field: torch.cat([result[field] for _, result in results]) for field in FIELDS}
    return joined | {"source": torch.cat([torch.full_like(result["labels"], at) for at, result in results])}


def padded(batch):
    rows = [columns(image) for image in batch]
    return [pad_sequence([own[name] for own in rows], True, -1) for name in (*FIELDS, "source")]


def assert_as_fuser(outputs, fuser, image, **options):
    boxes, scores, labels, index = (torch.as_tensor(column).cpu() for column in outputs)
    boxes, scores, labels, index = (column[index >= 0] for column in (boxes, scores, labels, index))
    fused = fuser({name: [result] for name, result in image.items()}, **options)[0]
    rows = fused["index"] + torch.searchsorted(columns(image)["source"], fused["source"])
    assert (scores.diff() <= 0).all()
    ours, theirs = index.argsort(), rows.argsort()
    assert index[ours].tolist() == rows[theirs].tolist()
    assert labels[ours].tolist() == fused["labels"][theirs].tolist()
    torch.testing.assert_close(scores[ours], fused["scores"][theirs], rtol=0, atol=1e-4)
    torch.testing.assert_close(boxes[ours], fused["boxes"][theirs], rtol=0, atol=0.01)


def assert_batch_as_fuser(module, fuser, batch, device="cpu"):
    outputs = module(*(column.to(device) for column in padded(batch)))
    assert (outputs[3] >= 0).sum() > len(batch)
    for at, image in enumerate(batch):
        assert_as_fuser([column[at] for column in outputs], fuser, image)


def run(session, image, **more):
    return session.run(None, {name: column.numpy() for name, column in columns(image).items()} | more)


def test_the_file_gives_the_fusers_boxes(fuser, exported):
    session = onnxruntime.InferenceSession(exported)
    assert [own.name for own in session.get_inputs()] == [*FIELDS, "source"]
    for image in images(20) + images(2, objects=60, clutter=60):
        assert_as_fuser(run(session, image), fuser, image)
    for size in (0, 1):
        image = {
            name: {field: column[: size * (at == 1)] for field, column in result.items()}
            for at, (name, result) in enumerate(image.items())
        }
        assert_as_fuser(run(session, image), fuser, image)


def test_the_size_and_absent_detectors_can_be_given(fuser, exported):
    session = onnxruntime.InferenceSession(exported)
    for image in images(5):
        image[fuser.sources[1]] = None
        given = {"image_size": np.float32([300, 400]), "present": np.array([True, False, True])}
        assert_as_fuser(run(session, image, **given), fuser, image, image_sizes=[(300, 400)])


def test_the_file_is_standard_and_names_its_sources_and_classes_but_no_path(fuser, exported):
    model = onnx.load(exported)
    assert {node.domain for node in model.graph.node} == {""}
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert metadata["sources"] == fuser.sources
    assert metadata["classes"] == {str(label): name for label, name in fuser.classes.items()}
    assert str(ROOT).encode() not in exported.read_bytes()
    assert [path.name for path in sorted(exported.parent.iterdir())] == ["fuser.d2r", "fuser.onnx"]


def test_a_graph_that_differs_from_the_fuser_is_refused(fuser, exported):
    from d2r.fusion.export import _check, _scene

    with pytest.raises(d2r.InputError, match="differs from the fuser"):
        _check(exported.read_bytes(), d2r.Fuser.general(fuser.sources), _scene(fuser))


def test_the_shipped_fuser_exports_for_any_classes_and_many_detectors(tmp_path):
    batch = images(4, classes=40, detectors=10)
    for result in (result for image in batch for result in image.values()):
        result["scores"] = result["scores"].sigmoid()  # some simulated detectors give margins
    fuser = d2r.Fuser.general(batch[0])
    fuser.export(tmp_path / "general.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "general.onnx")
    for image in batch:
        assert_as_fuser(run(session, image), fuser, image)


def test_a_padded_batch_gives_the_fusers_boxes(fuser, device):
    assert_batch_as_fuser(fuser.static().to(device), fuser, images(12), device)


def test_other_precisions_change_nothing(fuser):
    boxes, scores, labels, source = padded(images(2))
    with torch.autocast("cpu"):
        fused = fuser.static()(boxes.double(), scores.double(), labels, source)
    torch.testing.assert_close(fused, fuser.static()(boxes, scores, labels, source))


def test_classes_that_the_fit_lacked_are_fused():
    found = d2r.simulate(40, classes=2)[0]
    fuser = d2r.fit({name: [{f: r[f] for f in FIELDS} for r in own.to_list()] for name, own in found.items()})
    assert_batch_as_fuser(fuser.static(), fuser, images(8, classes=6))


def test_each_detector_keeps_its_own_class_ids():
    found, truth = d2r.simulate(60, classes=3)
    lists, last = {name: table.to_list() for name, table in found.items()}, list(found)[-1]
    names = {10 - label: name for label, name in truth.classes.names.items()}
    lists[last] = [{**result, "labels": 10 - result["labels"], "names": names} for result in lists[last]]
    fuser, batch = d2r.fit(lists), images(6)
    for image in batch:
        image[last]["labels"] = 10 - image[last]["labels"]
    assert_batch_as_fuser(fuser.static(), fuser, batch)


def test_a_row_with_a_nan_or_no_area_is_padding(fuser):
    boxes, scores, labels, source = padded(images(1, objects=10))
    without = fuser.static()(boxes, scores, labels, source.index_fill(1, torch.arange(3), -1))
    boxes[0, 0, 2], boxes[0, 1], scores[0, 2] = torch.inf, 5, torch.nan
    torch.testing.assert_close(fuser.static()(boxes, scores, labels, source), without)


def test_one_row_of_present_stands_for_all_images(fuser):
    inputs, present = padded(images(3)), torch.tensor([[True, False, True]])
    one, each = (fuser.static()(*inputs, present=own) for own in (present, present.repeat(3, 1)))
    assert all(map(torch.equal, one, each))


def test_torch_exports_and_compiles_it_whole(fuser):
    batch = images(3)
    program = torch.export.export(fuser.static(), tuple(padded(batch)))
    values = [node.meta.get("val") for node in program.graph.nodes]
    assert all(type(size) is int for value in values if torch.is_tensor(value) for size in value.shape)
    assert not any("lift_fresh" in node.name for node in program.graph.nodes)  # no copy from the host
    assert_batch_as_fuser(program.module(), fuser, batch[::-1])
    assert_batch_as_fuser(torch.compile(fuser.static(), fullgraph=True, backend="eager"), fuser, batch)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_captures_it(fuser):
    batch = images(3)
    example = tuple(column.cuda() for column in padded(batch[::-1]))
    static, graph = fuser.static().cuda(), torch.cuda.CUDAGraph()
    static(*example)
    with torch.cuda.graph(graph):
        outputs = static(*example)

    def replay(*inputs):
        for fixed, column in zip(example, inputs, strict=True):
            fixed.copy_(column)
        graph.replay()
        return outputs

    assert_batch_as_fuser(replay, fuser, batch, "cuda")


def test_rotated_boxes_export(tmp_path):
    d2r.Fuser.general(["a", "b"], "rotated").export(
        tmp_path / "fuser.onnx"
    )  # which checks it against the fuser
    assert onnxruntime.InferenceSession(tmp_path / "fuser.onnx").get_inputs()[0].shape == ["N", 5]


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: d2r.Fuser.load(ROOT / "tests/saved/format-1/wbf.d2r"), "'wbf'"),
        (lambda: d2r.Fuser.load(ROOT / "tests/saved/format-1/net.d2r"), "0.2 or later"),
        (lambda: d2r.Fuser.general(["a"], "3d"), "3D"),
    ],
)
def test_what_cannot_be_exported_is_named(make, named, tmp_path):
    with pytest.raises(d2r.InputError, match=named):
        make().export(tmp_path / "fuser.onnx")
    assert not list(tmp_path.iterdir())

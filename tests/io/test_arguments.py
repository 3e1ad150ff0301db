"""The shared command-line arguments."""

import argparse
import json
from dataclasses import replace

import pytest
import torch

import d2r
from d2r import Classes, InputError
from d2r.cli import main, reading


def parse(text):
    parser = argparse.ArgumentParser()
    reading.add_arguments(parser)
    parser.add_argument("--truth")
    return parser.parse_args(text.split())


@pytest.fixture
def files(tmp_path, monkeypatch, put):
    monkeypatch.chdir(tmp_path)
    found, truth = d2r.simulate(60)
    images = replace(truth.images, files=[f"clip/photo-{n}.jpg" for n in range(60)])
    found = {name: replace(table, images=images, classes=truth.classes) for name, table in found.items()}
    truth = replace(truth, images=images)
    d2r.write_truth(truth, "truth.json")
    for name, table in found.items():
        d2r.write_detections(table, f"{name}.json")
    put("split.txt", "\n".join(map(str, range(1, 41))))
    return found, truth


def test_names_options_and_the_split(files):
    found, truth = files
    args = parse(
        "sharp.json b=keen.json --truth truth.json --split split.txt --box-format b=xyxy --covers b=split.txt"
    )
    sources = reading.sources(args, reading.truth(args).images)
    assert len(reading.truth(args)) == len(truth) and len(sources["b"].covers) == 40
    kept = {name: table.boxes[table.image < 40].double() for name, table in found.items()}
    torch.testing.assert_close(sources["sharp"].boxes, kept["sharp"], atol=1e-5, rtol=0)
    torch.testing.assert_close(
        sources["b"].boxes[:, 2], kept["keen"][:, 2] - kept["keen"][:, 0], atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("suffix", ["json", "parquet"])
def test_one_name_is_shards_or_replicates(suffix, files):
    keen = files[0]["keen"]
    for name, table in {"x": keen.take(keen.image < 9), "y": keen.take(keen.image >= 9), "z": keen}.items():
        d2r.write_detections(table, f"{name}.{suffix}")
    ((shards, images),) = reading.batches(parse(f"a=x.{suffix} a=y.{suffix}"))
    assert len(shards["a"]) == len(keen) and len(images) == 60
    ((runs, images),) = reading.batches(parse(f"a=y.{suffix} a=z.{suffix}"))
    assert [run.images for run in runs["a"]] == [images, images]


def test_proposals_get_their_own_name(files, put):
    put("keen.csv", "image_id,x1,y1,x2,y2\n1,0,0,5,5")
    args = parse("keen.json --proposals keen.csv")
    assert reading.proposal_names(args) == ["keen-proposals"]
    assert reading.sources(args)["keen-proposals"].labels.tolist() == [-1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("keen.json other/keen.json", "both be called 'keen'"),
        ("keen.json keen.json", "given twice"),
        ("keen.json --class-offset ssd=1", "'ssd' is not one of keen"),
        ("keen.json --class-offset one", "expected N"),
        ("keen.json --box-format ltrb", "one of xyxy"),
        ("keen.json --covers split.txt", "expected NAME=IDS"),
        ("keen.json --split other/split.txt", "none of its images"),
        ("keen.json --split other/split.txt --images truth.json", r"split\.txt: image 'x'"),
    ],
)
def test_mistakes_are_named(text, message, files, put):
    d2r.write_detections(files[0]["keen"], "other/keen.json")
    put("other/split.txt", "x")
    with pytest.raises(InputError, match=message):
        reading.sources(parse(text))


def test_the_flag_that_a_message_names_fixes_the_misread(files, capsys):
    found, truth = files
    d2r.write_detections(
        replace(found["keen"], labels=found["keen"].labels - 1, classes=Classes()), "zero.json"
    )
    command = ["evaluate", "zero.json", "--truth", "truth.json", "--json"]
    assert main(command) == 1
    assert main([*command, *capsys.readouterr().err.rpartition("(")[2].strip(")\n").split()]) == 0
    expected = d2r.evaluate(found["keen"], truth)["mAP"]
    assert json.loads(capsys.readouterr().out)["zero"]["mAP"] == pytest.approx(expected, abs=1e-4)


def test_mixed_formats_fit_and_stream_as_one_format_does(files, rows):
    found, _ = files
    for name, path, format in (
        ("sharp", "sharp", "yolo"),
        ("keen", "keen.parquet", None),
        ("shifted", "shifted", "text"),
    ):
        d2r.write_detections(found[name], path, format=format)
    results = []
    for sources in ("sharp.json keen.json shifted.json", "sharp keen.parquet shifted"):
        assert main(f"fit {sources} --truth truth.json --method naive1 --out f.d2r".split()) == 0
        assert main(f"fuse f.d2r {sources} --images truth.json --split split.txt --out f.json".split()) == 0
        results.append(d2r.read_detections("f.json"))
    first, second = (table.on(results[0].images) for table in results)
    first, second = (table.take(table.image.argsort(stable=True)) for table in (first, second))
    assert len(first) > 100 and [row[:2] for row in rows(first)] == [row[:2] for row in rows(second)]
    torch.testing.assert_close(first.boxes, second.boxes, atol=1e-3, rtol=0)

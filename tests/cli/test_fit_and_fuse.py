import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import d2r
from d2r.cli import main

SOURCES = "keen.json sharp.json shifted.json"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    found, truth = d2r.simulate(120)
    images = replace(truth.images, ids=[f"{number:04}" for number in truth.images.ids])
    for name, table in found.items():
        d2r.write_detections(replace(table, images=images), folder / f"{name}.json")
    d2r.write_truth(replace(truth, images=images), folder / "truth.json")
    for name, ids in (("fit", images.ids[:60]), ("eval", images.ids[60:])):
        (folder / f"{name}.txt").write_text("\n".join(ids))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert main(f"fit {SOURCES} --truth truth.json --split fit.txt --out fuser.d2r".split()) == 0
    return folder


@pytest.fixture
def run(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)

    def run(line, status=0):
        code, printed = main(line.split()), capsys.readouterr()
        assert code == status, printed.err
        return printed

    return run


def fused(run, arguments):
    assert run(f"fuse fuser.d2r {arguments} --split eval.txt --out fused.json").out == ""
    return json.loads(Path("fused.json").read_text())


def test_fit_fuse_evaluate(run):
    records = fused(run, "shifted.json --device cpu keen.json sharp.json")
    assert {record["image_id"] for record in records} == set(Path("eval.txt").read_text().split())
    scores = json.loads(run(f"evaluate fused.json {SOURCES} --truth truth.json --split eval.txt --json").out)
    assert max(scores, key=lambda name: scores[name]["mAP"]) == "fused"


def test_fit_takes_a_config_and_options_and_prints_its_table(run):
    Path("config.yaml").write_text(
        "model: {method: wbf, protocol: voc07, options: {floor: 1e-3, tune: false}}"
    )
    Path("groups.csv").write_text("\n".join(f"{number:04},video {number % 4}" for number in range(1, 121)))
    line = "--config config.yaml --option threshold=0.6 --iou 0.7 --groups groups.csv --out new/wbf.d2r"
    out, fuser = run(f"fit {SOURCES} --truth truth.json {line}").out, d2r.Fuser.load("new/wbf.d2r")
    assert out.startswith("mAP on 30 held-out images (VOC07, IoU 0.7)") and fuser.summary() in out
    assert {"floor": 0.001, "threshold": 0.6}.items() <= fuser.stages[0].settings().items()


def test_a_backbone_reads_the_image_folder_at_fit_and_fuse_time(run):
    from PIL import Image
    from torchvision.models import squeezenet1_1

    torch.save(squeezenet1_1().state_dict(), "squeezenet1_1.pth")
    Path("pictures").mkdir()
    Path("few.txt").write_text("\n".join(ids := [f"{number:04}" for number in range(1, 7)]))
    for name in ids:
        Image.effect_noise((640, 640), 50).save(f"pictures/{name}.jpg")
    shared, method = "keen.json --split few.txt", "--backbone squeezenet1_1.pth --option epochs=1"
    run(f"fit {shared} --truth truth.json --images pictures {method} --out cnn.d2r")
    assert "cnn" in repr(d2r.Fuser.load("cnn.d2r"))
    run(f"fuse cnn.d2r {shared} --images pictures --out cnn.json")
    assert "--images" in run(f"fuse cnn.d2r {shared} --out cnn.json", 1).err


def test_fuse_names_the_flag_for_missing_proposals(run):
    run("fit keen.json --proposals sharp.json --truth truth.json --method detect2rank --out salient.d2r")
    assert "give --proposals sharp=PATH" in run("fuse salient.d2r keen.json --out salient.json", 1).err
    run("fuse salient.d2r keen.json --proposals sharp=sharp.json --out salient.json")


def test_the_cuts_of_fuse(run):
    everything, lowest = fused(run, SOURCES), d2r.Fuser.load("fuser.d2r").threshold(0.9).min_score
    assert fused(run, f"{SOURCES} --min-score 0.3") == [r for r in everything if r["score"] >= 0.3]
    assert fused(run, f"{SOURCES} --precision 0.9") == [r for r in everything if r["score"] >= lowest]
    assert len(fused(run, f"{SOURCES} --max-detections 1")) == 60
    assert len(fused(run, f"{SOURCES} --iou 0.9 --min-score 0.3")) < len(
        fused(run, f"{SOURCES} --iou 0.5 --min-score 0.3")
    )
    assert 0 < len(fused(run, "keen.json sharp.json --absent shifted")) < len(everything)


def test_streamed_replicated_and_sharded_sources_give_the_same(run):
    for name in ("keen", "sharp", "shifted"):
        d2r.write_detections(d2r.read_detections(f"{name}.json"), f"{name}.parquet")
    keen = d2r.read_detections("keen.json")
    for name, part in (("a", keen.image % 2 == 0), ("b", keen.image % 2 == 1), ("copy", keen.image >= 0)):
        d2r.write_detections(keen.take(part), f"{name}.json")

    def rows(arguments):
        records = sorted(fused(run, arguments), key=lambda record: record["image_id"])
        return torch.tensor([[int(r["image_id"]), r["category_id"], r["score"], *r["bbox"]] for r in records])

    expected, others = rows(SOURCES), "sharp.json shifted.json"
    for arguments in (
        SOURCES.replace("json", "parquet"),
        f"keen=a.json keen=b.json {others}",
        f"keen=keen.json keen=copy.json {others}",
    ):
        torch.testing.assert_close(rows(arguments), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fuse fuser.d2r keen.json sharp.json", "or --absent shifted"),
        (f"fuse fuser.d2r {SOURCES} --absent keen", "keen is both given and --absent"),
        (f"fuse fuser.d2r {SOURCES} other=keen.json", "unknown ['other']"),
        (f"fuse truth.json {SOURCES}", "truth.json: not a d2r fuser"),
        (f"fuse fuser.d2r {SOURCES} --device gpu", "cannot run on 'gpu'"),
        ("fuse fuser.d2r keen=shifted.json sharp.json shifted.json", "keen: scores run from"),
        ("fuse fuser.d2r keen=none.json sharp.json shifted.json", "none.json"),
        (f"fit {SOURCES} --truth truth.json --method best", "unknown method 'best'"),
        (f"fit {SOURCES} --truth truth.json --option seed=1", "no option 'seed'"),
        (f"fit {SOURCES} --truth truth.json --method wbf --option floor=low", "option floor='low'"),
        (f"fit {SOURCES} --truth truth.json --method detect2rank --option loss=[1]", "unknown loss [1]"),
        (f"fit {SOURCES} --truth truth.json --config fit.txt", "fit.txt: "),
        (f"fit {SOURCES} --truth truth.json --config none.yaml", "none.yaml: No such file"),
    ],
)
def test_bad_input_is_one_line_and_leaves_the_output(run, line, message):
    Path("kept.json").write_text("before")
    (said,) = run(f"{line} --out kept.json", 1).err.splitlines()
    assert said.startswith("d2r: error: ") and message in said
    assert Path("kept.json").read_text() == "before"


def test_an_unwritable_output_is_refused_before_anything_is_read(run):
    assert "cannot write" in run("fit none.json --truth none.json --out truth.json/fuser.d2r", 1).err
    assert "is a folder" in run("compare none.json --truth none.json --report .", 1).err


@pytest.mark.parametrize(
    ("line", "given"),
    [
        (f"fit {SOURCES} --truth truth.json --out", "truth.json"),
        (f"fuse fuser.d2r {SOURCES} --out", "./keen.json"),
        ("evaluate keen.json --truth truth.json --report", "keen.json"),
        ("compare keen.json --truth truth.json --eval-split eval.txt --report", "eval.txt"),
    ],
)
def test_an_output_never_replaces_an_input(run, line, given):
    before = Path(given).read_bytes()
    assert "is also an input" in run(f"{line} {given}", 1).err
    assert Path(given).read_bytes() == before


def test_tuned_settings_are_told_in_words(run):
    err = run("fit keen.json --truth truth.json --method wbf --option floor=0.02 --out wbf.d2r").err
    assert "d2r: tuned wbf: weights keen 1; IoU 0." in err and " scores from 0.02; mode " in err


def test_an_interrupt_is_one_line(run, monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(d2r.Fuser, "forward", interrupted)
    assert run(f"fuse fuser.d2r {SOURCES} --out never.json", 130).err == "d2r: error: interrupted\n"
    assert not Path("never.json").exists()


def test_the_demo_says_that_it_is_simulated_and_d2r_leads(run):
    out, err = run("demo")
    rows = [
        line.rsplit(maxsplit=2) for line in out.splitlines() if line.startswith(("detector", "WBF", "d2r"))
    ]
    assert out.startswith("Simulated") and len(rows) == 5 and not err
    assert max(rows, key=lambda row: float(row[1]))[0] == "d2r"


def test_help_and_fusing_load_nothing_heavy(folder):
    def loaded(line):
        command = [sys.executable, "-X", "importtime", "-m", "d2r", *line.split()]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
        return {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}

    for command in ("", "demo", "fit", "fuse", "evaluate", "compare"):
        assert "torch" not in loaded(f"{command} --help")
    modules = loaded(f"fuse fuser.d2r {SOURCES} --out lean.json")
    heavy = {
        "pytorch_lightning",
        "torchmetrics",
        "lightgbm",
        "matplotlib",
        "torchvision",
        "pandas",
        "torch._dynamo",
    }
    assert "torch" in modules and not modules & heavy

"""The default method's speed and memory on the real pools, beside peers timed in the same run."""

import argparse
import json
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import onnxruntime
import torch
from torch import Tensor
from torch.nn.functional import pad
from torchvision.ops import batched_nms

import d2r
from benchmarks import pools
from benchmarks.accuracy import SEARCHED
from benchmarks.scale import heaps
from benchmarks.timing import (
    Arrays,
    as_lists,
    duration,
    peer_arrays,
    peer_seconds,
    seconds,
    show,
    whole_process,
)
from d2r import Detections, Images
from d2r.data.device import choose_device
from d2r.data.tables import concatenate
from d2r.io.align import align
from d2r.ops import nms

RUNS = 9


@dataclass(frozen=True)
class Bench:
    device: torch.device
    fusers: Path

    def fit(self, pool: str) -> tuple[float, float]:
        data_set, names = pools.POOLS[pool]
        folder, voc = pools.folder(data_set), data_set == "voc07"
        found = [folder / "detections" / (name if voc else f"{name}.json") for name in names]
        truth = (
            ["--truth", folder / "Annotations"] if voc else ["--truth", folder / "truth.json", "--cap", 1000]
        )
        rest = ["--split", folder / "splits/fit.txt", "--out", self.fusers / f"{pool}.d2r"]
        return whole_process("-m", "d2r", "fit", *found, *truth, *rest, "--device", self.device)

    def file(self, pool: str) -> Path:
        if not (path := self.fusers / f"{pool}.d2r").exists():
            self.fit(pool)
        return path

    def fuser(self, pool: str) -> d2r.Fuser:
        return d2r.Fuser.load(self.file(pool)).to(self.device)

    def fuse_files(self, folder: Path, suffix: str) -> tuple[float, float]:
        return whole_process(
            *("-m", "d2r", "fuse", self.file("modern"), *sources(folder, suffix), "--device", self.device),
            *("--names", "voc", "--class-offset", -1),  # the files have ids from 1, and the fit had names
            *("--images", folder / "images.json", "--out", folder / f"fused{suffix}"),
        )


def quicker_settings(pool: str, arrays: Arrays) -> dict[str, Any]:
    """Default or tuned, whichever ensemble-boxes runs faster on a tenth of the images."""
    weights, threshold, floor, *_ = SEARCHED[pool]
    tuned = {"weights": list(weights), "iou_thr": threshold, "skip_box_thr": floor}
    return min(tuned, {}, key=lambda settings: peer_seconds(arrays[::10], **settings))


def in_turns(pool: str, arrays: Arrays, *calls: Callable[[], object]) -> list[float]:
    """The median time of each call, then the peer's time. They take turns, as a shared CPU's speed drifts."""
    settings = quicker_settings(pool, arrays)
    for call in calls:
        call()
    rounds = [(*map(seconds, calls), peer_seconds(arrays[at::RUNS], **settings)) for at in range(RUNS)]
    *ours, theirs = zip(*rounds, strict=True)
    return [*map(median, ours), sum(theirs)]


def faster(work: str, ours: float, theirs: float, target: float, note: str = "") -> None:
    verdict = "met" if theirs / ours >= target else "**missed**"
    ratio = f"{theirs / ours:.1f} times as fast"
    show(work, duration(ours) + note, duration(theirs), ratio, f"at least {target:g}: {verdict}")


def at_most(value: float, limit: float, unit: str = "") -> str:
    return f"at most {limit:g}{unit}: {'met' if value <= limit else '**missed**'}"


def fit(bench: Bench) -> None:
    time, peak = bench.fit("modern")
    targets = f"{at_most(time, 15, ' s')}; {at_most(peak, 2, ' GB')}"
    show("`d2r fit` on `modern`, whole process", f"{duration(time)}, {peak:.2f} GB", "", "", targets)


def whole_half(bench: Bench, pool: str) -> None:
    part, fuser = pools.load(pool, "eval"), bench.fuser(pool)
    lists, arrays, sizes = as_lists(part, bench.device), peer_arrays(part), part.truth.images.sizes
    tables = {
        name: replace(own, boxes=own.boxes.float()).to(bench.device) for name, own in part.found.items()
    }
    calls = partial(fuser, lists, image_sizes=sizes), partial(fuser, tables, images=part.truth.images)
    on_lists, on_tables, theirs = in_turns(pool, arrays, *calls)
    work, target = f"`{pool}`, {len(arrays):,} images in one call", 500 if bench.device.type == "cuda" else 50
    faster(f"{work}, lists", on_lists, theirs, target)
    faster(f"{work}, tables", on_tables, theirs, target)


def one_image(bench: Bench) -> None:
    part, fuser = pools.load("modern", "eval"), bench.fuser("modern")
    lists, arrays = as_lists(part, bench.device), peer_arrays(part)[::4]
    calls = [{name: [own[at]] for name, own in lists.items()} for at in range(0, len(part.truth.images), 4)]
    ours, theirs = in_turns("modern", arrays, lambda: [fuser(found) for found in calls])
    faster("`modern`, one image a call", ours / len(calls), theirs / len(calls), 1.5)


def image_columns(part: pools.Part, fuser: d2r.Fuser) -> list[dict[str, Tensor]]:
    """For each image, the inputs of the ONNX graph."""
    tables = [align(part.found[name], part.truth, check=False) for name in fuser.sources]
    tables = [
        replace(own, extras={"detector": torch.full_like(own.labels, at)}) for at, own in enumerate(tables)
    ]
    return [
        {
            "boxes": r["boxes"].float(),
            "scores": r["scores"].float(),
            "labels": r["labels"],
            "source": r["detector"],
        }
        for r in concatenate(tables, part.truth.images).to_list()
    ]


def exported(bench: Bench) -> None:
    part, fuser = pools.load("modern", "eval"), bench.fuser("modern").cpu()
    fuser.export(path := bench.fusers / "modern.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session, arrays = onnxruntime.InferenceSession(path, options), peer_arrays(part)
    images = image_columns(part, fuser)
    feeds = [{name: column.numpy() for name, column in image.items()} for image in images]
    small = [at for at, image in enumerate(images) if 17 <= len(image["scores"]) <= 23]
    for title, chosen, target in (("", range(0, len(feeds), 4), 4), (" of 17 to 23 boxes", small, 1)):
        own, fed = [arrays[at] for at in chosen], [feeds[at] for at in chosen]
        ours, theirs = in_turns("modern", own, lambda fed=fed: [session.run(None, feed) for feed in fed])
        faster(f"`modern`, one image{title} a call, ONNX Runtime", ours / len(own), theirs / len(own), target)
    differences = []
    for image, feed, fused in zip(images, feeds, fuser(as_lists(part, torch.device("cpu"))), strict=True):
        boxes, scores, _, index = map(torch.from_numpy, session.run(None, feed))
        rows = fused["index"] + torch.searchsorted(image["source"], fused["source"])
        ours, theirs = index.argsort(), rows.argsort()
        if torch.equal(index[ours], rows[theirs]):
            gaps = scores[ours] - fused["scores"][theirs], boxes[ours] - fused["boxes"][theirs]
            differences.append([float(pad(gap.abs().flatten(), (0, 1)).max()) for gap in gaps])
    score, pixel = torch.tensor(differences).amax(0).tolist()
    same = f"the same boxes on {len(differences):,} of {len(images):,} images"
    targets = f"{at_most(score, 1e-4)}; {at_most(pixel, 0.01)}"
    show(
        "`modern`, ONNX against the fuser",
        f"{same}, to {score:.1e} in score and {pixel:.1e} pixel",
        "",
        "",
        targets,
    )


def compiled(bench: Bench) -> None:
    part, fuser = pools.load("modern", "eval"), bench.fuser("modern")
    calls = [[c[None].to(bench.device) for c in own.values()] for own in image_columns(part, fuser)[::4]]
    static, arrays = torch.compile(fuser.static(), fullgraph=True, dynamic=True), peer_arrays(part)[::4]
    ours, theirs = in_turns("modern", arrays, lambda: [static(*inputs) for inputs in calls])
    faster("`modern`, one image a call, `static()` compiled", ours / len(calls), theirs / len(calls), 1.5)


def cuda_graph(bench: Bench) -> None:
    if bench.device.type != "cuda":
        return
    fuser = bench.fuser("modern")
    image = next(
        own for own in image_columns(pools.load("modern", "eval"), fuser) if 90 < len(own["scores"]) < 128
    )
    inputs = [column[None].to(bench.device) for column in image.values()]
    static, graph = torch.compile(fuser.static(), fullgraph=True), torch.cuda.CUDAGraph()
    static(*inputs)
    with torch.cuda.graph(graph):
        static(*inputs)
    time = seconds(graph.replay, 101)
    show(
        "`modern`, one image, compiled, from a CUDA graph",
        duration(time),
        "",
        "",
        at_most(1000 * time, 0.3, " ms"),
    )


def heaped(bench: Bench) -> None:
    fuser = d2r.fit(*d2r.simulate(), device=bench.device, progress=False).to(bench.device)
    small, large = (as_lists(heaps(each), bench.device) for each in (2000, 20_000))
    growth("20,000 raw boxes on 10 objects, then 10 times as many", fuser, small, large, 15)


def batched(bench: Bench) -> None:
    part = pools.load("modern", "eval")
    tables = [align(table, part.truth, check=False) for table in part.found.values()]
    found = concatenate(tables, part.truth.images).to(bench.device)
    found = replace(found, boxes=found.boxes.float(), scores=found.scores.float())
    results, classes = found.to_list(), int(found.labels.max()) + 1
    ours = seconds(lambda: nms(found.boxes, found.scores, found.image * classes + found.labels, 0.5), RUNS)
    theirs = seconds(lambda: [batched_nms(r["boxes"], r["scores"], r["labels"], 0.5) for r in results], RUNS)
    faster("NMS on `modern`; the peer loops over torchvision's `batched_nms`", ours, theirs, 2)


def sources(folder: Path, suffix: str) -> list[Path]:
    return [folder / f"{name}{suffix}" for name in pools.POOLS["modern"][1]]


def write_copies(folder: Path, suffix: str, count: int) -> int:
    """Write ``modern``'s evaluation half over and over, as ``count`` images. Returns the number of boxes."""
    part, boxes = pools.load("modern", "eval"), 0
    sizes = part.truth.images.sizes.long().tolist()

    def copies(table: Detections) -> Iterator[Detections]:
        nonlocal boxes
        for start in range(0, count, len(sizes)):
            copy = table.take(table.image < count - start)
            boxes += len(copy)
            yield replace(copy, images=Images(list(range(start, min(start + len(sizes), count)))))

    for table, path in zip(part.found.values(), sources(folder, suffix), strict=True):
        table = align(table, part.truth, check=False)
        table = replace(table, classes=d2r.Classes())  # COCO results have ids and no names
        d2r.write_batches(copies(table.take(table.image.argsort(stable=True))), path)
    images = [{"id": at, "height": h, "width": w} for at in range(count) for h, w in [sizes[at % len(sizes)]]]
    (folder / "images.json").write_text(json.dumps({"images": images}))
    return boxes


def files(bench: Bench) -> None:
    settings = json.dumps(quicker_settings("modern", peer_arrays(pools.load("modern", "eval"))))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_copies(folder, ".json", 20_000)
        ours, peak = bench.fuse_files(folder, ".json")
        paths = (folder / "images.json", folder / "plain.json", *sources(folder, ".json"))
        theirs, _ = whole_process("-m", "benchmarks.plain_script", settings, *paths)
    work = "`d2r fuse`, 20,000 images, COCO files, whole process; the peer is a plain script"
    faster(work, ours, theirs, 5, f", {peak:.2f} GB")


def memory(bench: Bench, title: str, suffix: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        boxes = write_copies(Path(name), suffix, 100_000)
        time, peak = bench.fuse_files(Path(name), suffix)
    work = f"`d2r fuse`, 100,000 images ({boxes / 1e6:.1f} million boxes), {title} files, whole process"
    show(work, f"{duration(time)}, {peak:.2f} GB", "", "", at_most(peak, 3, " GB"))


def growth(
    work: str, fuser: d2r.Fuser, small: dict[str, list], large: dict[str, list], most: float = 12
) -> None:
    before, after = (seconds(partial(fuser, found), 3) for found in (small, large))
    times = f"{duration(before)}, then {duration(after)}"
    show(work, times, "", f"{after / before:.1f} times the time", at_most(after / before, most))


def more_images(bench: Bench) -> None:
    lists = as_lists(pools.load("modern", "eval"), bench.device)
    tenfold = {name: own * 10 for name, own in lists.items()}
    growth("`modern`, then 10 times the images", bench.fuser("modern"), lists, tenfold)


def more_boxes(bench: Bench) -> None:
    fuser = d2r.fit(*d2r.simulate(), device=bench.device, progress=False).to(bench.device)
    small, large = (
        pools.Part(*d2r.simulate(1, objects=3 * n, clutter=6 * n, size=640 * n**0.5, seed=1), cap=100)
        for n in (360, 3600)
    )
    work = f"a simulated scene of {sum(map(len, small.found.values())):,} boxes, then 10 times boxes and area"
    growth(work, fuser, as_lists(small, bench.device), as_lists(large, bench.device))


ROWS: dict[str, Callable[[Bench], None]] = {
    "fit": fit,
    "modern": partial(whole_half, pool="modern"),
    "faces": partial(whole_half, pool="faces"),
    "one-image": one_image,
    "compiled": compiled,
    "onnx": exported,
    "cuda-graph": cuda_graph,
    "heaps": heaped,
    "nms": batched,
    "files": files,
    "more-images": more_images,
    "more-boxes": more_boxes,
    "memory-coco": partial(memory, title="COCO", suffix=".json"),
    "memory-parquet": partial(memory, title="Parquet", suffix=".parquet"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(ROWS)} (default: all)")
    parser.add_argument("--device", default="cpu", help="where d2r and torchvision run (default: cpu)")
    parser.add_argument(
        "--fusers", type=Path, metavar="FOLDER", help="keep fitted fusers here, and reuse them"
    )
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)!r}")
    try:
        device = choose_device(args.device)
    except d2r.InputError as error:
        parser.error(str(error))
    warnings.filterwarnings("ignore", module="ensemble_boxes")
    logging.getLogger("d2r").setLevel(logging.ERROR)
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"{where}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print("| work | d2r | peer | ratio | target |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.rows or ROWS:
            ROWS[name](Bench(device, args.fusers or Path(scratch)))


if __name__ == "__main__":
    main()

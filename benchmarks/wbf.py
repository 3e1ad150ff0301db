"""d2r.weighted_boxes_fusion beside ensemble-boxes: python -m benchmarks.wbf [POOL]..."""

import sys
import time
import warnings

import ensemble_boxes
import numpy as np
import torch
from torch import Tensor

import d2r
from benchmarks import pools

Results = list[list[dict[str, Tensor]]]


def normalised_results(part: pools.Part, untie: bool) -> Results:
    """For each detector, one result an image, from 0 to 1.

    Published scores are rounded, and ensemble-boxes leaves the order of equal ones to an unstable sort.
    ``untie`` lowers each by under a millionth of itself, so that the result is defined.
    """
    random = torch.Generator().manual_seed(0)
    sizes = part.truth.images.sizes
    reach = max(float(table.boxes.max()) for table in part.found.values())
    sizes = torch.full((len(part.truth.images), 2), reach) if sizes is None else sizes.where(sizes > 0, reach)
    results = [table.to_list() for table in part.found.values()]
    for own in results:
        for result, size in zip(own, sizes, strict=True):
            result["boxes"] = result["boxes"].double() / size.flip(0).repeat(2)
            noise = torch.rand(len(result["scores"]), generator=random, dtype=torch.float64)
            result["scores"] = result["scores"] * (1 - 1e-6 * untie * noise)
    return results


def as_arrays(results: Results) -> list[list[list[np.ndarray]]]:
    """For each image, the first three arguments of ensemble-boxes."""
    names = ("boxes", "scores", "labels")
    return [[[own[name].numpy() for own in image] for name in names] for image in zip(*results, strict=True)]


def same_share(fused: list[dict[str, Tensor]], expected: list[tuple[np.ndarray, ...]]) -> float:
    """The share of images with the same boxes, scores and labels, to the float32 of ensemble-boxes."""

    def same(mine: dict[str, Tensor], theirs: tuple[np.ndarray, ...]) -> bool:
        a, b = (torch.from_numpy(np.column_stack(columns)) for columns in (list(mine.values()), theirs))
        if len(a) != len(b) or not len(a):
            return len(a) == len(b)
        close = torch.cdist(a, b, p=torch.inf) < 1e-5
        return bool(close.any(0).all() and close.any(1).all())

    return float(np.mean([same(*pair) for pair in zip(fused, expected, strict=True)]))


def main() -> None:
    warnings.simplefilter("ignore")  # ensemble-boxes warns of every box that it clips
    print("| pool | scores | ensemble-boxes | d2r | ratio | images with equal results |")
    print("|---|---|---|---|---|---|")
    for pool in sys.argv[1:] or ["modern", "faces"]:
        for untie in (True, False):
            results = normalised_results(pools.load(pool, "eval"), untie)
            arrays, start = as_arrays(results), time.perf_counter()
            expected = [ensemble_boxes.weighted_boxes_fusion(*image) for image in arrays]
            theirs, times = time.perf_counter() - start, []
            for _ in range(3):
                start = time.perf_counter()
                fused = d2r.weighted_boxes_fusion(results, normalised=True)
                times.append(time.perf_counter() - start)
            ours, scores = float(np.median(times)), "ties broken" if untie else "as published"
            figures = (
                f"{theirs:.2f} s | {ours:.3f} s | {theirs / ours:.1f} | {same_share(fused, expected):.2%}"
            )
            print(f"| `{pool}` | {scores} | {figures} |", flush=True)


if __name__ == "__main__":
    main()

"""The default method on `modern` with awkward pools, and how well its scores and thresholds hold."""

from dataclasses import replace

import torch

import d2r
from benchmarks.accuracy import fit, fused, score
from benchmarks.pools import Part, load
from d2r.evaluation.calibration import calibration
from d2r.evaluation.evaluate import matched
from d2r.evaluation.protocol import Protocol

RARE = ("bird", "boat", "cow", "sofa")


def with_noise(part: Part) -> Part:
    """Add a detector whose 30 boxes an image, classes and scores are random."""
    random, images = torch.Generator().manual_seed(len(part.truth)), part.truth.images
    image = torch.arange(len(images)).repeat_interleave(30)
    corners = (
        torch.rand(len(image), 2, 2, generator=random).sort(1).values * images.sizes[image].flip(1)[:, None]
    )
    noise = d2r.Detections(
        boxes=corners.flatten(1).double(),
        scores=torch.rand(len(image), generator=random),
        labels=torch.randint(1, 21, image.shape, generator=random),
        image=image,
        images=images,
        classes=part.truth.classes,
    )
    return replace(part, found=part.found | {"noise": noise})


def only(part: Part, *names: str) -> Part:
    """The named detectors; a name that comes twice is the same detector given twice."""
    return replace(part, found={f"{name}-{index}": part.found[name] for index, name in enumerate(names)})


def with_rare_classes(part: Part) -> Part:
    """Keep no image of the first two rare classes, and two images of each of the others."""
    dropped = set()
    for index, name in enumerate(RARE):
        label = next(label for label, title in part.truth.classes.names.items() if title == name)
        dropped.update(part.truth.image[part.truth.labels == label].unique().tolist()[2 * (index > 1) :])
    return part.subset([name for row, name in enumerate(part.truth.images.ids) if row not in dropped])


def main() -> None:
    fitting, testing = load("modern", "fit"), load("modern", "eval")

    def show(case: str, ours: float, peer: str, theirs: float) -> None:
        print(f"| {case} | {100 * ours:.2f} | {peer} | {100 * theirs:.2f} |", flush=True)

    print("| case | d2r | compared with | its figure |\n|---|---|---|---|")
    plain = fit(fitting)
    usual = fused(plain, testing).mAP
    show(
        "a detector of noise added",
        fused(fit(with_noise(fitting)), with_noise(testing)).mAP,
        "without it",
        usual,
    )
    twice = fused(fit(only(fitting, "ssd300", "ssd300")), only(testing, "ssd300", "ssd300")).mAP
    show("`ssd300` given twice", twice, "`ssd300`", score(testing.found["ssd300"], testing).mAP)
    rare = fused(fit(with_rare_classes(fitting)), testing).per_class
    alone = [score(table, testing).per_class for table in testing.found.values()]
    for index, name in enumerate(RARE):
        case = f"`{name}`, in {'2 fit images' if index > 1 else 'no fit image'}"
        show(case, rare[name], "the best detector for it", max(own[name] for own in alone))
    for name in testing.found:
        others = [other for other in testing.found if other != name]
        wbf = fit(only(fitting, *others), method="wbf", tune=False, hold_out=0)
        absent = fused(plain, replace(testing, found=testing.found | {name: None})).mAP
        show(f"`{name}` absent", absent, "default WBF of the others", fused(wbf, only(testing, *others)).mAP)

    voc = fit(fitting, "voc07")
    error = calibration(voc(testing.found, images=testing.truth.images), testing.truth, "voc07").error
    print(f"\nExpected calibration error over 0.05, fitted for voc07: {error:.4f}")
    point = plain.threshold(0.9)
    kept = plain(testing.found, images=testing.truth.images, min_score=point.min_score)
    outcome = matched(kept, testing.truth, Protocol.named("coco", iou=0.5)).outcome
    right, objects = int((outcome == 1).sum()), int((~testing.truth.crowd).sum())
    precision = right / int((outcome >= 0).sum())
    print(f"Asked for 90%: {point}; delivered {precision:.3f}, recall {right / objects:.3f}")


if __name__ == "__main__":
    main()

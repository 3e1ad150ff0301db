"""A seeded simulation of unlike detectors, for the demo, the tests and the scale benchmarks."""

import torch
from torch import Tensor

from d2r.data.classes import Classes
from d2r.data.images import Images
from d2r.data.tables import Detections, GroundTruth


def simulate(
    images: int = 400,
    *,
    detectors: int = 3,
    classes: int = 5,
    objects: float = 3.0,
    clutter: float = 6.0,
    size: float = 640.0,
    seed: int = 0,
) -> tuple[dict[str, Detections], GroundTruth]:
    """Simulated detections by detector name, and their ground truth. Labels and image ids start at 1.

    The detectors take turns at three characters: ``sharp`` places boxes well but misses small objects,
    ``keen`` finds most objects with loose boxes, and ``shifted`` is biased and gives margins as scores.

    Args:
        objects: the mean number an image.
        clutter: the mean number of false boxes an image and detector.
        size: the side of the square images; objects are 24 to 240 pixels across whatever it is.
    """
    random = torch.Generator().manual_seed(seed)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=random, device="cpu")

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random, device="cpu")

    def scatter(mean: float) -> tuple[Tensor, Tensor, Tensor]:
        count = torch.poisson(torch.full((images,), float(mean), device="cpu"), random)
        image = torch.repeat_interleave(count.long())
        sides = (30 * 6 ** uniform(len(image), 1) * (0.8 + 0.5 * uniform(len(image), 2))).clamp(max=size)
        corner = uniform(len(image), 2) * (size - sides)
        return torch.cat([corner, corner + sides], 1), (uniform(len(image)) * classes).long() + 1, image

    listed = Images(list(range(1, images + 1)), sizes=torch.full((images, 2), float(size), device="cpu"))
    named = Classes({label: f"class-{label}" for label in range(1, classes + 1)})
    boxes, labels, image = scatter(objects)
    crowd = torch.zeros_like(labels, dtype=torch.bool)
    truth = GroundTruth(boxes=boxes, labels=labels, image=image, images=listed, classes=named, crowd=crowd)
    sides = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    ease, shared_error = normal(len(boxes)), 0.025 * normal(len(boxes), 4)

    found = {}
    for index in range(detectors):
        name, noise, bias, reach = (
            ("sharp", 0.035, 0.0, 1.2 + 1.5 * (sides[:, 0] / 70).log()),
            ("keen", 0.08, 0.0, 2.0),
            ("shifted", 0.05, 0.06, 1.0),
        )[index % 3]
        evidence = reach + ease + normal(len(boxes))
        seen = torch.cat([evidence > -0.5, (evidence > 0) & (uniform(len(boxes)) < 0.4)]).nonzero()[:, 0]
        rows, repeat = seen % max(len(boxes), 1), (seen >= len(boxes)).float()
        error = shared_error[rows] + bias + noise * (1 + 2 * repeat[:, None]) * normal(len(rows), 4)
        false_boxes, false_labels, false_image = scatter(clutter)
        margin = torch.cat([evidence[rows] - 3 * repeat, 1.3 * normal(len(false_image)) - 2])
        table = Detections(
            boxes=torch.cat([boxes[rows] + sides[rows] * error.clamp(-0.4, 0.4), false_boxes]),
            scores=margin / 2 - 1 if name == "shifted" else margin.sigmoid(),
            labels=torch.cat([labels[rows], false_labels]),
            image=torch.cat([image[rows], false_image]),
            images=listed,
            classes=named,
        )
        found[name if index < 3 else f"{name}-{index // 3 + 1}"] = table.take(
            table.image.argsort(stable=True)
        )
    return found, truth

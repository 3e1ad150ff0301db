"""Which images a comparison learns on, and which it scores on."""

from collections.abc import Iterable

import torch

from d2r.data.images import ImageId, Images
from d2r.errors import InputError
from d2r.training.split import Groups, group_numbers, split_images


def two_sides(
    images: Images,
    fit_ids: Iterable[ImageId] | None,
    eval_ids: Iterable[ImageId] | None,
    groups: Groups | None,
    seed: int,
) -> tuple[Images, Images]:
    """The fit and the evaluation images. One that is not given is the rest; with neither, halves."""
    fit, scored = (None if ids is None else images.select(ids) for ids in (fit_ids, eval_ids))
    if fit is None and scored is None:
        fit, scored = map(images.take, split_images(images, 0.5, seed, groups))
    elif fit is None or scored is None:
        given = scored if fit is None else fit
        assert given is not None
        unit = group_numbers(images, groups)
        rest = images.take((~torch.isin(unit, unit[images.locate(given)])).nonzero()[:, 0])
        fit, scored = (rest, given) if fit is None else (given, rest)
    else:
        for side_groups, fault in ((None, "is"), (groups, "belongs to a group that is")):
            both = Images([*fit.ids, *scored.ids])
            unit = images.locate(both) if side_groups is None else group_numbers(both, side_groups)
            for row in torch.isin(unit[len(fit) :], unit[: len(fit)]).nonzero()[:1, 0].tolist():
                raise InputError(f"evaluation image {scored.ids[row]!r} {fault} also among the fit images")
    if not len(fit) or not len(scored):
        raise InputError(
            f"there are {len(fit):,} images to fit on and {len(scored):,} to score on; each side needs some"
            + (", in different groups" if groups else "")
        )
    return fit, scored

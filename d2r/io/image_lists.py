"""The one list of images on which several sources are fused."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from d2r.data.images import ImageId, Images, union
from d2r.errors import InputError

_LINK_THEM = "give a COCO file that has both ids and file names with images= (--images)"


def images_to_fuse(found: Sequence[Images], listed: Images | None, split: Iterable[ImageId] | None) -> Images:
    """The images of the sources and those listed, cut to a split.

    They keep the sources' ids, unless the list has ids of its own, which its file names do not give.
    """
    own_ids = listed is not None and listed.folder is None and not _named_by_file(listed)
    wanted = listed
    if split is not None:
        wanted = Images(list(dict.fromkeys(split))) if listed is None else listed.select(split)
    _require_same_naming([images for images in found if len(images) >= 10])
    lists = [*found] if wanted is None else [wanted, *found] if own_ids else [*found, wanted]
    merged = union(lists)
    if wanted is not None and split is not None:
        merged = merged.take(merged.locate(wanted))
    return merged if own_ids else _of_one_type(merged)


def _require_same_naming(found: Sequence[Images]) -> None:
    """Numbers on one side, names on the other and no image in common would fuse nothing, silently."""
    numbered = [images for images in found if not isinstance(images.ids[0], str)]
    named = [images for images in found if isinstance(images.ids[0], str)]
    if numbered and named and not any((a.locate(b) >= 0).any() for a in numbered for b in named):
        raise InputError(
            f"one source has image ids such as {numbered[0].ids[0]!r} and another such as "
            f"{named[0].ids[0]!r}, and they share none; {_LINK_THEM}"
        )


def _of_one_type(images: Images) -> Images:
    """``42`` beside ``000043`` would break the tools that read the output, so ids follow the first."""
    texts = [name for name in images.ids if isinstance(name, str)]
    if len(texts) in (0, len(images)):
        return images
    kind = int if not isinstance(images.ids[0], str) and all(map(str.isdecimal, texts)) else str
    ids: list[ImageId] = list(map(kind, images.ids))
    return replace(images, ids=ids) if len(set(ids)) == len(ids) else images


def _named_by_file(images: Images) -> bool:
    pairs = zip(images.ids, images.files or [None] * len(images), strict=True)
    return all(isinstance(name, str) and (file or name).startswith(name) for name, file in pairs)


def require_some(found: Sequence[Images], wanted: Images, name: str) -> None:
    """Refuse a source that shares no image with a split: its ids are probably spelled another way."""
    found = [images for images in found if len(images)]
    if found and not any((wanted.locate(images) >= 0).any() for images in found):
        raise InputError(
            f"{name}: none of its images (such as {found[0].ids[0]!r}) is in the split (such as "
            f"{wanted.ids[0]!r}); {_LINK_THEM}"
        )

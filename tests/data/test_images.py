import random

import pytest
import torch

from d2r.data.images import Images, union
from d2r.errors import InputError

COCO = Images([1, 2, 42], ["val/000042.jpg", "val/000001.jpg", "val/x.v2.png"])


@pytest.mark.parametrize("here", [42, "42", "000042", "000042.jpg", "000042.JPG", "C:\\data\\000042.png"])
@pytest.mark.parametrize("there", [42, "42", "000042", "000042.jpg", "./42.jpg"])
def test_spellings_of_one_id_line_up(here, there):
    assert Images([7, here]).locate(Images([there, 8])).tolist() == [1, -1]


@pytest.mark.parametrize(
    ("ids", "rows"),
    [
        ([1, 42], [0, 2]),
        (["000001", "000042"], [1, 0]),
        (["1", "2"], [1, -1]),
        (["/data/val/x.v2.png", "train/000001.jpg"], [2, -1]),
        (["x.v2", "x"], [2, -1]),
    ],
)
def test_numbers_are_ids_and_text_is_a_file_name(ids, rows):
    assert COCO.locate(Images(ids)).tolist() == rows


def test_accents_line_up_however_they_are_stored():
    assert Images([1], ["caf\u00e9.jpg"]).locate(Images(["cafe\u0301"])).tolist() == [0]


def test_lists_with_file_names_line_up_by_them():
    assert COCO.locate(Images([1, 2], ["000001.jpg", "other.jpg"])).tolist() == [1, -1]


def test_ids_that_differ_only_in_padding_suffix_or_folder_stay_apart():
    ids = ["1", "01", "a/1", "b/1", "2.jpg", "2.png"]
    assert Images(ids).locate(Images(ids[::-1])).tolist() == [5, 4, 3, 2, 1, 0]
    assert Images(["1"]).locate(Images(["a/1", "1"])).tolist() == [-1, 0]


@pytest.mark.parametrize("stem", ["1", 1])
def test_an_id_that_could_be_two_images_names_both(stem):
    nested, flat = Images(["a/1.jpg", "b/1.jpg"]), Images([stem])
    for here, there in ((nested, flat), (flat, nested)):
        with pytest.raises(InputError, match=r"'a/1\.jpg' or 'b/1\.jpg'"):
            here.locate(there)


@pytest.mark.parametrize("seed", range(20))
def test_a_union_holds_each_image_once_and_finds_all_again(seed):
    rng = random.Random(seed)
    spellings = [int, str, "{:06d}".format, "{:06d}.jpg".format, "images/{}.png".format]
    numbers = [rng.sample(range(30), rng.randrange(20)) for _ in range(4)]
    lists = [Images(list(map(rng.choice(spellings), some))) for some in numbers]
    merged = union(lists)
    order = list(dict.fromkeys(number for some in numbers for number in some))
    assert len(merged) == len(order)
    for images, some in zip(lists, numbers, strict=True):
        assert merged.locate(images).tolist() == [order.index(number) for number in some]


def test_a_union_keeps_files_and_sizes():
    merged = union(
        [Images([1], ["a.jpg"]), Images([1, 2], sizes=torch.tensor([[3, 4], [5, 6]])), Images([3], ["c.jpg"])]
    )
    assert merged.files == ["a.jpg", None, "c.jpg"] and merged.sizes.tolist() == [[3, 4], [5, 6], [0, 0]]


def test_selecting_an_unknown_image_is_an_error():
    with pytest.raises(InputError, match="image 3 "):
        COCO.select([1, 3])

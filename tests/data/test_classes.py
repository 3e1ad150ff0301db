import pytest
from torchvision.models.detection import SSD300_VGG16_Weights

from d2r.data.class_lists import COCO91, NAME_LISTS
from d2r.data.classes import NO_CLASS, Classes, match_classes
from d2r.errors import InputError

TORCHVISION = dict(enumerate(SSD300_VGG16_Weights.COCO_V1.meta["categories"]))


def test_coco_ids_are_torchvisions():
    assert {label: name for label, name in TORCHVISION.items() if label and name != "N/A"} == COCO91
    matched = match_classes(TORCHVISION, Classes(TORCHVISION), Classes(COCO91))
    assert matched == {label: label if label in COCO91 else None for label in TORCHVISION}


def test_every_voc_class_is_found_in_coco():
    voc = Classes.from_names(name.upper() for name in NAME_LISTS["voc"].values())
    matched = list(match_classes(voc.names, voc, Classes(COCO91)).values())
    assert matched == [5, 2, 16, 9, 44, 6, 3, 17, 62, 21, 67, 18, 19, 4, 1, 64, 20, 63, 7, 72]


def test_the_closest_spelling_wins():
    source, truth = Classes({1: "Sofa", 2: "couch", 3: "a"}), Classes({5: "couch", 6: "sofa", 7: "A", 8: "a"})
    assert match_classes([1, 2, 3], source, truth) == {1: 6, 2: 5, 3: 8}


@pytest.mark.parametrize(
    ("source", "truth", "expected"),
    [
        (Classes(), {1: "cat"}, 1),
        (Classes({1: "LABEL_1"}), {1: "cat"}, 1),
        (Classes({1: "cat"}), {1: "1"}, 1),
        (Classes({1: "dog"}), {1: "cat"}, None),
        (Classes.from_names(["cat"]), {1: "1"}, None),
        (Classes(), {2: "cat"}, None),
    ],
)
def test_ids_count_only_where_a_side_has_no_name(source, truth, expected):
    assert match_classes([1], source, Classes(truth)) == {1: expected}


def test_boxes_without_a_class_belong_to_an_only_class():
    assert match_classes([NO_CLASS], Classes(), Classes({4: "face"})) == {NO_CLASS: 4}
    assert match_classes([NO_CLASS], Classes(), Classes({4: "face", 5: "hand"})) == {NO_CLASS: None}


def test_a_name_that_two_classes_have_is_an_error():
    with pytest.raises(InputError, match="'crane' could be 2 or 3"):
        match_classes([1], Classes.from_names(["crane"]), Classes({2: "crane", 3: "crane"}))

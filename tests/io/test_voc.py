import numpy as np
import pytest

import d2r
from d2r import InputError
from d2r.io.voc import POSES

BOX = "<bndbox><xmin>12.5</xmin><ymin>21</ymin><xmax>60</xmax><ymax>60</ymax></bndbox>"


def xml(about="", box=BOX, width=200):
    size = f"<size><width>{width}</width><height>100</height></size>"
    item = f"<object><name> cat </name>{about}{box}</object>"
    return f"<annotation><filename>old.png</filename>{size}{item}</annotation>"


@pytest.mark.parametrize("about", ["", "<difficult/>", "<difficult>0</difficult>"])
def test_fractional_corners_and_an_empty_difficult_tag(about, put, rows):
    truth = d2r.read_truth(put("a/000001.xml", xml(about)).parent)
    assert rows(truth) == [("000001", "cat", [11.5, 20, 60, 60])]
    assert truth.crowd.tolist() == [False] and not truth.extras
    assert truth.images.files == ["000001.png"] and truth.images.sizes.tolist() == [[100, 200]]


def test_flags_and_poses_survive_and_parts_are_not_objects(put, tmp_path):
    about = "<pose>Left</pose><truncated>1</truncated><occluded>0</occluded><difficult>1</difficult>"
    part = f"<part><name>head</name>{BOX.replace('60', '30')}</part>"
    d2r.write_truth(d2r.read_truth(put("1.xml", xml(about + part))), tmp_path / "out", format="voc")
    truth = d2r.read_truth(tmp_path / "out")
    assert truth.boxes.tolist() == [[11.5, 20, 60, 60]] and truth.crowd.tolist() == [True]
    assert {name: value.item() for name, value in truth.extras.items()} == {
        "truncated": True,
        "occluded": False,
        "pose": POSES.index("Left"),
    }


def test_a_width_of_0_is_an_error_only_where_it_is_needed(put, tmp_path):
    truth = d2r.read_truth(put("1.xml", xml(width=0)))
    d2r.write_truth(truth, tmp_path / "truth.json")
    with pytest.raises(InputError, match="size of image '1'"):
        d2r.write_truth(truth, tmp_path / "labels", format="yolo")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_entities_are_not_expanded(encoding, put):
    text = '<!DOCTYPE annotation [<!ENTITY a "cat">]>' + xml().replace("cat", "&a;")
    with pytest.raises(InputError, match="entities"):
        d2r.read_truth(put("1.xml", text.encode(encoding)))


def test_comments_other_xml_and_strays_do_no_harm(put):
    put("a/pom.xml", "<project/>"), put("a/._1.xml", b"\0\5"), put("a/notes.txt", "hello")
    truth = d2r.read_truth(put("a/1.XML", "\ufeff<!-- checked -->\r\n" + xml()).parent)
    assert list(truth.images.ids) == ["1"] and len(truth) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (xml(box=""), "object 1: <xmin> is missing"),
        (xml(box=BOX.replace("21", "top")), "object 1: <ymin> is 'top'"),
        (xml(box=BOX.replace("21", "1,021")), "object 1: <ymin> is '1,021'"),
        (xml(box=BOX.replace("21", "nan")), "object 1: the box .* NaN"),
        (xml().replace(" cat ", ""), "object 1: <name> is missing"),
        (xml()[:-5], "not valid XML"),
    ],
)
def test_bad_annotations_are_named(content, message, put):
    put("a/1.xml", xml())
    with pytest.raises(InputError, match=rf"2\.xml: .*{message}"):
        d2r.read_truth(put("a/2.xml", content).parent)


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("comp4_det_test_{}", ["hot_dog", "police_car"]),
        ("det_val_{}", ["helmet"]),
        ("fel_v4_VOC2007_{}_det", ["car", "train"]),
        ("fel_v4_VOC2007_{}_det", ["car"]),
        ("ts07full-{}-st0", ["cat", "dining_table"]),
        ("{}", ["train", "cat"]),
        ("run1_{}", ["dog", "hot_dog"]),
    ],
)
def test_the_class_is_found_in_a_result_files_name(pattern, names, put, rows):
    for name in names:
        path = put(f"a/{pattern.format(name)}.txt", "000001   -1.5\t21 21 60 60\r\n\r\n")
    expected = [("000001", name, -1.5, [20, 20, 60, 60]) for name in sorted(names)]
    assert sorted(rows(d2r.read_detections(path.parent))) == expected


def test_given_names_tell_where_a_class_starts(put):
    put("a/x_traffic_light.txt", "000001 1 1 1 5 5")
    folder = put("a/x_traffic_sign.txt", "000001 1 1 1 5 5").parent
    found = d2r.read_detections(folder, names=["traffic light", "traffic sign"])
    assert list(found.classes.names.values()) == ["traffic_light", "traffic_sign"]


def test_annotations_are_not_read_as_no_detections(put):
    for format in (None, "voc"):
        with pytest.raises(InputError, match=r"ground truth|no \.txt files"):
            d2r.read_detections(put("a/1.xml", xml()).parent, format=format)


def test_two_runs_in_one_folder_are_refused(put):
    put("a/comp3_det_test_cat.txt", "1 1 1 1 5 5")
    with pytest.raises(InputError, match="both hold the class 'cat'"):
        d2r.read_detections(put("a/comp4_det_test_cat.txt", "1 1 1 1 5 5").parent)


@pytest.mark.parametrize("name", ["ssd300", "yolov2", "mkl", "dpm-v4"])
def test_real_results_agree_with_numpy(name, real_data):
    (path,) = (real_data / "voc07/detections" / name).glob("*bicycle*")
    found, values = d2r.read_detections(path), np.loadtxt(path)
    assert found.classes.names == {1: "bicycle"}
    assert np.array_equal(found.scores, values[:, 1])
    assert np.array_equal(found.boxes, values[:, 2:] - [1, 1, 0, 0])

"""labelme, CVAT, the folders that labelling tools export, compression, and formats that are not read."""

import gzip
import json

import pytest
import torch

import d2r
from d2r import Images, InputError
from d2r.io.formats import xml

A = [20, 20, 60, 60]
IMAGES = Images(["a"], ["a.jpg"], torch.tensor([[100, 200]]))
RESULT = {"image_id": "a", "category_id": 1, "bbox": [20, 20, 40, 40], "score": 0.5}
COCO = {
    "images": [{"id": "a"}],
    "annotations": [{"image_id": "a", "category_id": 1, "bbox": [20, 20, 40, 40]}],
    "categories": [{"id": 1, "name": "cat"}],
}
VOC = (
    "<annotation><object><name>cat</name><bndbox>"
    "<xmin>21</xmin><ymin>21</ymin><xmax>60</xmax><ymax>60</ymax></bndbox></object></annotation>"
)
BOX = '<box label="cat" occluded="0" xtl="20" ytl="20" xbr="60" ybr="60"/>'


def cvat(shapes=BOX):
    labels = "".join(f"<label><name>{name}</name></label>" for name in ("cat", "dog"))
    images = (
        f'<image id="0" name="a.jpg" width="200" height="100">{shapes}</image><image id="1" name="b.jpg"/>'
    )
    return f"<annotations><meta><job><labels>{labels}</labels></job></meta>{images}</annotations>"


def labelme(*shapes):
    listed = [
        {"label": "cat", "shape_type": kind, "points": p, "group_id": group} for kind, p, group in shapes
    ]
    return json.dumps({"shapes": listed, "imagePath": "..\\old.png", "imageHeight": 100, "imageWidth": 200})


def test_labelme_shapes_give_their_boxes(put, rows, caplog):
    text = labelme(
        ("rectangle", [[60, 20], [20, 60]], None),
        ("circle", [[40, 40], [52, 56]], None),
        ("polygon", [[20, 20], [30, 20], [30, 30]], 1),
        ("polygon", [[50, 50], [60, 50], [60, 60]], 1),
        ("point", [[5, 5]], None),
    )
    put("a/empty.json", labelme()), put("a/settings.json", "{}")
    truth = d2r.read_truth(put("a/a.json", text).parent)
    assert rows(truth) == [("a", "cat", A)] * 3 and "1 point" in caplog.text
    assert truth.images.files == ["a.png", "empty.png"] and truth.images.sizes.tolist() == [[100, 200]] * 2
    with pytest.raises(InputError, match="are ground truth"):
        d2r.read_detections(put("a/a.json", text))
    with pytest.raises(InputError, match=r"b\.json: is not labelme"):
        d2r.read_truth(put("a/b.json", text[:-9]).parent)


def test_cvat_shapes_give_their_boxes(put, rows, caplog):
    shapes = (
        f'{BOX}<polygon label="cat" points="20,20;60,30;40,60"/><tag label="day"/>'
        '<ellipse label="cat" cx="40" cy="40" rx="20" ry="20"/>'
        '<mask label="cat" rle="1, 2" left="20" top="20" width="40" height="40"/>'
    )
    truth = d2r.read_truth(put("annotations.xml", cvat(shapes)))
    assert rows(truth) == [("a", "cat", A)] * 4 and not caplog.text
    assert truth.images.ids == ["a", "b"] and list(truth.classes.names.values()) == ["cat", "dog"]
    turned = '<box label="cat" xtl="0" ytl="10" xbr="40" ybr="30" rotation="90"/>'
    boxes = d2r.read_truth(put("annotations.xml", cvat(turned))).boxes
    assert boxes[0].tolist() == pytest.approx([10, 0, 30, 40]) and "1 rotated" in caplog.text


def test_cvat_names_may_have_an_ampersand(put, rows):
    text = cvat().replace("cat", "R&amp;D").replace("a.jpg", "a&amp;b.jpg")
    assert rows(d2r.read_truth(put("annotations.xml", text))) == [("a&b", "R&D", A)]


def test_cvat_accents_may_be_typed_either_way(put):
    text = cvat(BOX.replace("cat", "caf\u00e9")).replace(">cat<", ">cafe\u0301<")
    assert list(d2r.read_truth(put("annotations.xml", text)).classes.names.values()) == ["caf\u00e9", "dog"]


def long_cvat(images=3000):
    """Several pieces long, with a line an image. Image n has a box at x = n, and every seventh a polygon."""
    lines = []
    for n in range(images):
        shapes = f'<box label="été" xtl="{n}" ytl="{" +1." if n == 2000 else 1}" xbr="{n + 5}" ybr="6"/>'
        shapes += '<polygon label="cat" points="1,2;3,4;2,9"/><points label="cat"/>' * (n % 7 == 0)
        spare = f'<image name="spare" width="9" height="9">{BOX}</image>'
        note = f"<!-- {spare} -->" if n % 2 else f"<note><![CDATA[{spare}]]></note>"
        lines.append(f'{note}<image name="{n}.jpg" width="4000" height="9">{shapes}</image>')
    start = '<?xml version="1.0" encoding="ISO-8859-1"?><annotations>'
    return "\n".join([start, *lines, '<image name="last>.jpg"/></annotations>'])


def test_a_long_cvat_file_is_read_in_pieces_as_one(tmp_path, caplog):
    (path := tmp_path / "annotations.xml").write_text(long_cvat(), "latin-1")
    assert len(xml._cuts(path.read_bytes(), "image")) > 3
    truth = d2r.read_truth(path)
    expected = [
        (n, *row)
        for n in range(3000)
        for row in [("été", [n, 1, n + 5, 6]), ("cat", [1, 2, 3, 9])][: 1 + (n % 7 == 0)]
    ]
    names = [truth.classes.names[label] for label in truth.labels.tolist()]
    assert list(zip(truth.image.tolist(), names, truth.boxes.tolist(), strict=True)) == expected
    assert truth.images.ids == [*map(str, range(3000)), "last>"] and "429 points" in caplog.text


@pytest.mark.parametrize("first", ["", "<meta><image>cover.jpg</image></meta>"])
def test_a_long_cvat_file_may_have_more_than_images(first, tmp_path):
    late = '<meta><labels><label><name>dog</name></label></labels></meta><image name="2500.jpg"'
    text = (
        long_cvat().replace("<annotations>", f"<annotations>{first}").replace('<image name="2500.jpg"', late)
    )
    (path := tmp_path / "annotations.xml").write_text(text, "latin-1")
    truth = d2r.read_truth(path)
    assert len(truth) == 3429 and "dog" in truth.classes.names.values()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('xtl="2900"', 'xtl="many"', "line 2902: <box> lacks a value"),
        ('xtl="2900"', "xtl=2900", "not valid XML.*line 2902"),
        ('label="été" xtl="2900"', 'xtl="2900"', "a shape has no label"),
        ("</annotations>", "", "not valid XML.*line 3002"),
    ],
)
def test_a_fault_late_in_a_cvat_file_is_named(old, new, message, tmp_path):
    (path := tmp_path / "annotations.xml").write_text(long_cvat().replace(old, new), "latin-1")
    with pytest.raises(InputError, match=message):
        d2r.read_truth(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (cvat("\n" + BOX.replace('xtl="20"', "")), "line 2: <box> lacks a value"),
        (cvat()[:-5], "not valid XML"),
        ('<!DOCTYPE a [<!ENTITY e "x">]>' + cvat()[cvat().index("<annotations") :], "XML entities"),
        (cvat().replace("b.jpg", "a.jpg"), "two images are called"),
        (f'<annotations><track label="cat">{BOX}</track></annotations>', "CVAT for images"),
    ],
)
def test_bad_cvat_is_named(text, message, put):
    with pytest.raises(InputError, match=message):
        d2r.read_truth(put("annotations.xml", text))


@pytest.mark.parametrize(
    "files",
    [
        {"valid/_annotations.coco.json": json.dumps(COCO), "train/_annotations.coco.json": "{}"},
        {"train/_annotations.coco.json": json.dumps(COCO), "README.roboflow.txt": "Exported"},
        {"valid/a.xml": VOC, "train/z.xml": VOC},
        {"valid/_annotations.csv": "filename,class,xmin,ymin,xmax,ymax\na,cat,20,20,60,60"},
        {"valid/a.txt": "0 0.2 0.4 0.2 0.4", "valid/_darknet.labels": "cat"},
        {"annotations/instances_default.json": json.dumps(COCO), "images/default/a.jpg": ""},
        {"annotations/instances_val.json": json.dumps(COCO), "annotations/instances_train.json": "{}"},
        {"task/Annotations/a.xml": VOC, "task/labelmap.txt": "cat:0,0,0::", "task/ImageSets/Main/x.txt": "a"},
        {"obj_train_data/a.txt": "0 0.2 0.4 0.2 0.4", "obj.names": "cat", "train.txt": "data/a.jpg"},
        {"labels/a.txt": "0 0.2 0.4 0.2 0.4", "classes.txt": "cat", "notes.json": "{}"},
        {"annotations.xml": cvat(), "images/a.jpg": ""},
    ],
)
def test_an_exports_folder_is_read(files, put, tmp_path, rows):
    for name, text in files.items():
        put(name, text)
    assert rows(d2r.read_truth(tmp_path, images=IMAGES)) == [("a", "cat", A)]


def test_a_folder_with_several_candidates_names_them(put, tmp_path):
    put("a.json", json.dumps(COCO)), put("b.json", json.dumps(COCO))
    with pytest.raises(InputError, match=r"give one: a\.json, b\.json"):
        d2r.read_truth(tmp_path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps([RESULT] * 2)),
        ("a.jsonl", f"{json.dumps(RESULT)}\r\n\r\n" * 2),
        ("a.json", f"{json.dumps(RESULT)}\n" * 2),
        ("a.csv", "title\nimage,class,score,x,y,w,h\n" + "a,1,0.5,20,20,40,40\n" * 2),
    ],
)
def test_compressed_files_and_json_lines(name, text, put, rows):
    packed = gzip.compress(text.encode())
    for path in (put(name, text), put(f"{name}.gz", packed)):
        assert rows(d2r.read_detections(path)) == [("a", 1, 0.5, A)] * 2
    with pytest.raises(InputError, match=r"\.gz: cannot read"):
        d2r.read_detections(put(f"{name}.gz", packed[:-20]))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '[{"image": "a.jpg", "annotations": [{"label": "cat", "coordinates": {"x": 1}}]}]'),
        ("a.json", '[{"frame_id": 1, "filename": "a.jpg", "objects": []}]'),
        ("a.json", '[{"id": 1, "annotations": [{"result": []}], "data": {"image": "a.jpg"}}]'),
        ("a.txt", "0--Parade/a.jpg\n1\n449 330 122 149 0 0 0 0 0 0"),
        ("a.txt", "a\n1\n449 330 122 149 0.9"),
        ("a.npy", ""),
    ],
    ids=["CreateML", "darknet", "Label Studio", "WIDER FACE", "WIDER FACE results", "other"],
)
@pytest.mark.parametrize("read", [d2r.read_detections, d2r.read_truth])
def test_other_formats_are_told_what_is_read(name, text, read, put):
    with pytest.raises(InputError, match=r"formats that d2r reads are .*coco.*labelme") as error:
        read(put(name, text))
    assert "--fields" not in str(error.value)

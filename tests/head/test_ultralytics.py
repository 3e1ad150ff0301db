from functools import partial

import numpy as np
import pytest
import supervision as sv
import torch
from PIL import Image
from torch.testing import assert_close
from torchvision.ops import box_iou, masks_to_boxes

import d2r
from benchmarks.offline import import_ultralytics
from d2r.data.adapters import as_fields
from d2r.geometry import ROTATED
from tests.head.models import NAMES, mask_rcnn, scene, tiny_yolo, yolo_project

YOLO = import_ultralytics().YOLO
IMAGE, BOXES, LABELS = scene(np.random.default_rng(3))


@pytest.fixture
def project(tmp_path_factory):
    return yolo_project(tmp_path_factory.getbasetemp())


@pytest.fixture
def models(project):
    return {name: YOLO(project / f"{name}.pt") for name in "ab"}


def with_head(head, trained, folder):
    """A model for masks or poses, with the trained model's boxes. Each mask fills its box."""
    model = tiny_yolo(folder, head)
    model.model.load_state_dict(trained.model.state_dict(), strict=False)
    if head == "Segment":
        for layer in (model.model.model[-1].proto.cv3.bn, model.model.model[-1].cv4[0][-1]):
            layer.weight.data.zero_(), layer.bias.data.fill_(1)
    return model


def assert_finds_the_objects(result, boxes=BOXES, labels=LABELS):
    found = d2r.to_supervision(result)[: len(boxes)]
    iou, row = box_iou(torch.as_tensor(boxes), torch.from_numpy(found.xyxy)).max(1)
    assert (iou > 0.6).all() and found["class_name"][row].tolist() == [NAMES[label] for label in labels]


def test_a_model_gets_the_same_pixels_from_every_kind_of_image(models, tmp_path):
    Image.fromarray(IMAGE).save(file := tmp_path / "image.png")
    own = models["a"](file, conf=0.001)[0].boxes.cpu()  # ultralytics picks the GPU by itself
    assert own.conf.min() < 0.01
    planes = torch.from_numpy(IMAGE).permute(2, 0, 1)
    mixed = d2r.Ensemble({**models, "rcnn": mask_rcnn()})
    mixed.detectors[2][0].classes = {1: "cat", 2: "dog"}
    expected = mixed(file)
    for image in (file, Image.open(file), IMAGE, planes, planes / 255):
        (result,) = d2r.View(models["a"])([image])
        assert_close((result["boxes"], result["scores"]), (own.xyxy, own.conf))
        assert_close(mixed([image])[0]["boxes"], expected[0]["boxes"])


def test_an_ensemble_without_labels_keeps_each_class_by_its_name(models):
    head = models["b"].model.model[-1].cv3[0][-1]
    head.weight.data, head.bias.data = head.weight.data.roll(1, 0), head.bias.data.roll(1, 0)
    models["b"].model.names = dict(enumerate(np.roll(NAMES, 1).tolist()))
    model = d2r.Ensemble({**models, "flipped": d2r.View(models["b"], flip=True)})
    assert_finds_the_objects(model(IMAGE)[0])
    assert_finds_the_objects(torch.nn.Sequential(model).train().eval()(IMAGE)[0])  # and starts no training


def test_options_and_scales_reach_the_model(models):
    model = models["a"]
    assert d2r.View(partial(model, conf=0.3))(IMAGE)[0]["scores"].min() > 0.3
    for detector, side in ((model, 128), (partial(model.predict, imgsz=96), 192)):
        d2r.View(d2r.View(detector, scale=2), flip=True)(IMAGE)
        assert model.predictor.imgsz == [side, side]


def test_tiles_find_what_the_whole_image_shows_too_small(models):
    image = np.random.default_rng(0).integers(0, 100, (256, 256, 3), dtype=np.uint8)
    image[90:154, 120:184] = IMAGE
    (result,) = d2r.Ensemble({"whole": models["a"], "tiles": d2r.Tiles(models["a"], 64, 0.5)})(image)
    assert_finds_the_objects(result, BOXES + np.tile([120, 90], 2))


@pytest.mark.parametrize("shape", [(80, 128), (128, 72)])
def test_masks_lose_their_letterbox(models, tmp_path, shape):
    image = np.array(Image.fromarray(IMAGE).resize(shape[::-1]))
    model = with_head("Segment", models["a"], tmp_path)
    own = model(image[..., ::-1].copy(), conf=0.05, rect=False, retina_masks=False)[0]
    masks = as_fields(own)["masks"]
    assert masks.shape == (len(own), *shape) != own.masks.data.shape and len(own)
    assert (box_iou(masks_to_boxes(masks[:2]), own.boxes.xyxy[:2]).diag() > 0.75).all()
    assert (masks.cpu().numpy() == sv.Detections.from_ultralytics(own).mask).mean() > 0.99


def test_masks_poses_and_tracks_go_back_to_both_libraries(models, tmp_path):
    segment, pose = (with_head(head, models["a"], tmp_path) for head in ("Segment", "Pose"))
    (masked,) = d2r.Ensemble({"tracked": partial(segment.track, persist=True)})(IMAGE)
    own = sv.Detections.from_ultralytics(segment.predictor.results[0])[masked["index"].numpy()]
    for found in (
        d2r.to_supervision(masked),
        sv.Detections.from_ultralytics(d2r.to_ultralytics(masked, IMAGE)),
    ):
        assert len(found) == len(segment.predictor.results[0]) > 0
        assert found.tracker_id.tolist() == own.tracker_id.tolist()
        assert np.array_equal(found.mask, own.mask) and np.array_equal(found["class_name"], own["class_name"])
        for annotator in (sv.BoxAnnotator(), sv.LabelAnnotator(), sv.MaskAnnotator()):
            assert (annotator.annotate(IMAGE.copy(), found) != IMAGE).any()
    assert (d2r.to_ultralytics(masked, IMAGE).plot() != IMAGE[..., ::-1]).any()
    (posed,) = d2r.Ensemble({"pose": pose})(IMAGE)
    points = pose(IMAGE[..., ::-1].copy(), conf=0.001)[0].keypoints.data.cpu()
    assert_close(d2r.to_ultralytics(posed, IMAGE).keypoints.data, points[posed["index"]])


def test_masks_of_unlike_sources_and_empty_results_convert(models, tmp_path):
    rcnn = mask_rcnn()
    rcnn.classes = {1: "cat", 2: "dog"}
    model = d2r.Ensemble(
        {"yolo": with_head("Segment", models["a"], tmp_path), "rcnn": rcnn, "b": models["b"]}
    )
    found = d2r.to_supervision(model(IMAGE)[0])
    assert found.mask.shape == (len(found), 64, 64) and found.mask[found["source"] == 0].any((1, 2)).all()
    (nothing,) = model(IMAGE, max_detections=0)
    assert len(d2r.to_supervision(nothing)) == len(d2r.to_ultralytics(nothing, IMAGE)) == 0


def test_a_model_without_boxes_is_named():
    with pytest.raises(d2r.InputError, match=r"sorter: .*'classify'"):
        d2r.Ensemble({"sorter": YOLO("yolo11n-cls.yaml")})(IMAGE)


def test_an_obb_model_s_boxes_keep_their_corners(tmp_path):
    model = partial(YOLO("yolo11n-obb.yaml"), imgsz=64, max_det=5)
    for branch in model.func.model.model[-1].cv3:
        branch[-1].bias.data.zero_()  # so that the untrained model reports something
    own = model(IMAGE[..., ::-1].copy(), verbose=False)[0].cpu()
    (fused,) = d2r.Ensemble({"a": model, "flipped": d2r.View(model, flip=True)}, refine=False)(IMAGE)
    mine = fused["source"] == 0
    corners = d2r.to_ultralytics(fused, IMAGE).obb.xyxyxyxy[mine]
    assert mine.any() and corners.allclose(own.obb.xyxyxyxy[fused["index"][mine]], atol=1e-3)
    own.save_txt(tmp_path / "out/0.txt", save_conf=True)
    images = d2r.Images(["0"], sizes=torch.tensor([IMAGE.shape[:2]]))
    read = d2r.read_detections(tmp_path / "out", images=images, format="yolo-obb", normalized=True)
    assert ROTATED.iou(read.boxes.float(), d2r.Detections.from_list([own]).boxes).min() > 0.999
    assert (
        d2r.collect({"a": model}, [([IMAGE], [{"boxes": read.boxes, "labels": read.labels}])])[1].geometry
        == ROTATED
    )
    with pytest.raises(d2r.InputError, match="Tiles joins only aligned boxes, not rotated"):
        d2r.Tiles(model)(IMAGE)


def test_collect_scores_a_model_as_its_own_validation_does(models, project, tmp_path):
    found, truth = d2r.collect(models, project / "data.yaml")
    own = models["a"].val(data=project / "data.yaml", plots=False, rect=False, project=tmp_path)
    assert pytest.approx(own.box.map50, abs=0.03) == d2r.evaluate(found["a"], truth).AP50
    assert_finds_the_objects(d2r.Ensemble(models, d2r.fit(found, truth, progress=False))(IMAGE)[0])

    folder, labels = project / "images/val", project / "labels/val"
    for given in (labels, truth):
        again, same = d2r.collect(models, folder, given, classes=NAMES)
        assert d2r.evaluate(again["a"], same).mAP == pytest.approx(d2r.evaluate(found["a"], truth).mAP)
    again, nothing = d2r.collect(models, folder)
    assert nothing is None and again["b"].boxes.equal(found["b"].boxes)


def test_a_fit_on_val_files_fuses_predict_files_with_no_option(models, project, tmp_path):
    from d2r.cli import main

    data, folder = project / "data.yaml", project / "images/val"
    live = {}
    for name, model in models.items():
        model.val(data=data, save_json=True, plots=False, project=tmp_path / "val", name=name)
        options = {"conf": 0.001, "save_txt": True, "save_conf": True}
        live[name] = model.predict(folder, **options, project=tmp_path / "predict", name=name)
    fuser, out = tmp_path / "fuser.d2r", tmp_path / "fused.json"
    validated = [f"{name}={tmp_path}/val/{name}/predictions.json" for name in models]
    predicted = [f"{name}={tmp_path}/predict/{name}/labels" for name in models]
    assert not main(["fit", *validated, "--truth", str(data), "--out", str(fuser)])
    assert not main(["fuse", str(fuser), *predicted, "--images", str(folder), "--out", str(out)])
    truth = d2r.read_truth(data)
    from_results = d2r.Detections.from_list(d2r.Fuser.load(fuser)(live), truth.images)
    for fused in (d2r.read_detections(out), from_results):
        assert min(d2r.evaluate(fused, truth).per_class.values()) > 0.4

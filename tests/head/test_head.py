import copy
import pickle

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torchvision.ops import masks_to_boxes

import d2r
from d2r.pipeline.calibrate import Calibrate
from d2r.pipeline.suppress import Suppress
from tests.head.models import mask_rcnn

SIMPLE = [Calibrate(), Suppress()]


def bright_patch(images):
    masks = [image[:1] > 0.5 for image in images]
    past = torch.tensor([0, 0, 1, 1], device=images[0].device)
    return [{"boxes": masks_to_boxes(m) + past, "scores": [0.9], "labels": [1], "masks": m} for m in masks]


def loader(count=6):
    random, items = torch.Generator().manual_seed(0), []
    for number in range(count):
        x, y = (2 * torch.randint(12, (2,), generator=random)).tolist()
        image = 0.1 * torch.rand(3, 64, 80, generator=random)
        image[:, y : y + 32, x : x + 24] = 1
        target = {"boxes": torch.tensor([[x, y, x + 24.0, y + 32]]), "labels": torch.tensor([1])}
        items.append((image, target | {"image_id": torch.tensor([100 + number])}))
    return DataLoader(items, 4, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))


@pytest.fixture(scope="module")
def model():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        detector = mask_rcnn()
    detectors = {"rcnn.v1": detector, "flipped": d2r.View(detector, flip=True), "patch": bright_patch}
    found, truth = d2r.collect(detectors, loader(), classes=["background", "patch", "other"])
    assert detector.training and truth.images.ids == list(range(100, 106))
    return d2r.Ensemble(detectors, d2r.fit(found, truth, SIMPLE, progress=False))


@pytest.fixture
def images():
    return list(next(iter(loader()))[0][:2])


def test_from_models_to_a_head(model, images):
    fused, targets = model(torch.stack(images)), next(iter(loader()))[1]
    for result, target in zip(fused, targets, strict=False):
        assert_close(result["boxes"][:1], target["boxes"])
        assert len(result["masks"]) == len(result["boxes"]) > 1
    assert model([]) == []
    assert [len(result["boxes"]) for result in model(images, max_detections=1)] == [1, 1]


def test_it_survives_copies_and_modes(model, images, device):
    def main(results):
        return [{name: result[name].cpu() for name in ("boxes", "scores", "labels")} for result in results]

    expected, blank = main(model(images)), copy.deepcopy(model)
    for tensor in blank.state_dict().values():
        tensor.zero_()
    blank.load_state_dict(model.state_dict())
    for twin in (blank, copy.deepcopy(model).train(), pickle.loads(pickle.dumps(model))):
        assert_close(main(twin(images)), expected)
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
        low = main(blank.to(device)([image.to(device) for image in images]))
    assert low[0]["boxes"].dtype == torch.float32 and low[0]["boxes"][0].equal(expected[0]["boxes"][0])


def test_a_step_through_the_head_changes_the_detector(model, images):
    model = copy.deepcopy(model).train()
    detector = model.detectors[model.fuser.sources.index("rcnn.v1")][0]
    before = copy.deepcopy(detector.state_dict())
    optimizer = torch.optim.SGD(detector.parameters(), 0.1)
    sum(result["scores"].log().sum() + result["boxes"].mean() for result in model(images)).backward()
    optimizer.step()
    changed = {name for name, tensor in detector.state_dict().items() if not tensor.equal(before[name])}
    heads = {f"roi_heads.box_predictor.{name}.weight" for name in ("cls_score", "bbox_pred")}
    assert {"backbone.0.weight", *heads} <= changed and "backbone.1.running_mean" not in changed


def test_replicated_and_absent_detectors(model, images):
    fused = d2r.Ensemble({"rcnn.v1": None, "flipped": None, "patch": [bright_patch] * 2}, model.fuser)(images)
    assert fused[0]["replicate"].tolist() == [0] and fused[0]["masks"].sum() == 24 * 32
    with pytest.raises(d2r.InputError, match=r"missing \['flipped', 'rcnn.v1'\]"):
        d2r.Ensemble({"patch": bright_patch}, model.fuser)


@pytest.mark.parametrize(("flip", "scale"), [(True, 1), (False, 0.5), (True, 2)])
def test_a_view_maps_boxes_and_masks_back(images, flip, scale):
    for seen, plain in zip(
        d2r.View(bright_patch, flip=flip, scale=scale)(images), bright_patch(images), strict=True
    ):
        assert_close(seen["boxes"], plain["boxes"])
        assert (seen["masks"] != plain["masks"]).sum() <= 4


def test_a_scaled_view_is_not_undone_by_the_detector_s_own_resize(images):
    detector, heights = mask_rcnn().eval(), []
    detector.backbone.register_forward_pre_hook(lambda _, inputs: heights.append(inputs[0].shape[2]))
    d2r.View(detector, scale=2)(images), detector(images)
    assert heights == [128, 64]


class Brightness(d2r.Feature):
    def columns(self, layout):
        return ["brightness"]

    def compute(self, pool):
        self.seen = list(pool.pixels)
        return torch.stack([image.mean() for image in pool.pixels]).to(pool.scores)[pool.image, None]


def test_pixels_reach_the_stages_in_the_fit_and_in_the_head(images):
    found, truth = d2r.collect({"patch": bright_patch}, loader(), keep_pixels=True)
    fuser = d2r.fit(found, truth, [Brightness()], progress=False)
    d2r.Ensemble({"patch": bright_patch}, fuser)(images)
    assert_close(fuser.stages[0].seen, images)


def test_a_loader_with_the_default_collation_is_told_what_to_do():
    with pytest.raises(d2r.InputError, match="collate_fn"):
        d2r.collect({"patch": bright_patch}, DataLoader(loader().dataset, 2))


def test_real_detr_on_real_images(real_data):
    from PIL import Image
    from torchvision.transforms.functional import pil_to_tensor

    detr = d2r.TransformersDetector.from_pretrained("facebook/detr-resnet-50", scale=0.3)
    folder = real_data / "voc07"
    ids = d2r.read_ids(folder / "splits/images-fit.txt")[:3]
    files = [str(name).zfill(6) for name in ids]
    labelled = [d2r.read_truth(folder / f"Annotations/{name}.xml") for name in files]
    names = sorted({name for one in labelled for name in one.classes.names.values()})
    targets = [
        {
            "boxes": one.boxes,
            "labels": [names.index(one.classes.names[label]) for label in one.labels.tolist()],
        }
        for one in labelled
    ]
    images = [pil_to_tensor(Image.open(folder / f"JPEGImages/{name}.jpg")) for name in files]
    views = {"detr": detr, "flipped": d2r.View(detr, flip=True, scale=1.2)}
    found, truth = d2r.collect(
        views, [([image], [target]) for image, target in zip(images, targets, strict=True)], classes=names
    )
    assert [len(table) for table in found.values()] == [300, 300]  # no floor of 0.5
    assert all(d2r.evaluate(table, truth).AP50 > 0.5 for table in found.values())
    model = d2r.Ensemble(views, d2r.fit(found, truth, hold_out=0, progress=False))
    with torch.inference_mode():
        (fused,) = model([images[0] / 255])
    assert_close(fused["boxes"][:1], model.fuser(found).boxes[:1], atol=0.01, rtol=0)


def test_a_path_in_place_of_the_fuser_is_named():
    with pytest.raises(d2r.InputError, match=r"Fuser\.load, not str"):
        d2r.Ensemble({"plain": None}, "fuser.d2r")


def test_without_a_fuser_the_general_one_is_used(images):
    model = d2r.Ensemble({"plain": bright_patch, "flipped": d2r.View(bright_patch, flip=True)})
    for fused, own in zip(model(images, min_score=0.5), bright_patch(images), strict=True):
        assert_close(fused["boxes"], own["boxes"], atol=1, rtol=0)
        assert fused["labels"].tolist() == [1]


def test_a_detector_can_be_added_to_a_fitted_fuser(images):
    def corner(images):
        return [{"boxes": [[70, 50, 80, 64]], "scores": [0.9], "labels": [1]}] * len(images)

    fuser = d2r.fit(*d2r.collect({"patch": bright_patch}, loader(30)), progress=False)
    model = d2r.Ensemble({"corner": corner, "patch": bright_patch}, fuser)
    fused = model(images, refine=False)[0]
    assert fused["boxes"][fused["source"] == model.sources.index("corner")].tolist() == [[70, 50, 80, 64]]
    with pytest.raises(d2r.InputError, match="pacth"):
        d2r.Ensemble({"pacth": bright_patch}, fuser)


def test_a_class_without_objects_is_kept_unless_a_class_list_leaves_it_out(images):
    def with_a_rare_class(images):
        return [
            {"boxes": [*r["boxes"].tolist(), [70, 50, 80, 64]], "scores": [0.9, 0.8], "labels": [1, 2]}
            for r in bright_patch(images)
        ]

    detectors = {"rare": with_a_rare_class}
    for classes, expected in ((None, {1, 2}), ({1: "patch"}, {1})):
        fuser = d2r.fit(*d2r.collect(detectors, loader(30), classes=classes), "nms", progress=False)
        assert set(d2r.Ensemble(detectors, fuser)(images)[0]["labels"].tolist()) == expected


def test_names_given_to_collect_still_hold_in_the_ensemble(images):
    def misnamed(images):
        return [result | {"names": {1: "blob"}} for result in bright_patch(images)]

    names = {"classes": {1: "patch"}, "detector_classes": {"own": {1: "patch"}}}
    fuser = d2r.fit(*d2r.collect({"own": misnamed}, loader(30), **names), "nms", progress=False)
    found = d2r.to_supervision(d2r.Ensemble({"own": misnamed}, fuser)(images)[0])
    assert found["class_name"].tolist() == ["patch"]

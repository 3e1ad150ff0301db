import sys

import pytest
import timm
import torch
import torchvision

import d2r
from d2r.features.convnet import ConvNet, architecture_of
from d2r.training.seeding import repeatable


def test_weights_that_are_missing_or_wrong_are_an_error(tmp_path):
    backbone = ConvNet("shufflenet_v2_x0_5", "roi", 96)
    with pytest.raises(d2r.InputError, match="cannot get the weights"):
        backbone.load(str(tmp_path / "none.pth"))
    torch.save({"other": torch.zeros(1)}, tmp_path / "other.pth")
    with pytest.raises(d2r.InputError, match="not weights of torchvision's shufflenet"):
        backbone.load(str(tmp_path / "other.pth"))
    assert architecture_of("mine.pth") is None
    names = ["resnet18", "timm/resnet18.a1_in1k", "cache/resnet18-f37072fd.pth", "resnet18/model.safetensors"]
    assert set(map(architecture_of, names)) == {"resnet18"}


@pytest.mark.parametrize(
    ("architecture", "maps", "penultimate"),
    [
        ("alexnet", (256, 256), 4096),
        ("resnet50", (1024, 2048), 2048),
        ("mobilenet_v3_small", (48, 576), 1024),
        ("efficientnet_b0", (112, 1280), 1280),
    ],
)
def test_which_layers_are_read(architecture, maps, penultimate):
    with torch.device("meta"):
        image = torch.zeros(1, 3, 224, 224)
        assert tuple(grid.shape[1] for grid in ConvNet(architecture, "roi", 224)(image)) == maps
        assert ConvNet(architecture, "crop", 224).embed(image).shape == (1, penultimate)


def test_a_crop_is_described_as_timm_describes_it():
    name = "timm/resnet18.a1_in1k"
    backbone = ConvNet("resnet18", "crop", 64)
    backbone.load(name)
    image = torch.rand(3, 100, 140, generator=torch.Generator().manual_seed(0))
    crop = torchvision.transforms.functional.normalize(
        image[None, :, 20:84, 50:114], timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
    )
    expected = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()(crop)
    described = backbone.describe_crops(image, torch.tensor([[50 / 140, 0.2, 114 / 140, 0.84]]))
    torch.testing.assert_close(described.square(), expected / expected.sum(), atol=1e-5, rtol=1e-3)


def test_a_fit_on_a_gpu_pools_with_the_kernel(monkeypatch):
    backbone, boxes = ConvNet("squeezenet1_1", "roi", 96), torch.tensor([[0.1, 0.2, 0.7, 0.9]])
    (maps,) = backbone.maps([torch.rand(3, 80, 80)])
    expected = backbone.describe(maps, boxes)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.delattr(sys.modules["torchvision.ops.roi_align"], "_roi_align")  # the form that is compiled
    with repeatable():
        assert torch.equal(backbone.describe(maps, boxes), expected)


def test_images_of_one_shape_are_a_batch_and_get_their_own_maps():
    backbone, batches = ConvNet("squeezenet1_1", "roi", 96), []
    backbone.register_forward_pre_hook(lambda _, given: batches.append(len(given[0])))
    images = [torch.rand(3, *size) for size in ((80, 80), (60, 120), (200, 200), (80, 80))]
    together = backbone.maps(images)
    assert batches == [3, 1]
    torch.testing.assert_close(
        together, [backbone.maps([image])[0] for image in images], atol=1e-4, rtol=1e-4
    )

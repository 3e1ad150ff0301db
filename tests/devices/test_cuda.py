"""Fits on a real GPU."""

import warnings

import pytest
import torch
import torchvision
from pytorch_lightning import Trainer
from torch.testing import assert_close

import d2r
from d2r.features.cnn import CnnFeatures
from tests import shaped
from tests.features.scenes import painted, tiny_transformer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "max_epochs": 2}


def assert_repeats_quietly(found, truth, method="net", **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*deterministic")
        first, second = (
            d2r.fit(found, truth, method, device="cuda", progress=False, **options) for _ in "ab"
        )
    assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    return first


@pytest.mark.parametrize("method", ["net", "detect2rank", "naive3", "svm", "lambdamart", "wbf", "nms"])
def test_a_fit_repeats_and_is_as_good_as_the_cpu_s(method):
    options = {"rounds": 1, "bags": 1} if method == "lambdamart" else {}
    data, (found, truth) = d2r.simulate(40), d2r.simulate(200, seed=1)
    on_gpu = assert_repeats_quietly(*data, method, **options)
    on_cpu = d2r.fit(*data, method, device="cpu", progress=False, **options)
    scores = [d2r.evaluate(fuser(found), truth).mAP for fuser in (on_gpu, on_cpu)]
    assert scores[0] == pytest.approx(scores[1], abs=0.02)


@shaped.OTHER_SHAPES
@pytest.mark.parametrize("labels", [True, False])
def test_other_shapes_repeat(shape, labels):
    found, truth = shaped.simulate(shape, 20)
    fuser = assert_repeats_quietly(found, truth if labels else None)
    on_cpu, on_gpu = fuser(found), fuser.cuda()(found).to("cpu")
    assert d2r.evaluate(on_gpu, truth).mAP == pytest.approx(d2r.evaluate(on_cpu, truth).mAP, abs=1e-3)


@pytest.mark.parametrize("backbone", ["squeezenet1_1.pth", "transformer"])
@pytest.mark.parametrize("mode", ["roi", "crop"])
def test_pixels_repeat(tmp_path, backbone, mode):
    (tmp_path / "images").mkdir()
    found, truth = painted(tmp_path / "images", 12)
    torch.save(torchvision.models.squeezenet1_1().state_dict(), tmp_path / "squeezenet1_1.pth")
    tiny_transformer(tmp_path / "transformer")
    features = CnnFeatures(backbone=str(tmp_path / backbone), mode=mode, size=64, optional=False)
    fuser = assert_repeats_quietly(found, truth, features=[features], epochs=1)
    assert fuser.held_out["fused"] > 0


@pytest.mark.parametrize("method", ["net", "detect2rank"])
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_a_trainer_fits_in_mixed_precision_and_saves_a_checkpoint(tmp_path, method, precision):
    trainer = Trainer(**QUIET, accelerator="cuda", devices=1, precision=precision, gradient_clip_val=0.5)
    module = d2r.FusionModule(method)
    trainer.fit(module, datamodule=d2r.FusionDataModule(*d2r.simulate(20), hold_out=0.3))
    held_out = dict(module.fuser.held_out)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert d2r.Fuser.from_checkpoint(tmp_path / "last.ckpt").held_out == pytest.approx(held_out)
    assert held_out["fused"] > 0

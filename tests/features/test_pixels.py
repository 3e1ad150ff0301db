import numpy as np
import pytest
import torch
from PIL import Image

from d2r.errors import InputError
from d2r.features.pixels import load, load_all


@pytest.mark.parametrize(
    ("mode", "suffix"), [("L", "jpg"), ("CMYK", "jpg"), ("RGBA", "png"), ("LA", "png"), ("P", "png")]
)
def test_every_colour_mode_gives_rgb(tmp_path, mode, suffix):
    Image.new("RGB", (20, 10), (102, 102, 102)).convert(mode).save(path := tmp_path / f"a.{suffix}")
    torch.testing.assert_close(load(path), torch.full((3, 10, 20), 0.4), atol=0.01, rtol=0)


def test_sixteen_bits_are_not_clipped(tmp_path):
    Image.fromarray(np.full((4, 6), 26214, dtype=np.uint16)).save(tmp_path / "a.png")
    torch.testing.assert_close(load(tmp_path / "a.png"), torch.full((3, 4, 6), 0.4))


def test_exif_orientation_turns_the_image(tmp_path):
    image, exif = Image.new("RGB", (200, 80)), Image.Exif()
    image.paste((255, 0, 0), (0, 0, 100, 80))
    exif[0x0112] = 6
    image.save(tmp_path / "a.jpg", exif=exif)
    red = load(tmp_path / "a.jpg")[0]
    assert red.shape == (200, 80)
    assert red[:90].min() > 0.9 > 0.1 > red[110:].max()


def test_images_come_in_order_and_a_broken_one_is_named(tmp_path):
    Image.effect_noise((64, 64), 50).save(path := tmp_path / "cut.jpg")
    path.write_bytes(path.read_bytes()[:900])
    loaded = load_all([*(torch.full((1, 2, 2), n, dtype=torch.uint8) for n in range(9)), path])
    assert [round(255 * next(loaded).max().item()) for _ in range(9)] == list(range(9))
    with pytest.raises(InputError, match=r"cut\.jpg: not a readable image"):
        next(loaded)


@pytest.mark.parametrize("image", [torch.full((3, 9, 9), 200.0), torch.zeros(9, 9, 3), torch.zeros(9, 9)])
def test_tensors_that_would_be_misread_are_refused(image):
    with pytest.raises(InputError, match="an image must"):
        load(image)

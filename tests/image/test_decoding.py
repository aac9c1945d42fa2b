import numpy as np
import pytest
from PIL import Image

from stoker.errors import Unreadable
from stoker.io.pictures import glance
from stoker.tasks.image.images import Frame, decode

RGB = Frame(8, 8, 3, "crop")


def flat(mode, colour):
    return Image.new(mode, (8, 8), colour)


def palette(**info):
    image = flat("P", 1)
    image.putpalette([0, 0, 0, 200, 40, 10])
    image.info |= info
    return image


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("a.jpg", flat("RGB", (200, 40, 10)), (200, 40, 10)),
        ("a.webp", flat("RGB", (200, 40, 10)), (200, 40, 10)),
        ("grey.jpg", flat("L", 90), (90, 90, 90)),
        ("bilevel.png", flat("1", 1), (255, 255, 255)),
        ("palette.png", palette(), (200, 40, 10)),
        ("clear.png", palette(transparency=1), (255, 255, 255)),
        ("cmyk.jpg", flat("CMYK", (0, 255, 255, 0)), (255, 0, 0)),
        ("alpha.png", flat("RGBA", (0, 0, 255, 102)), (153, 153, 255)),
        ("grey-alpha.png", flat("LA", (0, 0)), (255, 255, 255)),
        ("deep.png", Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)), (100, 100, 100)),
        ("deep.tif", Image.fromarray(np.full((8, 8), 100 * 257, ">u2")), (100, 100, 100)),
    ],
)
def test_every_mode_gives_the_colour_that_a_viewer_shows(name, image, expected):
    image.save(name)
    assert np.abs(decode(name, RGB).astype(int) - expected).max() <= 3


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_a_phone_photo_is_turned_upright(suffix, orientation, turns):
    upright = np.zeros((32, 16, 3), np.uint8)
    upright[:16] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.rot90(upright, turns)).save(f"a.{suffix}", exif=exif, quality=100)
    assert glance(f"a.{suffix}") == (32, 16, False)
    pixels = decode(f"a.{suffix}", Frame(32, 16, 3, "stretch"))
    assert np.abs(pixels.astype(int) - upright).mean() < 3


@pytest.mark.parametrize(
    ("fit", "corner", "side"), [("crop", 200, 200), ("pad", 0, 50), ("stretch", 50, 50)]
)
def test_other_proportions_are_cropped_padded_or_stretched(fit, corner, side):
    wide = np.full((40, 160), 200, np.uint8)
    wide[:, :40] = 50
    pixels = decode(Image.fromarray(wide), Frame(20, 20, 1, fit))
    assert (pixels[0, 0, 0], pixels[10, 0, 0]) == (corner, side)


def test_a_sliver_can_be_padded():
    assert decode(Image.new("L", (900, 1), 255), Frame(8, 8, 1, "pad")).sum() == 8 * 255


def test_the_content_decides_the_format(tmp_path):
    flat("RGB", (1, 2, 3)).save("a.jpg", format="PNG")
    assert decode("a.jpg", RGB)[0, 0].tolist() == [1, 2, 3]


def test_a_file_that_is_cut_short_is_not_padded_with_grey(tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)
    Image.fromarray(noise).save(path := tmp_path / "a.jpg")
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(Unreadable, match="truncated"):
        decode(str(path), RGB)

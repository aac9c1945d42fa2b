import numpy as np
import pytest
import torch
from PIL import Image

from stoker.tasks.detection.config import Augment
from stoker.tasks.detection.data import AnnotatedImage, DetectionDataset

SIZE = (96, 128)


@pytest.fixture
def scene():
    """A red box and a green one on black, and a crowd."""
    pixels = np.zeros((300, 200, 3), np.uint8)
    pixels[40:160, 20:90, 0] = pixels[180:280, 110:190, 1] = 255
    Image.fromarray(pixels).save("scene.png")
    boxes = np.array([[20.0, 40, 90, 160], [110, 180, 190, 280], [0, 0, 50, 50]])
    crowd = np.array([False, False, True])
    return AnnotatedImage(
        "scene.png", "", 0, (300, 200), boxes, np.arange(3), crowd, ~crowd, np.ones(3)
    )


def draws(scene, augment, count):
    for seed in range(count):
        torch.manual_seed(seed)
        yield DetectionDataset([scene], SIZE, Augment.model_validate(augment))[0]


@pytest.mark.parametrize("preset", ["none", "light", "strong"])
def test_boxes_stay_on_their_pixels(scene, preset):
    augment = dict(Augment.model_validate(preset)) | {"colour": 0, "vertical_flip": 0.5}
    places, errors = set(), []
    for image, target in draws(scene, augment, 60):
        assert image.shape == (3, *SIZE) and 1 <= len(target["labels"]) <= 2
        for label, box in zip(target["labels"], target["boxes"], strict=True):
            rows, columns = np.nonzero(image[label].numpy() > 0.5)
            seen = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            # Half a pixel for reading the edge, and half where the image ends within a pixel.
            np.testing.assert_allclose(box, seen, atol=1)
            errors.append(box - seen)
            places.add(tuple(seen))
    assert preset == "none" or np.abs(errors).mean() < 0.3  # rounding alone gives 0.25
    assert len(places) == 4 if preset == "none" else len(places) > 40


@pytest.mark.parametrize("key", ["colour", "zoom_out", "crop", "flip", "vertical_flip"])
def test_each_change_has_its_effect(scene, key):
    none = dict(Augment.model_validate("none"))
    ((plain, truth),) = draws(scene, none, 1)
    changed = list(draws(scene, none | {key: 1.0}, 4))
    assert any(not torch.equal(image, plain) for image, _ in changed)
    assert all(np.array_equal(t["boxes"], truth["boxes"]) for _, t in changed) == (key == "colour")


def test_held_out_images_are_squashed_and_keep_their_boxes(scene):
    image, target = DetectionDataset([scene], SIZE)[0]
    expected = np.array(Image.open("scene.png").resize(SIZE[::-1], Image.Resampling.BILINEAR))
    assert torch.equal(image, torch.from_numpy(expected).permute(2, 0, 1) / 255)
    assert target["boxes"].tolist() == scene.boxes.tolist()
    assert target["iscrowd"].tolist() == [0, 0, 1]

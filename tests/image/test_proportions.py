"""By default nothing of a wide or tall image is cut off."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import stoker
from stoker.experiment.plan import resolve


def write_strips(shapes):
    """Red at one end, blue at the other."""
    for number, shape in enumerate(shapes * 4):
        strip = np.zeros((*sorted(shape), 3), np.uint8)
        end = max(shape) // 25
        strip[:, :end, 0], strip[:, -end:, 2] = 255, 255
        Path("strips", str(number % 2)).mkdir(parents=True, exist_ok=True)
        strip = strip if shape[1] > shape[0] else strip.swapaxes(0, 1)
        Image.fromarray(strip).save(f"strips/{number % 2}/{number}.png")


@pytest.mark.parametrize("keys", [{}, {"size": 48}, {"like": "timm/resnet18.a1_in1k"}], ids=str)
@pytest.mark.parametrize(
    "shapes",
    [[(70, 400)], [(400, 70)], [(16, 100)], [(70, 400), (300, 100), (90, 90)]],
    ids=str,
)
def test_both_ends_are_seen_in_training_and_in_evaluation(prepare, shapes, keys):
    write_strips(shapes)
    data = prepare("strips", valid=None, **keys).splits["train"].data

    def fetch(places):
        return torch.from_numpy(data.rows.take(places % len(data))), None

    augmented, _ = data.augment(fetch, 24, slice(0, 24), np.random.RandomState(0))
    for inputs in (augmented, data.view(fetch(np.arange(len(data)))[0])):
        brightest = inputs.amax((2, 3)) * torch.tensor(data.view.std) + torch.tensor(data.view.mean)
        assert brightest[:, [0, 2]].min() > 0.45


@pytest.mark.parametrize(
    ("shape", "fit"), [((90, 120), "crop"), ((160, 90), "crop"), ((90, 180), "pad")]
)
def test_ordinary_photos_are_cropped_for_a_pretrained_model(shape, fit):
    write_strips([shape])
    assert resolve({"task": "image", "data": {"train": "strips"}}).data.fit == fit


def test_tuning_keeps_the_size_of_its_source_and_the_whole_of_a_strip(write_folder, train):
    first = train(write_folder(shape=(80, 80)), epochs=1).directory
    write_strips([(70, 400), (70, 410)])
    tuned = train("strips", epochs=1, weights=str(first), name="tuned").directory
    before, after = (stoker.load(folder).family.state for folder in (first, tuned))
    assert (after.size, after.mean) == (before.size, before.mean)
    assert after.stored.fit == "pad" and after.keeps_whole

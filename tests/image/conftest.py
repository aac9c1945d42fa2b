"""Tiny images, whose class is the channel that is brightest."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import stoker

CLASSES = ("red", "green", "blue")


def _pixels(number, shape=(12, 12)):
    pixels = np.random.default_rng(number).integers(0, 100, (*shape, 3), np.uint8)
    pixels[..., number % 3] += 150
    return pixels


@pytest.fixture
def arrays():
    return np.stack([_pixels(n) for n in range(30)]), np.arange(30) % 3


@pytest.fixture
def write_folder():
    def write(root="photos", numbers=range(30), shape=(12, 12)):
        for number in numbers:
            (folder := Path(root, CLASSES[number % 3])).mkdir(parents=True, exist_ok=True)
            Image.fromarray(_pixels(number, shape)).save(folder / f"{number}.png")
        return Path(root).absolute()

    return write


@pytest.fixture
def config():
    def config(train="photos", data=None, **settings):
        quick = {"model": {"type": "cnn", "channels": [4], "hidden": []}, "batch_size": 8}
        section = {"train": train, "valid": 0.2} | (data or {})
        return {"task": "image", "data": section, "epochs": 2} | quick | settings

    return config


@pytest.fixture
def train(config):
    return lambda *source, **settings: stoker.train(config(*source, **settings), verbose=0)[0]


@pytest.fixture
def prepare(config):
    from stoker.experiment.build import prepare_data
    from stoker.experiment.plan import resolve

    return lambda train="photos", **data: prepare_data(resolve(config(train, data)))

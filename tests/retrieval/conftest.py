import runpy
from pathlib import Path

import numpy as np
import pytest
from support import ROOT

import stoker


@pytest.fixture
def pairs():
    """Two noisy mixings of the same hidden vectors, and a class for each."""
    random = np.random.default_rng(0)
    hidden = random.normal(size=(60, 4))
    image, text = (
        (hidden @ random.normal(size=(4, width)) + random.normal(5, 0.1, (60, width))).astype("f4")
        for width in (7, 5)
    )
    return {"image": image, "text": text, "labels": hidden[:, :3].argmax(1)}


@pytest.fixture
def config(pairs):
    np.savez("pairs.npz", **pairs)
    data = {"train": "pairs.npz", "valid": 0.2, "test": 0.3}
    model = {"type": "two_tower", "hidden": [16], "dim": 8, "width": 8, "heads": 2}
    return {"task": "retrieval", "data": data, "model": model, "epochs": 2, "batch_size": 12}


@pytest.fixture
def sequences(pairs):
    """The texts as sequences of 1 to 6 steps."""
    random = np.random.default_rng(1)
    return [row + random.normal(0, 0.1, (1 + n % 6, 5)) for n, row in enumerate(pairs["text"])]


@pytest.fixture
def sequence_config(config, pairs, sequences):
    np.savez("texts.npz", *sequences)
    views = {"image": "pairs.npz:image", "text": "texts.npz"}
    return config | {"data": config["data"] | {"train": {"views": views}}}


@pytest.fixture
def plant():
    """Writes COOT's files, and returns a config for them."""
    write = runpy.run_path(ROOT / "examples/retrieval/make_planted.py")["write"]

    def planted(train=14, val=5, test=6):
        write(Path("planted"), {"train": train, "val": val, "test": test}, 10, 14)
        data = {"train": "planted", "valid": {"split": "val"}, "test": {"split": "test"}}
        model = {"width": 8, "heads": 2}
        return {"task": "retrieval", "data": data, "model": model, "epochs": 2, "batch_size": 6}

    return planted


@pytest.fixture(params=["vectors", "sequences", "coot"])
def any_config(request):
    if request.param == "coot":
        return request.getfixturevalue("plant")()
    return request.getfixturevalue("config" if request.param == "vectors" else "sequence_config")


@pytest.fixture
def train():
    return lambda config, overrides=(): stoker.train(config, overrides, verbose=0)[0]

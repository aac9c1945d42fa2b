import pytest

pytest.importorskip("transformers.generation.utils")  # which fails on an emulated device

from tiny_text import reviews, save_checkpoint

import stoker


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a tiny model of this architecture."""
    root = tmp_path_factory.mktemp("checkpoints")
    return lambda name="bert": (
        root / name if (root / name).exists() else save_checkpoint(root / name, name)
    )


@pytest.fixture
def config(checkpoint):
    reviews().to_csv("reviews.csv", index=False)
    data = {"train": "reviews.csv", "text": "text", "target": "topic", "valid": 0.25}
    return {"task": "text", "data": data, "model": str(checkpoint()), "epochs": 1, "batch_size": 12}


@pytest.fixture
def train(config):
    def train(overrides=None, **more):
        (result,) = stoker.train(config, (overrides or {}) | more, verbose=0)
        return result

    return train

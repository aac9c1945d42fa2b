import pytest
from crystals import write_salts

import stoker


@pytest.fixture
def config():
    write_salts()
    data = {"train": "salts.csv", "target": "stiffness", "valid": 0.25}
    model = {"width": 16, "layers": 1}
    return {"task": "crystal", "data": data, "model": model, "epochs": 1, "batch_size": 9}


@pytest.fixture
def train(config):
    return lambda overrides=(), **more: stoker.train(config | more, overrides, verbose=0)[0]

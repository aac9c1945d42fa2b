"""Keys of a section whose `type` is left to the task."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional as F

import stoker
from stoker.errors import ConfigError
from stoker.experiment.plan import resolve

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame({"a": RANDOM.normal(size=80), "y": ["ok"] * 64 + ["sick"] * 16})
TABLE = {"task": "tabular", "data": {"train": FRAME, "target": "y"}, "epochs": 1, "model": "mlp"}


def weights(result):
    return (result.directory / "model.safetensors").read_bytes()


def test_a_key_joins_the_loss_that_the_data_decides():
    (usual,) = stoker.train(TABLE)
    loss = json.loads((usual.directory / "run.json").read_text())["auto"]["loss"]
    assert loss["label_smoothing"] > 0
    (spelled,) = stoker.train(TABLE | {"loss": loss | {"weight": "balanced"}})
    plain, balanced = stoker.train(TABLE | {"sweep": {"loss.weight": [None, "balanced"]}})
    assert weights(plain) == weights(usual) != weights(balanced) == weights(spelled)
    assert stoker.load(balanced.directory).evaluate(FRAME) == (
        stoker.load(spelled.directory).evaluate(FRAME)
    )


def test_a_fork_takes_its_own_keys_and_not_its_parents():
    (parent,) = stoker.train(TABLE | {"loss": {"weight": "balanced"}})
    for override, weight in (({"loss": None}, None), ({"loss.weight": [1, 2]}, [1, 2])):
        fork = stoker.resume(parent.directory, {"data.train": FRAME, "epochs": 2} | override)
        record = json.loads((fork.directory / "run.json").read_text())
        assert record["auto"]["loss"]["weight"] == weight


def test_a_trainers_loss_and_schedule_need_no_type():
    x, y = torch.randn(40, 3), (torch.arange(40) < 8).long()
    model = torch.nn.Linear(3, 2)
    trainer = stoker.Trainer(model, loss={"weight": [1, 3]}, schedule={"warmup": "50%"}, epochs=1)
    trainer.fit((x, y))
    expected = F.cross_entropy(model(x), y, weight=torch.tensor([1.0, 3.0])).item()
    assert trainer.evaluate((x, y))["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_key_of_another_loss_names_both():
    with pytest.raises(ConfigError, match=r"it is cross_entropy.*delta.*type: huber"):
        stoker.train(TABLE | {"loss": {"delta": 2}})


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ({"wieght": "balanced"}, "loss.wieght: .*'weight'"),
        ({"weight": "even"}, "loss.weight: .*balanced"),
        ({"delta": 1, "label_smoothing": 0.1}, "no loss takes all of"),
    ],
)
def test_mistakes_are_found_without_the_data(loss, message):
    with pytest.raises(ConfigError, match=message):
        resolve(TABLE | {"loss": loss})


def test_an_item_of_a_default_list_can_be_changed():
    assert resolve(TABLE, ["model=ensemble", "model.hidden.1=8"]).model.hidden == [128, 8, 128]


def test_codes_keep_their_zeros_where_they_name_values():
    words = ["data.test.where.a=[0117, 345.10, 7]", "data.positive=007", "ema=0.90", "seed=010"]
    config = resolve(TABLE, words)
    assert config.data.test.where == {"a": ["0117", "345.10", 7]}
    assert (config.data.positive, config.ema, config.seed) == ("007", 0.9, 10)

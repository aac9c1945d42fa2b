"""Training in plain PyTorch, as the truth to compare with."""

import torch
from torch.nn import functional as F

import stoker

SGD = {"type": "sgd", "lr": 0.1}


def fit(model, train, valid=None, test=None, **settings):
    """Trains `model` as `by_hand` does, unless told otherwise."""
    usual = {"optimizer": SGD, "epochs": 2, "batch_size": 32, "shuffle": False, "device": "cpu"}
    if "steps" in settings:
        del usual["epochs"]
    given = {key: value for key, value in (usual | settings).items() if value is not None}
    return stoker.Trainer(model, verbose=0, **given).fit(train, valid, test)


def mse(model, inputs, target):
    return F.mse_loss(model(inputs).view_as(target), target)


def by_hand(model, fields, loss=mse, *, epochs=2, size=32, optimizer=None, after=lambda: None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=SGD["lr"])
    for _ in range(epochs):
        for batch in zip(*(field.split(size) for field in fields), strict=True):
            optimizer.zero_grad()
            loss(model, *batch).backward()
            optimizer.step()
            after()
    return model


def assert_close(model, other, tolerance=1e-5):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=tolerance)


def assert_equal(model, other):
    assert_close(model, other, 0)


def values(result, metric, split="train"):
    rows = result.history
    return rows[(rows.metric == metric) & (rows.split == split)].value.tolist()

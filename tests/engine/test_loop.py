"""What the loop feeds the model, what it logs, and when it refuses to go on."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import classification, houses, mlp, regression, write_config
from torch import nn
from torch.testing import assert_close

import stoker
from stoker.errors import ConfigError, DataError, TrainingError

X, Y = regression(20)


def fit(model, data=(X, Y), valid=None, **settings):
    settings = {"epochs": 2, "batch_size": 8, "verbose": 0} | settings
    return stoker.Trainer(model, **settings).fit(data, valid)


def batches(**settings):
    """The row numbers of each training batch."""
    seen = []

    def loss(output, target):
        seen.append(target.flatten().int().tolist())
        return output.square().mean()

    fit(mlp(), (X, torch.arange(20.0)), loss=loss, **settings)
    return seen


def test_shuffle():
    in_order = [[*range(8)], [*range(8, 16)], [*range(16, 20)]]
    assert batches(shuffle=False) == in_order * 2
    shuffled = [row for batch in batches() for row in batch]
    first, second = shuffled[:20], shuffled[20:]
    assert sorted(first) == sorted(second) == [*range(20)]
    assert sorted(first) != first != second


def test_drop_last():
    assert [len(batch) for batch in batches(drop_last=True)] == [8, 8, 8, 8]


def test_steps_may_end_within_an_epoch():
    assert [len(batch) for batch in batches(epochs=None, steps=4)] == [8, 8, 4, 8]


def test_the_seed_decides_the_order_and_dropout():
    assert batches(seed=1) == batches(seed=1)
    assert not set(map(tuple, batches(seed=1))) & set(map(tuple, batches(seed=2)))
    models = [mlp(4, 1, nn.Dropout(0.5)) for _ in range(3)]
    for model, seed in zip(models, (1, 1, 2), strict=True):
        fit(model, seed=seed, shuffle=False)
    assert models[0][0].weight.equal(models[1][0].weight)
    assert not models[0][0].weight.equal(models[2][0].weight)


def steps_of(result, split):
    return result.history.query("split == @split and metric == 'loss'").step.tolist()


def test_the_last_step_is_always_logged_and_evaluated():
    result = fit(mlp(), valid=(X, Y), epochs=3)
    assert steps_of(result, "train") == steps_of(result, "valid") == [3, 6, 9]
    result = fit(mlp(), valid=(X, Y), epochs=3, log_every="4 steps", eval_every="2 epochs")
    assert (steps_of(result, "train"), steps_of(result, "valid")) == ([4, 8, 9], [6, 9])


def test_evaluation_may_grow_denser():
    every = {"every": "2 epochs", "after": "50%", "then": "1 epoch"}
    result = fit(mlp(), valid=(X, Y), epochs=8, eval_every=every)
    assert steps_of(result, "valid") == [6, 12, 15, 18, 21, 24]


@pytest.mark.parametrize("size", [1, 7, 64])
def test_losses_are_means_over_samples_whatever_the_batches(size):
    model, still = mlp(), {"type": "sgd", "lr": 0}
    result = fit(model, valid=(X, Y), optimizer=still, batch_size=size, eval_batch_size=size)
    loss = (model(X)[:, 0] - Y).square().mean().item()
    assert result.history.query("metric == 'loss'").value.tolist() == pytest.approx([loss] * 4)


def test_logging_and_validating_leave_the_weights_alone():
    plain, watched = (mlp(4, 1, nn.BatchNorm1d(8), nn.Dropout(0.5)) for _ in range(2))
    fit(plain)
    rising = iter(range(100))
    fit(
        watched,
        valid=(X, Y),
        log_every="1 step",
        eval_every="1 step",
        metrics={"clock": lambda target, prediction: next(rising)},
        monitor={"metric": "clock", "mode": "max"},
    )
    assert_close(watched.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_the_python_tour():
    inputs, target = (part.double().numpy() for part in regression(400))
    (X, X_valid, X_test), (y, y_valid, y_test) = (np.split(a, [300, 350]) for a in (inputs, target))
    model = mlp()
    optimizer = {"type": "adamw", "lr": 1e-3}
    trainer = stoker.Trainer(
        model, loss="mse", optimizer=optimizer, epochs=20, batch_size=128, directory="runs/first"
    )
    result = trainer.fit((X, y), valid=(X_valid, y_valid))

    def predicted(inputs):
        return model(torch.tensor(inputs).float())[:, 0].detach().numpy()

    assert result.metrics["valid"]["loss"] == pytest.approx(
        np.mean((predicted(X_valid) - y_valid) ** 2), rel=1e-5
    )
    assert list(result.history.columns) == ["step", "epoch", "split", "metric", "value"]
    assert trainer.evaluate((X_test, y_test))["loss"] == pytest.approx(
        np.mean((predicted(X_test) - y_test) ** 2), rel=1e-5
    )
    assert trainer.predict(X_test) == pytest.approx(predicted(X_test), abs=1e-6)
    longer = trainer.resume(epochs=30)
    assert longer.history.epoch.max() == 30
    assert longer.metrics["valid"]["loss"] <= result.metrics["valid"]["loss"]

    results = stoker.train(write_config("housing.yaml"), {"seeds": 5})
    assert len({result.metrics["valid"]["loss"] for result in results}) == 5
    frame = houses().iloc[[7, 3, 3, 90]]
    predictions = stoker.load(results[0].directory).predict(frame)
    assert predictions.id.to_dict() == frame.id.to_dict()  # so assigning a column lines up
    assert isinstance(predictions, pd.DataFrame)
    assert list(predictions.columns) == ["id", "prediction"]


def test_a_nan_loss_names_its_step_and_its_cause_and_saves_nothing():
    inputs = X.clone()
    inputs[9, 0] = torch.nan
    with pytest.raises(TrainingError, match=r"NaN at step 2\b.*in its inputs"):
        fit(mlp(), (inputs, Y), shuffle=False, directory="run")
    assert [file.name for file in Path("run").rglob("*.safetensors")] == ["samples.safetensors"]


def test_divergence_names_the_rate():
    with pytest.raises(TrainingError, match="Lower the learning rate"):
        fit(mlp(), optimizer={"type": "sgd", "lr": 1e20})


def test_a_column_target_is_aligned_and_not_broadcast():
    flat, column = mlp(), mlp()
    fit(flat, (X, Y), batch_size=19)
    fit(column, (X.numpy(), Y[:, None].numpy()), batch_size=19)
    assert_close(column.state_dict(), flat.state_dict())


LABELS = classification(20)[1]


@pytest.mark.parametrize(
    ("width", "target", "loss", "error", "message"),
    [
        (1, X[:, :2], "mse", DataError, r"shape \(8, 1\) and the target \(8, 2\)"),
        (8, Y, "mse", DataError, r"shape \(8, 8\) and the target \(8,\)"),
        (8, Y, lambda a, b: (a - b).abs().mean(), DataError, "would broadcast"),
        (1, Y[:-1], "mse", DataError, "20.*19"),
        (2, LABELS, "cross_entropy", DataError, "unknown label 2"),
        (3, LABELS - 1, "cross_entropy", DataError, "unknown label -1"),
        (1, LABELS, "cross_entropy", DataError, "an output for each class"),
        (1, LABELS, "bce", DataError, "from 0 to 1"),
        (1, LABELS % 2 * 2 - 1, "bce", DataError, "from 0 to 1"),
        (3, LABELS, {"type": "cross_entropy", "weight": [1, 2]}, ConfigError, "2 weights"),
        (1, LABELS % 2, {"type": "bce", "pos_weight": [1] * 8}, ConfigError, "8 weights"),
    ],
)
def test_a_target_that_does_not_fit(width, target, loss, error, message):
    with pytest.raises(error, match=message):
        fit(mlp(4, width), (X, target), loss=loss)


def test_empty_data():
    with pytest.raises(DataError, match="empty"):
        fit(mlp(), (X[:0], Y[:0]))
    with pytest.raises(DataError, match="empty"):
        fit(mlp(), valid=(X[:0], Y[:0]))

"""Best weights, early stopping and the test score, on validation scores that are dictated."""

import copy
from math import inf, nan

import pytest
import torch
from support import classification, mlp, regression
from torch.testing import assert_close

import stoker
from stoker.errors import ConfigError

DATA = regression(16)


class Snapshots(stoker.Callback):
    def __init__(self):
        self.weights = []

    def on_eval(self, event):
        self.weights.append(copy.deepcopy(event.model.state_dict()))


def run(scores, mode="min", **settings):
    """The number of epochs trained, and the epoch whose weights and score were kept."""
    model, feed, seen = mlp(), iter(scores), Snapshots()
    result = stoker.Trainer(
        model,
        metrics={"score": lambda target, prediction: next(feed)},
        monitor={"metric": "score", "mode": mode},
        epochs=len(scores),
        batch_size=8,
        callbacks=[seen],
        verbose=0,
        **settings,
    ).fit(DATA, valid=DATA)
    (kept,) = [n for n, w in enumerate(seen.weights) if w["0.bias"].equal(model[0].bias)]
    assert_close(model.state_dict(), seen.weights[kept], rtol=0, atol=0)
    assert result.metrics["valid"]["score"] == pytest.approx(scores[kept], nan_ok=True)
    return len(seen.weights), kept + 1


@pytest.mark.parametrize(
    ("scores", "mode", "best"),
    [
        ([3, 1, 2, 4], "min", 2),
        ([3, 1, 5, 4], "max", 3),
        ([2, 1, 1, 1], "min", 2),
        ([nan, 2, nan, 3], "min", 2),
        ([1, inf, 2, nan], "max", 3),
        ([nan, nan, nan], "min", 3),
    ],
)
def test_the_best_weights_are_kept(scores, mode, best):
    assert run(scores, mode) == (len(scores), best)


@pytest.mark.parametrize(
    ("scores", "mode", "options", "trained", "best"),
    [
        ([3, 2, 2.5, 2.1, 1, 0], "min", {}, 4, 2),
        ([3, 4, 2, 4, 1, 4], "min", {}, 6, 5),
        ([3, 2.95, 2.92, 1], "min", {"min_delta": 0.1}, 3, 3),
        ([3, 2.94, 2.88, 2.82, 1], "min", {"min_delta": 0.1}, 5, 5),
        ([-100, -101, -102, -200], "min", {"min_delta": 0.1, "relative": True}, 3, 3),
        ([-100, -105, -104, -50], "max", {"min_delta": 0.1, "relative": True}, 3, 1),
        ([-100, -95, -80, -79, -10], "max", {"min_delta": 0.1, "relative": True}, 5, 5),
        ([1, nan, nan, 0], "min", {}, 3, 1),
        ([nan, 1, 2, 0], "min", {"min_delta": 0.1, "relative": True}, 4, 4),
    ],
)
def test_early_stopping(scores, mode, options, trained, best):
    assert run(scores, mode, early_stopping={"patience": "2 epochs"} | options) == (trained, best)


def test_the_test_data_is_scored_once_with_the_chosen_weights():
    model, test, sizes = mlp(), regression(11, seed=1), []
    opposite = DATA[0], -DATA[1]  # which training makes worse
    result = stoker.Trainer(
        model,
        optimizer={"type": "sgd", "lr": 0.1},
        metrics={"size": lambda target, prediction: sizes.append(len(target)) or 0.0},
        epochs=6,
        verbose=0,
    ).fit(DATA, opposite, test)
    assert sizes == [16] * 6 + [11]
    losses = result.history.query("split == 'valid' and metric == 'loss'").value
    assert result.metrics["valid"]["loss"] == losses.min() < losses.iloc[-1]
    for split, (inputs, target) in (("valid", opposite), ("test", test)):
        loss = torch.nn.functional.mse_loss(model(inputs)[:, 0], target)
        assert result.metrics[split]["loss"] == pytest.approx(loss.item())


@pytest.mark.parametrize(("monitor", "pick"), [("loss", min), ("accuracy", max), ("mcc", max)])
def test_a_built_in_metric_knows_its_direction(monitor, pick):
    optimizer = {"type": "sgd", "lr": 2.0}
    trainer = stoker.Trainer(mlp(4, 3), optimizer=optimizer, monitor=monitor, verbose=0)
    result = trainer.fit(classification(), classification(seed=1))
    scores = result.history.query("split == 'valid' and metric == @monitor").value
    assert scores.nunique() > 2
    assert result.metrics["valid"][monitor] == pick(scores)


@pytest.mark.parametrize(
    ("settings", "valid", "message"),
    [
        ({"monitor": "val_loss"}, DATA, "Did you mean 'loss'"),
        ({"monitor": "own", "metrics": {"own": lambda a, b: 0}}, DATA, "which way is better"),
        ({"monitor": "accuracy"}, DATA, "cannot score a regression"),
        ({"early_stopping": "2 epochs"}, None, "needs validation data"),
    ],
)
def test_refusals(settings, valid, message):
    with pytest.raises(ConfigError, match=message):
        stoker.Trainer(mlp(), verbose=0, **settings).fit(DATA, valid)

"""`swa`, `valid_sets`, `time_limit` and the linear schedule, against plain PyTorch."""

import json
from pathlib import Path

import pytest
import torch
from stopping import assert_same_runs, fitting, stops_anywhere, training
from support import cli, houses, logged, mlp, regression, write_config
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, update_bn

import stoker
from stoker.errors import ConfigError, DataError

SGD = {"optimizer": {"type": "sgd", "lr": 0.1}, "shuffle": False, "batch_size": 16, "verbose": 0}


def test_the_linear_schedule_is_that_of_transformers():
    linear = pytest.importorskip("transformers").get_linear_schedule_with_warmup
    schedule = {"type": "linear", "warmup": "3 steps"}
    trainer = stoker.Trainer(mlp(), schedule=schedule, steps=12, log_every="1 step", **SGD)
    history = trainer.fit(regression()).history
    peer = linear(torch.optim.SGD(mlp().parameters(), 0.1), 3, 12)
    expected = [0.1 * peer.lr_lambdas[0](step) for step in (1, 2, 3, *range(3, 12))]
    assert history.query("metric == 'lr'")["value"].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("compile", ["auto", False])
def test_swa_is_torchs_average_with_its_statistics_renewed(compile):
    inputs, target = regression(64)
    model, plain = (mlp(4, 1, nn.BatchNorm1d(8)) for _ in range(2))
    stoker.Trainer(model, swa={"after": "75%"}, epochs=10, compile=compile, **SGD).fit(
        (inputs, target)
    )
    optimizer, average = torch.optim.SGD(plain.parameters(), 0.1), AveragedModel(plain)
    for step in range(40):
        rows = slice(step % 4 * 16, step % 4 * 16 + 16)
        optimizer.zero_grad()
        F.mse_loss(plain(inputs[rows])[:, 0], target[rows]).backward()
        optimizer.step()
        if step >= 30:
            average.update_parameters(plain)
    update_bn(inputs.split(16), average)
    torch.testing.assert_close(model(inputs), average.eval()(inputs))


def test_swa_and_valid_sets_stop_anywhere():
    sets = {"far": regression(20, seed=1), "near": regression(9, seed=2)}
    monitor = {"metric": "loss", "split": "far"}
    job = fitting(
        lambda: mlp(4, 1, nn.BatchNorm1d(8)),
        regression(32),
        swa="2 steps",
        valid_sets=sets,
        monitor=monitor,
        epochs=4,
        batch_size=16,
    )
    (result,) = stops_anywhere(job)
    scores = result.history.query("split == 'far' and metric == 'loss'")
    assert result.best_step == scores["step"][scores["value"].idxmin()]


def test_sets_are_scored_with_the_kept_weights_and_change_nothing():
    far, results = regression(20, seed=1), []
    for sets in (None, {"far": far}):
        model = mlp(4, 1, nn.Dropout())
        results.append(stoker.Trainer(model, epochs=3, **SGD).fit(regression(), valid_sets=sets))
        results.append(F.mse_loss(model(far[0])[:, 0], far[1]).item())
    _, without, result, loss = results
    assert result.best_step is None
    assert loss == without == pytest.approx(result.metrics["far"]["loss"])
    assert result.history.query("split == 'far'")["step"].tolist() == [6, 12, 18]


def test_a_tables_sets_are_splits_of_a_stack():
    houses(30, seed=1).to_csv("later.csv", index=False)
    config = write_config(valid_sets={"later": "later.csv"}, swa="50%", seeds=2, stack=True)
    first, _ = stoker.train(config, verbose=0)
    model = stoker.load(first.directory)
    assert model.evaluate("later.csv") == pytest.approx(first.metrics["later"])
    assert model.evaluate(split="later") == pytest.approx(first.metrics["later"])
    assert {row["split"] for row in logged(first.directory)} == {"train", "valid", "later"}
    assert (first.directory / "predictions/later.csv").exists()
    houses(30, seed=2).to_csv("later.csv", index=False)
    assert not stoker.train(config, verbose=0)[0].reused


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"valid_sets": {"test": regression()}}, ConfigError, "not train, valid, test"),
        ({"valid_sets": {"a": iter([])}}, DataError, "only once"),
        ({"monitor": {"metric": "loss", "split": "far"}}, ConfigError, "validation set 'far'"),
        ({"ema": 0.9, "swa": "50%"}, ConfigError, "not both"),
        ({"time_limit": "2 epochs"}, ConfigError, "expected a time"),
    ],
)
def test_mistakes_are_named(settings, error, message):
    with pytest.raises(error, match=message):
        stoker.Trainer(mlp(), **settings).fit(regression(), 0.2)


@pytest.mark.parametrize("stack", [True, False])
def test_a_time_limit_stops_and_the_same_command_goes_on(stack):
    config = write_config(seeds=2, stack=stack, epochs=1)
    unbroken, statuses = training(config)("unbroken"), []
    while statuses[-1:] != [{"finished"}]:
        done = cli("train", config, "time_limit=1e-6 s", "--json")
        runs = json.loads(done.stdout)["runs"]
        statuses.append({run["status"] for run in runs})
        assert done.exit_code == 0
    assert statuses[0] == {"interrupted"}
    assert len(statuses) == (4 if stack else 7)  # a step each, of the four
    assert_same_runs(training(config)(Path("runs")), unbroken)


@pytest.mark.parametrize("devices", [1, 2])
def test_fit_returns_at_its_time_limit(devices):
    settings = {"steps": 3, "devices": devices, "directory": "run", "verbose": 0}
    result = stoker.Trainer(mlp(), time_limit="1e-6 s", **settings).fit(regression())
    assert (result.status, result.steps) == ("interrupted", 1)

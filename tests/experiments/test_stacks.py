"""Seeds and folds trained as one vectorised model."""

import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import classification, cli, logged, record, regression, weights_bytes, write_config
from torch import nn

import stoker
from stoker.engine.run import Run
from stoker.errors import Terminated
from stoker.experiment import stacking


def plain():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def normalised():
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))


def noisy():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))


def train(model=plain, runs="runs", data=None, **settings):
    data = data or {"train": regression(100), "valid": regression(30, seed=1)}
    config = {"task": "custom", "data": data, "model": model, "epochs": 4, "batch_size": 16}
    return stoker.train(config | {"seeds": 3} | settings, runs=runs)


def stack_of(result):
    return record(result.directory)["auto"].get("stack", {}).get("members")


def assert_close(stacked, solo):
    for one, other in zip(stacked, solo, strict=True):
        assert stack_of(one) and not stack_of(other)
        weights = (load_file(run.directory / "model.safetensors") for run in (one, other))
        torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-5)
        assert (one.steps, one.best_step) == (other.steps, other.best_step)
        assert one.history.value.tolist() == pytest.approx(
            other.history.value.tolist(), rel=1e-3, abs=1e-5
        )


def assert_identical(results, expected):
    for one, other in zip(results, expected, strict=True):
        assert weights_bytes(one.directory) == weights_bytes(other.directory)
        assert logged(one.directory) == logged(other.directory)
        assert one.exact


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model": normalised, "ema": 0.9, "schedule": {"type": "cosine", "warmup": "1 epoch"}},
        {"optimizer": {"type": "sgd", "lr": 0.1, "momentum": 0.9}, "clip_norm": 0.3},
        {"model": noisy, "optimizer": {"type": "sgd", "lr": 0.1}},
        {"optimizer": {"type": "rmsprop", "lr": 1e-3}, "freeze": "0"},
    ],
)
def test_a_member_is_its_solo_run_to_rounding(settings):
    stacked = train(**settings)
    assert_close(stacked, train(runs="solo", stack=False, **settings))
    assert len({weights_bytes(result.directory) for result in stacked}) == 3


def test_members_stop_early_and_lower_their_rates_on_their_own():
    settings = {
        "seeds": 5,
        "epochs": 30,
        "optimizer": {"type": "sgd", "lr": 0.3},
        "schedule": {"type": "plateau", "patience": "1 epoch", "factor": 0.7},
        "early_stopping": {"patience": "2 epochs", "min_delta": 0.005},
    }
    stacked = train(**settings)
    assert len({result.steps for result in stacked}) > 1
    assert_close(stacked, train(runs="solo", stack=False, **settings))


def test_class_weights_are_counted_for_each_members_batch():
    settings = {
        "model": lambda: nn.Linear(4, 3),
        "data": {"train": classification(100), "valid": 0.2},
        "loss": {"type": "cross_entropy", "weight": [1, 5, 2]},
    }
    assert_close(train(**settings), train(runs="solo", stack=False, **settings))


def test_folds_of_a_table_keep_their_own_preprocessing():
    config = write_config(folds=7, seeds=2)  # of 17 and of 18 rows
    stacked = stoker.train(config)
    assert_close(stacked, stoker.train(config, {"stack": False}, runs="solo"))
    assert sorted({len(stack_of(result)) for result in stacked}) == [2, 12]
    assert len({(result.directory / "inputs.json").read_text() for result in stacked}) == 7


def test_the_default_tabular_model_stacks():
    results = stoker.train(write_config(model="ensemble", epochs=25, seeds=2, stack=True))
    assert all(stack_of(result) and result.metrics["valid"]["r2"] > 0.8 for result in results)


def test_dropout_differs_between_members():
    def alike():
        torch.manual_seed(0)
        return noisy()

    first, second = train(alike, seeds=2, shuffle=False)
    assert weights_bytes(first.directory) != weights_bytes(second.directory)


def test_a_diverging_member_leaves_the_others_bits_alone(monkeypatch):
    healthy, resolve = train(noisy, runs="healthy"), stacking.resolve

    def poisoned(found):
        pending = resolve(found)
        if pending.context.job.config.seed == 1:
            pending.draft.setup.model[3].weight.data.fill_(1e30)
        return pending

    monkeypatch.setattr(stacking, "resolve", poisoned)
    first, broken, last = train(noisy)
    assert_identical([first, last], healthy[::2])
    assert broken.status == record(broken.directory)["status"] == "failed"
    assert "at step 1" in str(broken.error)
    assert not (broken.directory / "model.safetensors").exists()


BUSY = {
    "model": noisy,
    "optimizer": {"type": "adam", "lr": 0.1},
    "early_stopping": {"patience": "1 epoch"},
    "ema": 0.5,
    "batch_size": 30,
    "log_every": "3 steps",
}


def test_a_stack_stopped_at_any_step_resumes_exactly(monkeypatch):
    unbroken, next_batch = train(runs="unbroken", **BUSY), Run.next_batch
    assert len({result.steps for result in unbroken}) > 1

    def signalling(run):
        signal.raise_signal(signal.SIGTERM)
        return next_batch(run)

    with monkeypatch.context() as patch:
        patch.setattr(Run, "next_batch", signalling)
        for _ in range(max(result.steps for result in unbroken)):
            with pytest.raises(Terminated):
                train(**BUSY)
    assert_identical(train(**BUSY), unbroken)


@pytest.mark.parametrize("saves", [1, 2, 4, 8])
def test_a_kill_between_two_members_saves(monkeypatch, saves):
    settings = BUSY | {"checkpoint": {"every": "3 steps"}}
    unbroken, save, left = train(runs="unbroken", **settings), Run.save, iter(range(saves, -1, -1))

    def dying(run):
        if next(left) == 0:
            raise KeyboardInterrupt
        save(run)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Run, "save", dying)
        train(**settings)
    assert_identical(train(**settings), unbroken)


def test_a_member_whose_folder_was_never_made_keeps_its_seat(monkeypatch):
    unbroken = train(runs="unbroken", **BUSY)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Run, "start", lambda run: signal.default_int_handler(signal.SIGINT, None))
        train(**BUSY)
    shutil.rmtree("runs/default/base/seed2")
    assert_identical(train(**BUSY), unbroken)


def test_one_member_resumes_exactly_without_the_others(monkeypatch):
    config = write_config(seeds=3, model={"type": "mlp", "hidden": [8], "dropout": 0.3})
    unbroken = stoker.train(config, runs="unbroken")
    with monkeypatch.context() as patch, pytest.raises(Terminated):
        patch.setattr(
            Run, "log", lambda run, log=Run.log: (signal.raise_signal(signal.SIGTERM), log(run))
        )
        stoker.train(config)
    assert_identical([stoker.resume("runs/houses/base/seed1")], unbroken[1:2])
    assert_identical(stoker.train(config), unbroken)


def test_added_seeds_form_a_new_stack():
    before = [weights_bytes(result.directory) for result in train()]
    results = train(seeds=5)
    assert [result.reused for result in results] == [True, True, True, False, False]
    assert [weights_bytes(result.directory) for result in results[:3]] == before
    assert stack_of(results[4]) == ["base/seed3", "base/seed4"]
    assert {result.directory.parent for result in results} == {Path("runs/default/base")}


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


class Rebinding(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
        return super().forward(x - self.mean)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model": lambda: Branching(4, 1)}, "cannot be vectorised"),
        ({"model": lambda: Counting(4, 1)}, "model.calls changes"),
        ({"model": lambda: Rebinding(4, 1)}, "model.mean changes"),
        ({"micro_batch": 4}, "micro_batch"),
        ({"optimizer": "lbfgs", "epochs": 1}, "LBFGS"),
    ],
)
def test_what_cannot_be_stacked_runs_in_turn_and_says_why(settings, reason, capsys):
    results = train(**settings)
    assert reason in capsys.readouterr().err
    assert_identical(results, train(runs="solo", stack=False, **settings))
    with pytest.raises(stoker.ConfigError, match=reason):
        train(runs="forced", stack=True, **settings)


def test_a_large_step_is_not_stacked_unless_asked():
    config = write_config(model={"type": "mlp", "hidden": [1024, 1024]}, seeds=2, epochs=1)
    assert "keep the device busy" in cli("train", config).stderr
    assert stack_of(stoker.train(config, {"stack": True}, runs="forced")[0])


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"ema": 0.9, "clip_norm": 0.3, "schedule": "cosine"}])
def test_a_stack_on_a_gpu(settings):
    settings |= {"device": "cuda:0"}
    stacked = train(normalised, **settings)
    assert_close(stacked, train(normalised, "solo", stack=False, **settings))
    assert_identical(
        train(noisy, "one", **settings), train(noisy, "two", compile=False, **settings)
    )

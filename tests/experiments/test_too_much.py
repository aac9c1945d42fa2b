"""Too many runs, and a model too large for memory, are refused before any work."""

from pathlib import Path

import pytest
import torch
from support import cli, regression, write_config
from torch import nn

import stoker
from stoker.experiment import model_size
from stoker.tasks.prepare import OpenData

MB = 10**6
SWEEP = {"optimizer.lr": {"min": 0.001, "max": 0.1}, "draws": 200}


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"seeds": 20240101}, "for one seed, set `seed`"),
        ({"seeds": list(range(10_001))}, "at most 10,000 seeds"),
        ({"folds": 20240101}, "10000"),
        ({"seeds": 5000, "folds": {}}, "5,000 seeds × 5 folds make 25,000 runs"),
        ({"seeds": 1000, "sweep": SWEEP}, "200 settings × 1,000 seeds make 200,000 runs"),
    ],
)
def test_too_many_runs(settings, said):
    write_config(**settings)
    for command in ("check", "train"):
        done = cli(command, "houses.yaml")
        assert done.exit_code == 2 and said in done.stderr


def test_too_many_runs_from_python_or_from_a_column():
    with pytest.raises(stoker.ConfigError, match=r"range\(0, 10+\) has more than"):
        stoker.train(write_config(), {"seeds": range(10**12)})
    with pytest.raises(stoker.ConfigError, match="100 seeds × 120 folds"):
        stoker.train(write_config(seeds=100, folds={"column": "id"}))


@pytest.mark.parametrize("stack", ["auto", False])
@pytest.mark.parametrize("folds", [500, {"count": 13, "by": "street"}])
def test_more_folds_than_rows_or_groups_are_not_each_tried(folds, stack, monkeypatch):
    tries, prepare = [], OpenData.prepare
    monkeypatch.setattr(OpenData, "prepare", lambda *given: tries.append(1) or prepare(*given))
    done = cli("train", write_config(folds=folds, stack=stack))
    assert done.exit_code == 2 and "folds need at least as many" in done.stderr
    assert len(tries) <= 2 and not Path("runs").exists()


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(model_size, "free_memory", lambda: 10 * MB)
    monkeypatch.setattr(model_size, "_ALWAYS_FITS", 0)


def train(model, **settings):
    inputs, targets = regression()
    data = {"train": (inputs, targets)}
    config = {"task": "custom", "model": model, "data": data, "loss": "mse", "steps": 1}
    return stoker.train(config | settings, verbose=0)[0]


def test_a_built_in_model_that_no_machine_holds():
    done = cli("train", write_config(), "model.hidden=[1000000,1000000]")
    assert done.exit_code == 2 and "too large for memory" in done.stderr
    assert not Path("runs").exists()


def test_a_built_in_model_is_refused_before_its_weights_are_made(little_memory, monkeypatch):
    filled = []
    monkeypatch.setattr(nn.Linear, "reset_parameters", lambda layer: filled.append(layer.weight))
    done = cli("train", write_config(), "model.hidden=[1000,1000]")
    assert done.exit_code == 2 and "at least 4 MB, and 24 MB with their gradients" in done.stderr
    assert max(weight.numel() for weight in filled) < 10**6


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Linear(2000, 2000),
        lambda: [nn.Linear(100, 100) for _ in range(400)],
        lambda: torch.randn(2000, 2000),
        lambda: torch.zeros(size=(2000, 1000), dtype=torch.float64),
        lambda: torch.eye(2000),
        lambda: nn.init.xavier_normal_(torch.Tensor(2000, 2000)),
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, batch_first=True), 20),
        lambda: torch.arange(10**15),
        lambda: bytearray(10**15),
    ],
)
def test_a_users_model_is_stopped_as_it_is_built(little_memory, make):
    def model():
        make()
        raise AssertionError("it was built")

    with pytest.raises(stoker.ConfigError, match="too large for memory"):
        train(model)


def wide():
    """With 4 MB of weights, which leave room for two more of each."""
    return nn.Sequential(nn.Linear(4, 1000), nn.Linear(1000, 1000), nn.Linear(1000, 1))


@pytest.mark.parametrize(
    ("settings", "fits"),
    [
        ({"optimizer": "adamw"}, False),
        ({"optimizer": {"type": "sgd", "lr": 0.1, "momentum": 0.9}}, True),
        ({"optimizer": {"type": "sgd", "lr": 0.1, "momentum": 0.9}, "ema": 0.9}, False),
        ({"optimizer": "adamw", "freeze": "1"}, True),
    ],
)
def test_gradients_and_moments_count(little_memory, settings, fits):
    if fits:
        assert train(wide, **settings).status == "finished"
    else:
        with pytest.raises(stoker.ConfigError, match="at least 4 MB, and 16 MB with"):
            train(wide, **settings)


def test_a_model_is_built_once_and_may_freeze_itself_and_drop_what_it_made(little_memory):
    def model():
        built.append(sum(torch.ones(1000, 1000).mean() for _ in range(9)))
        torch.empty(10**6, 10**6, device="meta")
        layers = wide()
        layers[1].requires_grad_(False)
        return layers

    built = []
    assert train(model).status == "finished"
    assert built == [9]


def test_a_model_that_is_too_large_is_not_built_for_each_seed(little_memory):
    built = []
    with pytest.raises(stoker.ConfigError, match="too large for memory"):
        train(lambda: built.append(1) or wide(), seeds=20, stack=False)
    assert built == [1]


def test_a_live_model_is_checked_too(little_memory):
    with pytest.raises(stoker.ConfigError, match="too large for memory"):
        stoker.Trainer(wide(), loss="mse", steps=1).fit(regression())


def test_an_ordinary_model_asks_the_system_nothing(monkeypatch):
    monkeypatch.delattr(model_size, "free_memory")
    assert stoker.train(write_config())[0].status == "finished"


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_the_limit_of_a_container_or_a_job_counts(monkeypatch, line, file):
    Path("own").write_text(f"1:cpu:/\n{line}\n")
    for name, text in {"job/step/memory.max": "max\n", file: "1000\n"}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setattr(model_size, "_OWN_GROUPS", Path("own"))
    monkeypatch.setattr(model_size, "_GROUPS", Path())
    assert list(model_size._group_limits()) == [1000]
    assert model_size.free_memory() <= model_size.psutil.swap_memory().total

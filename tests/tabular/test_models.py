from typing import get_args

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from stoker.tasks.tabular.config import DEFAULTS, Activation, sized_defaults
from stoker.tasks.tabular.model import ACTIVATIONS, MLP, PeriodicEnsemble


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield
    torch.set_num_threads(threads)


def ensemble(in_features=5, num_numbers=3, **options):
    return PeriodicEnsemble(in_features, 2, num_numbers, 1000, **({"hidden": (16, 16)} | options))


def train(model, x, y, steps):
    settings = {key: value for key, value in DEFAULTS["optimizer"].items() if key != "type"}
    optimizer = torch.optim.AdamW(model.parameters(), **settings)
    for _ in range(steps):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
    return model.eval()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_mlp_takes_each_activation(activation):
    assert MLP(5, 2, activation=activation)(torch.randn(3, 5)).shape == (3, 2)


def test_mlp_builds_the_layers_asked_for():
    model = MLP(5, 2, hidden=[8], dropout=0.1, batch_norm=True, activation="tanh")
    layers = [nn.Linear, nn.BatchNorm1d, nn.Tanh, nn.Dropout, nn.Linear]
    assert [type(layer) for layer in model.children()] == layers
    assert [type(layer) for layer in MLP(5, 2, hidden=[]).children()] == [nn.Linear]


def test_the_config_offers_just_these_activations():
    assert get_args(Activation) == tuple(ACTIVATIONS)


@pytest.mark.parametrize("rows", [1, 7, 8])
@pytest.mark.parametrize(("in_features", "num_numbers"), [(5, 3), (5, 0), (1, 1), (1000, 1000)])
def test_ensemble_takes_any_mix_of_columns(rows, in_features, num_numbers):
    model, x = ensemble(in_features, num_numbers), torch.randn(rows, in_features)
    assert model.eval()(x).shape == model.train()(x).shape == (rows, 2)
    model(x).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_a_row_meets_one_member_in_training_and_all_in_evaluation():
    model, x = ensemble(), torch.randn(3, 5)
    draws = torch.stack([model(x) for _ in range(50)]).detach()
    for row, expected in enumerate(model.eval()(x)):
        outputs = draws[:, row]
        repeats = (outputs[:, None] - outputs).abs().amax(2).lt(1e-5).tril(-1).any(1)
        assert len(outputs[~repeats]) == model.members
        torch.testing.assert_close(outputs[~repeats].mean(0), expected)


@pytest.mark.parametrize("num_classes", [0, 2])
def test_a_bag_neither_learns_from_its_rows_nor_lets_another_predict_them(num_classes):
    model, x = ensemble(200, bags=4, num_classes=num_classes), torch.randn(64, 200)
    model(x, torch.full([64], 2)).square().sum().backward()
    for parameter in model.parameters():
        assert parameter.grad.flatten(1).any(1).tolist() == [True, True, False, True] * 2

    bags = torch.arange(64) % 4
    before = model.eval()(x, bags)
    for parameter in model.parameters():
        parameter.data[1::4] += 0.1
    assert (model(x, bags) != before).all(1).tolist() == (bags == 1).tolist()


def test_the_state_dict_holds_the_whole_ensemble():
    saved, loaded, x = ensemble().eval(), ensemble().eval(), torch.randn(4, 5)
    loaded.load_state_dict(saved.state_dict())
    assert torch.equal(loaded(x), saved(x))


@pytest.mark.parametrize("training", [True, False])
def test_ensembles_can_be_stacked(training):
    models, x = [ensemble().train(training) for _ in range(3)], torch.randn(7, 5)
    run = torch.vmap(
        lambda state: torch.func.functional_call(models[0], state, x), randomness="different"
    )
    stacked = run(torch.func.stack_module_state(models))
    assert stacked.shape == (3, 7, 2)
    if not training:
        torch.testing.assert_close(stacked, torch.stack([model(x) for model in models]))


def test_ensemble_finds_a_fine_pattern_that_the_mlp_misses():
    x = torch.randn(1000, 6)
    y = torch.sin(8 * x[:, :1]).sign()
    errors = [
        F.mse_loss(train(model, x[:500], y[:500], steps=80)(x[500:]), y[500:])
        for model in (PeriodicEnsemble(6, 1, 6, 500, hidden=[32]), MLP(6, 1, hidden=[32]))
    ]
    assert errors[0] < 0.4 < 0.8 < errors[1]


def test_the_recipe_suits_the_size_of_the_table():
    assert sized_defaults(100, 10)["epochs"] >= 150
    assert sized_defaults(5_000_000, 20) == {"epochs": 3, "batch_size": 4096}
    assert sized_defaults(10_000, 1000)["epochs"] < sized_defaults(10_000, 10)["epochs"] / 2

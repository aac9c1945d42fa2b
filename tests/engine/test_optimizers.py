"""Trainer against a plain PyTorch loop over the same batches."""

import pytest
import torch
from support import classification, mlp, regression
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import stoker
from stoker.config.optimization import torch_optimizers
from stoker.errors import ConfigError

DATA = regression(100)  # three batches of 32, and one of 4
EPOCHS = 5


def trained(model, data=DATA, **settings):
    settings = {"epochs": EPOCHS, "batch_size": 32, "shuffle": False, "verbose": 0} | settings
    stoker.Trainer(model, **settings).fit(data)
    return model.state_dict()


def squared_error(output, target):
    return F.mse_loss(output[:, 0], target)


def by_hand(model, optimizer, data=DATA, loss=squared_error, clip=lambda parameters: None):
    for inputs, target in [*zip(*(part.split(32) for part in data), strict=True)] * EPOCHS:

        def closure(inputs=inputs, target=target):
            optimizer.zero_grad()
            value = loss(model(inputs), target)
            value.backward()
            clip(model.parameters())
            return value

        optimizer.step(closure)
    return model.state_dict()


ADAM_OPTIONS = [
    {},
    {"lr": 0.02, "weight_decay": 0.3},
    {"lr": 0.02, "betas": (0.5, 0.7), "eps": 1e-2},
    {"lr": 0.02, "betas": (0.5, 0.7), "amsgrad": True},
    {"lr": 0.01, "maximize": True, "weight_decay": 0.1},
]
SGD_OPTIONS = [
    {},
    {"lr": 0.05, "weight_decay": 0.1},
    {"lr": 0.05, "momentum": 0.9},
    {"lr": 0.05, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    {"lr": 0.005, "momentum": 0.5, "maximize": True, "weight_decay": 0.1},
]
FAST = [(name, options) for name in ("Adam", "AdamW") for options in ADAM_OPTIONS]
FAST += [("SGD", options) for options in SGD_OPTIONS]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("name", "options"), FAST, ids=str)
def test_the_fast_path_gives_a_plain_loops_weights(name, options, dtype, monkeypatch):
    model, data = mlp().to(dtype), tuple(part.to(dtype) for part in DATA)
    expected = by_hand(model, getattr(torch.optim, name)(model.parameters(), **options), data)
    monkeypatch.setattr(getattr(torch.optim, name), "step", None)  # so the slow path would fail
    assert_close(trained(mlp().to(dtype), data, optimizer={"type": name, **options}), expected)


OTHERS = [(name, {}) for name, _ in torch_optimizers().values() if "Sparse" not in name]
OTHERS += [
    ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.5}),
    ("Adam", {"weight_decay": 0.5, "decoupled_weight_decay": True}),
    ("Rprop", {"etas": (0.4, 1.1)}),
]


@pytest.mark.parametrize(("name", "options"), OTHERS, ids=str)
def test_every_torch_optimizer_by_name(name, options):
    def network():  # Muon takes matrices alone, and LBFGS magnifies float32's rounding
        model = mlp().double()
        model[0].bias = model[-1].bias = None
        return model

    options = options | ({"max_iter": 2, "lr": 0.1} if name == "LBFGS" else {})
    model, data = network(), tuple(part.double() for part in DATA)
    expected = by_hand(model, getattr(torch.optim, name)(model.parameters(), **options), data)
    assert_close(trained(network(), data, optimizer={"type": name.lower(), **options}), expected)


@pytest.mark.parametrize("name", ["SparseAdam", "SGD"])
def test_sparse_gradients(name):
    def network():
        return nn.Embedding.from_pretrained(torch.eye(7, 1), freeze=False, sparse=True)

    model, data = network(), (torch.arange(100) % 7, DATA[1])
    expected = by_hand(model, getattr(torch.optim, name)(model.parameters(), lr=0.1), data)
    assert_close(trained(network(), data, optimizer={"type": name, "lr": 0.1}), expected)


def test_an_optimizer_as_a_class_a_function_or_an_object():
    model = mlp()
    expected = by_hand(model, torch.optim.RMSprop(model.parameters(), lr=0.02))
    for given in (
        lambda model: {"type": torch.optim.RMSprop, "lr": 0.02},
        lambda model: {"type": "torch.optim:RMSprop", "lr": 0.02},
        lambda model: lambda parameters: torch.optim.RMSprop(parameters, lr=0.02),
        lambda model: torch.optim.RMSprop(model.parameters(), lr=0.02),
    ):
        model = mlp()
        assert_close(trained(model, optimizer=given(model)), expected)


def test_an_optimizer_of_another_model_is_refused():
    with pytest.raises(ConfigError, match="not the model's"):
        trained(mlp(), optimizer=torch.optim.SGD(mlp().parameters()))


@pytest.mark.parametrize("name", ["AdamW", "RMSprop"])
def test_the_first_matching_group_wins(name):
    model = mlp()
    groups = [
        {"params": [model[0].weight]},
        {"params": [model[0].bias, model[2].bias], "weight_decay": 0.0},
        {"params": [model[2].weight], "lr": 0.05},
    ]
    expected = by_hand(model, getattr(torch.optim, name)(groups, lr=0.01, weight_decay=0.5))
    groups = [{"params": "*.bias", "weight_decay": 0}, {"params": "2", "lr": 0.05}]
    optimizer = {"type": name, "lr": 0.01, "weight_decay": 0.5, "groups": groups}
    assert_close(trained(mlp(), optimizer=optimizer), expected)


@pytest.mark.parametrize(
    ("patterns", "message"), [(["0.wieght"], "Did you mean '0.weight'"), (["*", "0"], "is empty")]
)
def test_a_group_without_parameters_is_an_error(patterns, message):
    groups = [{"params": pattern, "lr": 0.1} for pattern in patterns]
    with pytest.raises(ConfigError, match=message):
        trained(mlp(), optimizer={"type": "sgd", "groups": groups})


@pytest.mark.parametrize(
    ("setting", "clip"),
    [("clip_norm", nn.utils.clip_grad_norm_), ("clip_value", nn.utils.clip_grad_value_)],
)
def test_clipping_comes_before_the_update(setting, clip):
    model, sgd = mlp(), {"type": "sgd", "lr": 0.1}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    expected = by_hand(model, optimizer, clip=lambda parameters: clip(parameters, 0.2))
    assert_close(trained(mlp(), optimizer=sgd, **{setting: 0.2}), expected)
    assert not trained(mlp(), optimizer=sgd)["0.weight"].allclose(expected["0.weight"], atol=1e-3)


WEIGHTS = torch.tensor([0.2, 1.0, 3.0])
LABELLED = classification(100)
BINARY = LABELLED[0], (LABELLED[1] == 0).long()
BALANCED = 100 / (3 * LABELLED[1].bincount())


@pytest.mark.parametrize(
    ("loss", "data", "plain"),
    [
        ("mae", DATA, nn.L1Loss()),
        ({"type": "huber", "delta": 0.3}, DATA, nn.HuberLoss(delta=0.3)),
        (lambda a, b: (a - b).cosh().mean(), DATA, lambda a, b: (a - b).cosh().mean()),
        (None, LABELLED, nn.CrossEntropyLoss()),
        (nn.CrossEntropyLoss(ignore_index=1), LABELLED, nn.CrossEntropyLoss(ignore_index=1)),
        (
            {"type": "cross_entropy", "weight": WEIGHTS.tolist(), "label_smoothing": 0.1},
            LABELLED,
            nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1),
        ),
        ({"type": "cross_entropy", "weight": "balanced"}, LABELLED, nn.CrossEntropyLoss(BALANCED)),
        (
            {"type": "bce", "pos_weight": 3.0},
            BINARY,
            lambda a, b: F.binary_cross_entropy_with_logits(a, b.float(), pos_weight=WEIGHTS[2]),
        ),
    ],
)
def test_losses(loss, data, plain):
    width = 3 if data is LABELLED else 1
    model = mlp(4, width)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    expected = by_hand(model, optimizer, data, lambda a, b: plain(a.squeeze(1), b))
    found = trained(mlp(4, width), data, loss=loss, optimizer={"type": "sgd", "lr": 0.1})
    assert_close(found, expected)


def test_batch_norm_trains_in_train_mode():
    model = mlp(4, 1, nn.BatchNorm1d(8))
    expected = by_hand(model.train(), torch.optim.SGD(model.parameters(), lr=0.1))
    found = trained(mlp(4, 1, nn.BatchNorm1d(8)).eval(), optimizer={"type": "sgd", "lr": 0.1})
    assert_close(found, expected)

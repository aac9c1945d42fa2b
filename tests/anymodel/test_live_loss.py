"""One of torch's losses, given as an object, is the one that runs."""

import pytest
import torch
from by_hand import assert_close, by_hand, fit
from support import classification, mlp, regression
from torch import nn
from torch.nn import functional as F

import stoker
from stoker.errors import DataError

CLASSES = classification()
AMOUNTS = CLASSES[0], CLASSES[0][:, :3].sin()
LABELS = CLASSES[0], (AMOUNTS[1] > 0).float()
WEIGHTS = [1.0, 4.0, 0.5]
SGD = {"type": "sgd", "lr": 0.02}


def setting(name, value):
    return lambda loss: setattr(loss, name, value)


def doubled(loss):
    loss.forward = lambda output, target: 2 * type(loss).forward(loss, output, target)


def scaled_by_a_hook(loss):
    loss.register_forward_hook(lambda _, inputs, value: value * value.detach())


def sharpened_by_a_hook(loss):
    loss.register_forward_pre_hook(lambda _, inputs: (3 * inputs[0], inputs[1]))


def weighted():
    return nn.CrossEntropyLoss(torch.tensor([2.0, 1.0, 1.0]))


CHANGES = {
    "label_smoothing": (nn.CrossEntropyLoss, CLASSES, setting("label_smoothing", 0.5)),
    "weight in place": (weighted, CLASSES, lambda loss: loss.weight.mul_(torch.tensor(WEIGHTS))),
    "weight rebound": (weighted, CLASSES, setting("weight", torch.tensor(WEIGHTS))),
    "weight added": (nn.NLLLoss, CLASSES, setting("weight", torch.tensor(WEIGHTS))),
    "weight dropped": (weighted, CLASSES, setting("weight", None)),
    "ignore_index": (nn.CrossEntropyLoss, CLASSES, setting("ignore_index", 1)),
    "sum": (weighted, CLASSES, setting("reduction", "sum")),
    "mean": (lambda: nn.MSELoss(reduction="sum"), AMOUNTS, setting("reduction", "mean")),
    "none": (weighted, CLASSES, setting("reduction", "none")),
    "pos_weight": (nn.BCEWithLogitsLoss, LABELS, setting("pos_weight", torch.tensor(WEIGHTS))),
    "delta": (nn.HuberLoss, AMOUNTS, setting("delta", 0.1)),
    "beta": (nn.SmoothL1Loss, AMOUNTS, setting("beta", 0.1)),
    "forward": (weighted, CLASSES, doubled),
    "hook": (nn.L1Loss, AMOUNTS, scaled_by_a_hook),
    "pre-hook": (nn.CrossEntropyLoss, CLASSES, sharpened_by_a_hook),
}


def plainly(loss, data, after=lambda: None, **settings):
    def mean(model, inputs, target):
        return loss(model(inputs), target).mean()

    optimizer = torch.optim.SGD((model := mlp(4, 3)).parameters(), SGD["lr"])
    return by_hand(model, data, mean, optimizer=optimizer, after=after, **settings)


@pytest.mark.parametrize("at", [1, 9], ids=["eager", "replayed"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_in_mid_run_acts_as_in_a_plain_loop(name, at):
    class Changes(stoker.Callback):
        def on_step(self, event):
            if event.step == at:
                change(loss)

    build, data, change = CHANGES[name]
    loss, plain, steps = build(), build(), iter(range(1, 99))
    fit(model := mlp(4, 3), data, loss=loss, optimizer=SGD, epochs=6, callbacks=[Changes()])
    expected = plainly(plain, data, lambda: next(steps) == at and change(plain), epochs=6)
    assert_close(model, expected)


class OwnSum(nn.MSELoss):
    pass


@pytest.mark.parametrize("kind", [nn.MSELoss, OwnSum])
@pytest.mark.parametrize("settings", [{}, {"micro_batch": 10}, {"precision": "fp16"}], ids=str)
def test_a_sum_is_not_averaged_however_it_is_split(kind, settings):
    data, loss = [field[:90] / 4 for field in AMOUNTS], kind(reduction="sum")
    if "precision" in settings:  # so small that the first scale does not overflow
        loss.register_forward_hook(lambda _, inputs, value: value / 64)
    fit(model := mlp(4, 3), tuple(data), loss=loss, optimizer=SGD, epochs=4, **settings)
    assert_close(model, plainly(loss, data, epochs=4), 1e-3 if "precision" in settings else 1e-5)


def test_lbfgs_searches_along_the_same_sum():
    def closure():
        optimizer.zero_grad()
        value = loss(expected(AMOUNTS[0]), AMOUNTS[1])
        value.backward()
        return value

    options, loss = {"max_iter": 4, "line_search_fn": "strong_wolfe"}, nn.MSELoss(reduction="sum")
    settings = {"optimizer": {"type": "lbfgs", "lr": 1} | options, "batch_size": 96, "steps": 1}
    fit(model := mlp(4, 3), AMOUNTS, loss=loss, **settings)
    optimizer = torch.optim.LBFGS((expected := mlp(4, 3)).parameters(), **options)
    optimizer.step(closure)
    assert_close(model, expected, 1e-4)


def test_the_users_loss_is_left_as_it_was():
    weights = torch.tensor(WEIGHTS, dtype=torch.float64)
    before = dict(vars(loss := nn.CrossEntropyLoss(weights)))
    fit(model := mlp(4, 3), CLASSES, CLASSES, loss=loss, optimizer=SGD)
    assert vars(loss) == before and loss.weight is weights and weights.dtype == torch.float64
    assert_close(model, plainly(nn.CrossEntropyLoss(weights.float()), CLASSES))


def test_a_hooked_loss_survives_a_batch_with_nothing_to_count():
    inputs, labels = CLASSES[0], CLASSES[1].clone()
    labels[:32] = -100
    (hooked := nn.CrossEntropyLoss()).register_forward_hook(lambda *_: None)
    fit(model := mlp(4, 3), (inputs, labels), loss=hooked)
    fit(expected := mlp(4, 3), (inputs, labels), loss=F.cross_entropy)
    assert_close(model, expected)


@pytest.mark.parametrize("rows", [3, 5])
def test_a_loss_that_subtracts_unlike_shapes_is_refused(rows):
    with pytest.raises(DataError, match="would broadcast"):
        fit(mlp(4, 3), regression(rows), loss=lambda output, target: (output - target).abs())

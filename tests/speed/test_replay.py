"""A replayed step gives the eager bits, and whatever it cannot stand in for runs eagerly."""

import random
import time

import numpy as np
import pytest
import torch
from support import classification, mlp, regression
from torch import nn
from torch.nn import functional as F

import stoker
from stoker.engine.fast.recording import Program
from stoker.engine.fast.replay import Replay

SEEN = []
COUNTER = {"calls": 0}
GENERATOR = np.random.default_rng(0)


@pytest.fixture
def plays(monkeypatch):
    """Grows by one for each replayed step."""
    calls, play = [], Replay._play

    def counted(self, program: Program, inputs, seed):
        calls.append(seed)
        return play(self, program, inputs, seed)

    monkeypatch.setattr(Replay, "_play", counted)
    return calls


def trained(build, data, **settings):
    torch.manual_seed(0)
    model = build()
    settings = {"epochs": 8, "batch_size": 20, "verbose": 0} | settings
    result = stoker.Trainer(model, **settings).fit(data, valid=data)
    return model.state_dict(), result.history


def assert_same_as_eager(build, data, **settings):
    weights, history = trained(build, data, **settings)
    eager_weights, eager_history = trained(build, data, compile=False, **settings)
    torch.testing.assert_close(weights, eager_weights, rtol=0, atol=0)
    assert history.equals(eager_history)


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 1)

    def forward(self, x):
        return self.last(self.middle(self.first(x)))

    def middle(self, x):
        return x.relu()


class Residual(Base):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.norm, self.scale = nn.LayerNorm(8), 0.5

    def middle(self, x):
        parts = []
        for block in self.blocks:
            x = x + self.scale * F.gelu(block(self.norm(x)))
            parts.append(x)
        return F.dropout(torch.stack(parts).mean(0), 0.2, self.training)


class Tied(Base):
    """Two parameters get the very same gradient tensor, one a transposed one, and one none."""

    def __init__(self):
        super().__init__()
        self.one, self.other = nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.randn(8, 8))
        self.turned, self.idle = nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.ones(3))

    def middle(self, x):
        return (x @ (self.one + self.other) @ (self.turned.t() * 0.1)).tanh()


class InPlace(Base):
    def forward(self, x):
        x *= 2
        x[:, 0] = x[:, 1]
        return super().forward(x + 0.1 * torch.randn_like(x))


@pytest.mark.parametrize(
    "build",
    [
        mlp,
        lambda: mlp(4, 1, nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(0.3)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 1)),
        Residual,
        Tied,
        InPlace,
    ],
)
@pytest.mark.parametrize("settings", [{}, {"clip_norm": 0.1, "ema": 0.9, "schedule": "cosine"}])
def test_a_replayed_run_is_the_eager_run(build, settings, plays):
    assert_same_as_eager(build, regression(), loss="mse", **settings)
    assert len(plays) > 20


@pytest.mark.parametrize(
    "loss",
    [
        "cross_entropy",
        {"type": "cross_entropy", "weight": [1, 2, 3], "label_smoothing": 0.1},
        lambda output, target: F.cross_entropy(output, target) + output.square().mean(),
    ],
)
def test_losses_whose_count_depends_on_the_batch(loss, plays):
    assert_same_as_eager(lambda: mlp(4, 3), classification(), loss=loss)
    assert len(plays) > 20


def test_a_task_with_terms_on_a_data_set_of_dicts(plays):
    class Penalised(stoker.Task):
        def loss(self, model, batch):
            error = (model(batch["x"])[:, 0] - batch["target"]).square().sum()
            size = model[0].weight.abs().sum()
            return stoker.Loss(error + size, len(batch["x"]), {"error": error, "size": size})

    samples = [{"x": x, "target": y} for x, y in zip(*regression(), strict=True)]
    assert_same_as_eager(mlp, samples, task=Penalised())
    assert len(plays) > 20


class Counts(Base):
    calls = 0

    def middle(self, x):
        self.calls += self.training
        return x * min(self.calls // 15, 2)


class Branches(Base):
    def middle(self, x):
        return x.relu() if x[0, 0] > -1 else -x


class Masks(Base):
    def middle(self, x):
        return x - x[x > 0].mean()


class ReadsValues(Base):
    def middle(self, x):
        return x * torch.tensor([x[0, 0].detach().sign()])


class PythonRandom(Base):
    def middle(self, x):
        return x * (2 if random.random() < 0.1 else 1)


class NumpyRandom(Base):
    def middle(self, x):
        return x * (2 if np.random.rand() < 0.1 else 1)


class OwnGenerator(Base):
    def middle(self, x):
        return x * (GENERATOR.random() < 2)


class Clock(Base):
    def middle(self, x):
        return x * (time.time() > 0)


class Records(Base):
    def middle(self, x):
        SEEN.append(len(x))
        return x


class CountsGlobally(Base):
    def middle(self, x):
        COUNTER["calls"] += 1
        return x


class Prints(Base):
    def middle(self, x):
        print(end="")
        return x


def hooked():
    model = mlp()
    model[0].register_forward_hook(lambda *_: None)
    return model


def with_gradient_hook():
    model = mlp()
    model[0].weight.register_hook(lambda gradient: None)
    return model


@pytest.mark.parametrize(
    "build",
    [
        *(Counts, Branches, Masks, ReadsValues, PythonRandom, NumpyRandom, OwnGenerator, Clock),
        *(Records, CountsGlobally, Prints, hooked, with_gradient_hook),
        lambda: mlp(4, 1, nn.BatchNorm1d(8, momentum=None)),
    ],
)
def test_what_python_decides_is_never_replayed(build, plays):
    assert_same_as_eager(build, regression(), loss="mse")
    assert not plays


def test_a_callback_that_changes_the_model_is_obeyed(plays):
    class Anneal(stoker.Callback):
        def on_log(self, event):
            event.model.scale = 1 / (1 + event.step)

    assert_same_as_eager(Residual, regression(), loss="mse", callbacks=[Anneal()])
    assert not plays


@pytest.mark.parametrize("change", ["attribute", "layer", "variable"])
def test_a_stream_that_changes_the_model_is_obeyed(change, plays):
    def weights(**settings):
        torch.manual_seed(0)
        model, inputs, targets = nn.Sequential(Residual(), nn.Dropout(0.1)), *regression()
        weight = 1.0

        def batches():
            nonlocal weight
            yield from [(inputs, targets)] * 12
            if change == "variable":
                weight = 5.0
            else:
                setattr(*((model[0], "scale") if change == "attribute" else (model[1], "p")), 0.7)
            yield from [(inputs, targets)] * 12

        def loss(output, target):
            return (output - weight * target).square().mean()

        stoker.Trainer(model, loss=loss, steps=24, **settings).fit(batches())
        return model.state_dict()

    torch.testing.assert_close(weights(), weights(compile=False), rtol=0, atol=0)
    assert 0 < len(plays) < 12


def test_tensors_that_a_task_updates_in_place_advance_once_a_step(plays):
    class Counted(stoker.Task):
        def __init__(self):
            self.steps = torch.zeros(())

        def loss(self, model, batch):
            self.steps.add_(1)
            return stoker.Loss(model(batch[0]).square().sum(), len(batch[0]))

    task = Counted()
    stoker.Trainer(mlp(), task=task, steps=20, batch_size=8).fit(regression())
    assert plays and task.steps == 20


def test_a_late_unknown_label_still_gets_its_message(plays):
    inputs, labels = classification(400)
    samples = [*zip(inputs, labels.tolist(), strict=True)]
    samples[-1] = inputs[-1], 7
    trainer = stoker.Trainer(mlp(4, 3), loss="cross_entropy", batch_size=20, shuffle=False)
    with pytest.raises(stoker.DataError, match="unknown label 7"):
        trainer.fit(samples)
    assert plays


def test_a_class_attribute_that_changes_on_the_way_is_seen():
    class Tempered(Base):
        def middle(self, x):
            return x * self.temperature

    def build():
        Tempered.temperature = 1.0
        return Tempered()

    def schedule(step):
        Tempered.temperature = 1.0 if step < 20 else 3.0
        return 1.0

    assert_same_as_eager(build, regression(), schedule=schedule)


def test_batches_of_one_shape_may_name_their_fields_otherwise():
    class Either(Base):
        def forward(self, left=None, right=None):
            return super().forward(left) if right is None else -super().forward(right)

    inputs, target = regression()
    weights = []
    for compiled in ("auto", False):
        torch.manual_seed(0)
        model = Either()
        stream = ({side: inputs, "target": target} for side in ["left"] * 12 + ["right"] * 12)
        stoker.Trainer(model, loss="mse", steps=24, compile=compiled).fit(stream)
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)

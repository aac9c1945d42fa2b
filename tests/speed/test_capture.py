"""A captured step gives the eager bits, and whatever it cannot stand in for runs eagerly."""

import random
import time

import numpy as np
import pytest
import torch
from stopping import fitting, stops_anywhere
from support import classification, mlp, regression
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import stoker

SEEN = []
COUNTER = {"calls": 0}
GENERATOR = np.random.default_rng(0)


def trained(build, data, **settings):
    torch.manual_seed(0)
    model = build()
    settings = {"epochs": 8, "batch_size": 20, "verbose": 0} | settings
    result = stoker.Trainer(model, **settings).fit(data, valid=data)
    return model.state_dict(), result.history


@pytest.fixture
def assert_same_as_eager(device):
    def check(build, data, **settings):
        weights, history = trained(build, data, device=device, **settings)
        eager, eager_history = trained(build, data, device=device, compile=False, **settings)
        torch.testing.assert_close(weights, eager, rtol=0, atol=0)
        assert history.equals(eager_history)

    return check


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


class Attends(Base):
    def __init__(self):
        super().__init__()
        self.layer, self.places = nn.TransformerEncoderLayer(4, 1, 8), nn.Embedding(2, 4)

    def middle(self, x):
        tokens = x.view(-1, 2, 4) + self.places(torch.arange(2, device=x.device))
        return self.layer(tokens.transpose(0, 1)).transpose(0, 1).flatten(1)


@pytest.mark.parametrize(
    "build",
    [
        mlp,
        lambda: mlp(4, 1, nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(0.3)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 1)),
        Residual,
        Tied,
        InPlace,
        Attends,
    ],
)
@pytest.mark.parametrize("settings", [{}, {"clip_norm": 0.1, "ema": 0.9, "schedule": "cosine"}])
def test_a_replayed_run_is_the_eager_run(build, settings, plays, assert_same_as_eager):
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
def test_losses_whose_count_depends_on_the_batch(loss, plays, assert_same_as_eager):
    assert_same_as_eager(lambda: mlp(4, 3), classification(), loss=loss)
    assert len(plays) > 20


def test_a_task_with_terms_on_a_data_set_of_dicts(plays, assert_same_as_eager):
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


class ReadsValues(Base):
    def middle(self, x):
        return x * torch.tensor([x[0, 0].detach().sign()]).to(x)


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


class Checkpointed(Base):
    def middle(self, x):
        return checkpoint(self.last, x, use_reentrant=True) + x if self.training else x


def with_hook_after_accumulation():
    def halve(parameter):
        parameter.grad.mul_(0.5)

    model = mlp()
    model[0].weight.register_post_accumulate_grad_hook(halve)
    return model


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
        *(Counts, PythonRandom, NumpyRandom, OwnGenerator, Clock),
        pytest.param(ReadsValues, marks=pytest.mark.emulated(skip="torch.tensor reads unseen")),
        *(Records, CountsGlobally, Prints, hooked, with_gradient_hook),
        *(Checkpointed, with_hook_after_accumulation),
    ],
)
@pytest.mark.emulated(waits="some of these models read values")
def test_what_python_decides_is_never_replayed(build, plays, capsys, assert_same_as_eager):
    assert_same_as_eager(build, regression(), loss="mse")
    assert not plays
    stoker.Trainer(build(), loss="mse", epochs=2, batch_size=20).fit(regression())
    assert capsys.readouterr().err.count("The step runs eagerly: ") == 1


def test_a_callback_that_changes_the_model_is_obeyed(plays, assert_same_as_eager):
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
    assert len(plays) == 14  # it is recorded anew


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
    trainer = stoker.Trainer(
        mlp(4, 3), loss="cross_entropy", batch_size=20, shuffle=False, device="cpu"
    )
    with pytest.raises(stoker.DataError, match="unknown label 7"):
        trainer.fit(samples)
    assert plays


def test_a_class_attribute_that_changes_on_the_way_is_seen(assert_same_as_eager):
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


@pytest.mark.parametrize(
    "settings",
    [
        {"micro_batch": 10},
        {"optimizer": "rmsprop", "clip_value": 0.01, "ema": 0.9},
        {"optimizer": {"type": "sgd", "lr": 0.1, "momentum": 0.9}, "schedule": "cosine"},
        {"optimizer": {"type": "lbfgs", "max_iter": 2, "lr": 0.1}},
        {
            "optimizers": {
                "a": {"type": "adam", "params": "0.*"},
                "b": {"type": "sgd", "params": "3.*"},
            }
        },
        {"freeze": {"params": "0.*", "until": "3 epochs"}},
        {"precision": "bf16"},
        {"precision": "fp16"},
    ],
    ids=str,
)
def test_every_kind_of_step_is_captured(settings, plays, assert_same_as_eager):
    assert_same_as_eager(lambda: mlp(4, 1, nn.Dropout(0.2)), regression(), loss="mse", **settings)
    assert len(plays) > 15


def test_the_kernels_for_amd_are_replayed_too(plays, monkeypatch):
    def build():
        layers = nn.Linear(4, 200), nn.ReLU(), nn.Dropout(0.2), nn.Linear(200, 200), nn.ReLU()
        return nn.Sequential(*layers, nn.Linear(200, 1))

    for module in ("policy", "kernels"):
        monkeypatch.setattr(f"stoker.accel.{module}.processor", lambda: "AMD EPYC, AVX512")
    settings = {"batch_size": 48, "epochs": 10, "device": "cpu"}
    runs = [trained(build, regression(), compile=each, **settings)[0] for each in ("auto", False)]
    torch.testing.assert_close(*runs, rtol=0, atol=0)
    assert plays


def replace_data(model):
    model.first.weight.data = model.first.weight.data * 2


@pytest.mark.parametrize(
    "change",
    [
        replace_data,
        lambda model: model.first.requires_grad_(False),
        lambda model: model.first.register_forward_hook(lambda _, inputs, output: output * 2),
        lambda model: model.first.weight.register_hook(lambda gradient: gradient * 0),
        lambda model: model.first.weight.detach().mul_(np.random.rand()),
        lambda model: setattr(model, "norm", nn.Tanh()),
    ],
)
def test_one_change_by_a_callback_is_obeyed(change, plays, assert_same_as_eager):
    class Once(stoker.Callback):
        def on_step(self, event):
            if event.step == 21:
                change(event.model)

    assert_same_as_eager(Residual, regression(), loss="mse", callbacks=[Once()])
    assert len(plays) > 10


def test_a_callback_sees_each_steps_gradients(device, plays):
    class Norms(stoker.Callback):
        def on_step(self, event):
            norms.append(event.model[0].weight.grad.norm().item())

    norms = []
    for setting in ("auto", False):
        trained(mlp, regression(), device=device, compile=setting, callbacks=[Norms()])
    assert plays and norms[:40] == norms[40:]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_captured_run_stops_anywhere(precision, device, plays, monkeypatch):
    def build():
        return mlp(4, 1, nn.BatchNorm1d(8), nn.Dropout(0.2))

    monkeypatch.setattr("stoker.accel.capture._WATCH_AFTER", 2)
    settings = {"ema": 0.9, "clip_norm": 0.5, "schedule": "cosine", "steps": 9, "batch_size": 19}
    stops_anywhere(fitting(build, regression(), device=device, precision=precision, **settings))
    assert plays

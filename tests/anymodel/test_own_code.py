"""The user's own model, loss, metric, optimiser, schedule, Task and Callback."""

import dataclasses
import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from by_hand import assert_close, by_hand, fit, mse, values
from stopping import Stopper, fitting, interrupt, stops_anywhere
from support import classification, cli, logged, mlp, record, regression
from torch import nn
from torch.nn import functional as F

import stoker

PARTS = """
import torch
from torch import nn
from torch.utils.data import Dataset

import stoker


class Waves(Dataset):
    def __init__(self, count):
        self.inputs = torch.arange(count * 3.0).view(count, 3).cos()

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index], self.inputs[index, :2].square()


class Net(nn.Sequential):
    def __init__(self, in_features, out_features, width):
        super().__init__(nn.Linear(in_features, width), nn.Tanh(), nn.Linear(width, out_features))
        for parameter in self.parameters():
            parameter.data = torch.arange(parameter.numel()).sin().view_as(parameter)


def powered(output, target, power):
    return (output - target).abs().pow(power).mean()


class Powered(stoker.Task):
    def __init__(self, power):
        self.power = power

    def loss(self, model, batch):
        inputs, target = batch
        errors = ((output := model(inputs)) - target).abs()
        total = errors.pow(self.power).sum()
        return stoker.Loss(total, errors.numel(), {"l1": errors.sum()}, output)

    def predict(self, model, batch):
        return model(batch).clamp(min=0)


class Worst(stoker.Metric):
    direction = "min"

    def __init__(self):
        self.errors = []

    def update(self, output, target):
        self.errors.append((output - target).abs().max())

    def merge(self, other):
        self.errors += other.errors

    def compute(self):
        return max(self.errors)


def bias(target, prediction):
    return (prediction - target).mean()


class Heavy(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                speed = self.state[parameter].setdefault("speed", torch.zeros_like(parameter))
                parameter -= group["lr"] * speed.mul_(0.5).add_(parameter.grad)


class Halving(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer, every):
        self.every = every
        super().__init__(optimizer)

    def get_lr(self):
        return [rate / 2 ** (self.last_epoch // self.every) for rate in self.base_lrs]


class Note(stoker.Callback):
    def __init__(self, text):
        self.text = text

    def on_end(self, event):
        (event.directory / "note.txt").write_text(f"{self.text} {event.step}")
"""

CONFIG = """
task: custom
data:
  train: {type: parts.py:Waves, count: 50}
  valid: {type: parts.py:Waves, count: 21}
model: {type: parts.py:Net, width: 5}
loss: {type: parts.py:powered, power: 1.5}
metrics: [parts.py:Worst, parts.py:bias]
optimizer: {type: parts.py:Heavy, lr: 0.05}
schedule: {type: parts.py:Halving, every: 3}
callbacks: [{type: parts.py:Note, text: done}]
monitor: worst
eval_every: 100%
epochs: 2
batch_size: 16
shuffle: false
"""


@pytest.fixture
def parts():
    Path("project").mkdir()
    Path("project/parts.py").write_text(PARTS)
    Path("project/own.yaml").write_text(CONFIG)
    return type("Parts", (), runpy.run_path("project/parts.py"))


def check(parts, model, scores, directory):
    expected, inputs = parts.Net(3, 2, 5), parts.Waves(21).inputs
    target = inputs[:, :2].square()
    optimizer = parts.Heavy(expected.parameters(), 0.05)
    train = parts.Waves(50).inputs
    by_hand(
        expected,
        (train, train[:, :2].square()),
        lambda model, x, y: parts.powered(model(x), y, 1.5),
        size=16,
        optimizer=optimizer,
        after=parts.Halving(optimizer, 3).step,
    )
    assert_close(model, expected)
    errors = (expected(inputs) - target).detach()
    truth = {
        "loss": errors.abs().pow(1.5).mean(),
        "worst": errors.abs().max(),
        "bias": errors.mean(),
    }
    assert {name: scores[name] for name in truth} == pytest.approx(
        {name: value.item() for name, value in truth.items()}, abs=1e-5
    )
    assert Path(directory, "note.txt").read_text() == "done 8"
    return inputs, expected(inputs).detach()


@pytest.mark.parametrize("own_task", [False, True])
def test_everything_from_a_config(parts, own_task):
    task = ["task={type: project/parts.py:Powered, power: 1.5}", "loss=null"] if own_task else []
    outcome = cli("train", "project/own.yaml", *task, "--json")
    assert outcome.exit_code == 0, outcome.stderr
    (run,) = json.loads(outcome.stdout)["runs"]
    trained = stoker.load(run["directory"])
    inputs, outputs = check(parts, trained.model, run["metrics"]["valid"], run["directory"])
    assert ("loss/l1" in run["metrics"]["valid"]) == own_task

    scored = json.loads(cli("evaluate", run["directory"], "--json").stdout)
    assert scored["metrics"] == run["metrics"]["valid"]
    shutil.rmtree("project")
    np.save("new.npy", inputs)
    assert cli("predict", run["directory"], "new.npy", "-o", "out.npy").exit_code == 0
    expected = outputs.clamp(min=0) if own_task else outputs
    np.testing.assert_allclose(np.load("out.npy"), expected, atol=1e-5)


@pytest.mark.parametrize("built", [False, True])
def test_everything_live(parts, built):
    model = parts.Net(3, 2, 5)
    if built:
        optimizer = parts.Heavy(model.parameters(), 0.05)
        own = {"task": parts.Powered(1.5), "schedule": lambda given: parts.Halving(given, 3)}
    else:
        optimizer = {"type": parts.Heavy, "lr": 0.05}
        own = {
            "loss": {"type": parts.powered, "power": 1.5},
            "schedule": {"type": parts.Halving, "every": 3},
        }
    result = fit(
        model,
        parts.Waves(50),
        parts.Waves(21),
        optimizer=optimizer,
        metrics=[parts.Worst() if built else parts.Worst, parts.bias],
        callbacks=[parts.Note("done")],
        batch_size=16,
        eval_every="100%",
        directory="run",
        **own,
    )
    check(parts, model, result.metrics["valid"], "run")


def test_another_users_run_needs_trust_before_its_code_runs(parts, monkeypatch, tmp_path):
    (result,) = stoker.train("project/own.yaml")
    assert (result.directory / "code/parts.py").read_text() == PARTS
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    np.save("new.npy", np.zeros((2, 3)))
    refused = cli("predict", result.directory, "new.npy")
    assert refused.exit_code == 2 and "--trust-code" in refused.stderr
    assert cli("predict", result.directory, "new.npy", "--trust-code").exit_code == 0


def test_smoke_runs_a_few_batches_and_leaves_nothing(parts, tmp_path):
    outcome = cli("train", "project/own.yaml", "epochs=1000", "--smoke", "--json")
    (run,) = json.loads(outcome.stdout)["runs"]
    assert run["steps"] == 3 and "worst" in run["metrics"]["valid"]
    assert [path.name for path in tmp_path.iterdir()] == ["project"]


def test_a_torchmetrics_metric():
    from torchmetrics.classification import MulticlassCohenKappa

    model, (inputs, labels) = mlp(4, 3), classification()
    scores = stoker.Trainer(model, metrics={"kappa": MulticlassCohenKappa(3)}, eval_batch_size=7)
    expected = MulticlassCohenKappa(3)(model(inputs), labels).item()
    assert scores.evaluate((inputs, labels))["kappa"] == pytest.approx(expected)


@pytest.mark.parametrize("micro_batch", [None, 20])
def test_lbfgs(micro_batch):
    inputs, target = (field.double() for field in regression())
    options = {"max_iter": 5, "line_search_fn": "strong_wolfe"}
    model, expected = mlp().double(), mlp().double()
    settings = {"batch_size": 96, "micro_batch": micro_batch}
    fit(model, (inputs, target), optimizer={"type": "lbfgs", **options}, **settings)
    optimizer = torch.optim.LBFGS(expected.parameters(), **options)

    def closure():
        optimizer.zero_grad()
        (loss := mse(expected, inputs, target)).backward()
        return loss

    for _ in range(2):
        optimizer.step(closure)
    assert_close(model, expected, 1e-8)


class Rivalry(stoker.Task):
    def loss(self, model, batch, phase):
        inputs, _ = batch
        fooled = model["critic"](model["maker"](inputs))
        if phase == "maker":
            return stoker.Loss(F.softplus(-fooled).sum(), len(inputs))
        total = F.softplus(fooled) + F.softplus(-model["critic"](inputs))
        return stoker.Loss(total.sum(), len(inputs))


def rivals():
    return nn.ModuleDict({"maker": mlp(4, 4), "critic": mlp(4, 1, seed=1)})


OPTIMIZERS = {
    "critic": {"type": "sgd", "lr": 0.2, "params": "critic.*"},
    "maker": {"type": "adam", "lr": 0.01, "params": "maker.*"},
}


@pytest.mark.parametrize("micro_batch", [None, 10])
def test_several_optimizers_take_turns(micro_batch):
    settings = {"optimizer": None, "optimizers": OPTIMIZERS, "micro_batch": micro_batch}
    result = fit(
        model := rivals(), regression(), regression(9), task=Rivalry(), epochs=1, **settings
    )
    expected = rivals()
    optimizers = {
        "critic": torch.optim.SGD(expected["critic"].parameters(), 0.2),
        "maker": torch.optim.Adam(expected["maker"].parameters(), 0.01),
    }
    for inputs in regression()[0].split(32):
        for phase, optimizer in optimizers.items():
            expected.zero_grad()
            (Rivalry().loss(expected, (inputs, None), phase).total / 32).backward()
            optimizer.step()
    assert_close(model, expected)
    assert set(result.metrics["valid"]) == {"loss", "loss/critic", "loss/maker"}


def test_several_optimizers_stop_anywhere():
    stops_anywhere(fitting(rivals, regression(), task=Rivalry(), optimizers=OPTIMIZERS, steps=4))


class Bare(stoker.Task):
    def __init__(self, make):
        self.make = make

    def loss(self, model, batch):
        return self.make(model(batch[0]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": Bare(torch.mean)}, r"Return stoker.Loss\(total, count\)"),
        ({"task": Bare(lambda output: stoker.Loss(output, 1))}, "Sum it"),
        ({"task": Bare(lambda output: stoker.Loss(output.sum().item(), 1))}, "not a tensor"),
        ({"task": Bare(lambda out: stoker.Loss(out.sum(), 1)), "metrics": "mae"}, "output=output"),
        ({"task": Bare(torch.mean), "loss": "mse"}, "no effect"),
        ({"task": nn.MSELoss()}, "expected a stoker.Task"),
        ({"task": Rivalry()}, "phase"),
        ({"task": Bare(torch.sum), "optimizer": None, "optimizers": OPTIMIZERS}, "phase"),
    ],
)
def test_a_task_that_breaks_the_contract_is_told_how(settings, message):
    with pytest.raises(stoker.StokerError, match=message):
        fit(mlp(), regression(), regression(9), **settings)


def test_a_task_may_take_gradients_of_the_model_in_evaluation_too():
    class Slope(stoker.Task):
        @torch.enable_grad()
        def loss(self, model, batch):
            inputs = batch.clone().requires_grad_()
            (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
            return stoker.Loss((slope - 1).square().sum(), slope.numel())

    inputs, _ = regression()
    losses = values(fit(mlp(), inputs, inputs, task=Slope(), epochs=5), "loss", "valid")
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.7 * losses[0]


def test_lazy_layers_get_their_shapes():
    model = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(1))
    fit(model, regression(), ema=0.5, directory="run", epochs=9)
    assert model[0].weight.shape == (8, 4)
    assert mse(model, *regression()) < 0.95 * regression()[1].var()


def test_callbacks_hear_of_everything_in_order():
    heard = []

    class Listener:
        def __getattr__(self, hook):
            if not hook.startswith("on_") or hook == "on_step":
                raise AttributeError(hook)
            return lambda event: heard.append((hook, event))

    data = regression()
    result = fit(mlp(), data, data, data, callbacks=[Listener()], directory="run")
    assert [(hook, event.step, event.split) for hook, event in heard] == [
        ("on_start", 0, None),
        *[(h, n, s) for n in (3, 6) for h, s in (("on_log", "train"), ("on_eval", "valid"))],
        ("on_checkpoint", 6, None),
        ("on_eval", 6, "test"),
        ("on_end", 6, "valid"),
    ]
    last = heard[-1][1]
    assert last.metrics == result.metrics["valid"] and (last.epoch, last.total_steps) == (2, 6)
    assert heard[-3][1].checkpoint.is_dir()
    with pytest.raises(dataclasses.FrozenInstanceError):
        last.step = 0
    with pytest.raises(TypeError):
        last.metrics["loss"] = 0


def test_a_callback_stops_the_run_and_keeps_its_state():
    class Budget(stoker.Callback):
        used = 0

        def on_log(self, event):
            self.used += 1
            if self.used == 5:
                event.stop()

        def state_dict(self):
            return {"used": self.used}

        def load_state_dict(self, state):
            self.used = state["used"]

    settings = {"directory": "run", "log_every": "1 step", "epochs": 9}
    with pytest.raises(KeyboardInterrupt):
        fit(mlp(), regression(), 0.1, callbacks=[Budget(), Stopper(2, interrupt)], **settings)
    assert fit(mlp(), regression(), 0.1, callbacks=[Budget(), Stopper()], **settings).steps == 5
    assert record("run")["stopped_by"] == "callback"
    assert (logged("run")[-1]["step"], logged("run")[-1]["split"]) == (5, "valid")


def test_a_hook_of_another_library_is_an_error():
    class Ported(stoker.Callback):
        def on_train_epoch_end(self, trainer, module):
            pass

    with pytest.raises(stoker.ConfigError, match="on_train_epoch_end"):
        fit(mlp(), regression(), callbacks=[Ported()])


class Drifting(torch.utils.data.Dataset):
    """Each read changes the next."""

    def __init__(self):
        (self.inputs, self.target), self.reads = regression(24), 0

    def __len__(self):
        return len(self.target)

    def __getitem__(self, index):
        self.reads += 1
        return self.inputs[index] + self.reads / 100, self.target[index]


def test_a_fold_is_not_changed_by_what_earlier_folds_did_to_the_data_set():
    config = {"task": "custom", "model": mlp, "loss": "mse", "epochs": 1}
    data = {"train": {"type": Drifting}}
    *_, last = stoker.train(config | {"data": data, "folds": 3}, verbose=0)
    data["test"] = {"folds": 3, "fold": 2}
    (alone,) = stoker.train(config | {"data": data}, runs="alone", verbose=0)
    assert last.metrics == alone.metrics

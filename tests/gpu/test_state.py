"""What a task, a loss, a callback, an optimiser or a metric holds goes where the model does."""

import copy
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import pytest
import torch
from by_hand import assert_close, by_hand, fit, mse, values
from stopping import Stopper, fitting, interrupt, stops_anywhere
from support import classification, mlp, regression
from torch import nn
from torchmetrics import MeanAbsoluteError

import stoker

pytestmark = pytest.mark.gpu
DATA = regression()


class Pair(NamedTuple):
    scale: torch.Tensor
    name: str


@dataclass(frozen=True)
class Settings:
    scale: torch.Tensor


class Scaled(nn.Module):
    """Its scale is no buffer."""

    def __init__(self):
        super().__init__()
        self.scale = torch.tensor([1.5])

    def forward(self, output, target):
        return (self.scale * (output - target)).square().mean()


class Nested(stoker.Task):
    shift = torch.tensor([0.1])

    def __init__(self):
        self.first = torch.tensor([1.1])
        self.levels = {"all": [self.first, (torch.tensor([0.9]), Pair(torch.tensor([1.2]), ""))]}
        self.settings, self.parts = Settings(torch.tensor([0.8])), [Scaled()]

    def loss(self, model, batch):
        first, (second, pair) = self.levels["all"]
        assert first is self.first
        output = model(batch[0])[:, 0] * first * second * pair.scale * self.settings.scale
        return stoker.Loss(self.parts[0](output + self.shift, batch[1]) * len(output), len(output))


def scaled(output, target, scale):
    return (scale * (output - target)).square()


@pytest.mark.parametrize(
    "how",
    [
        lambda: {"task": Nested()},
        lambda: {"loss": Scaled()},
        lambda: {"loss": partial(scaled, scale=torch.tensor([1.5]))},
    ],
)
def test_tensors_are_moved_however_they_are_held(how):
    fit(model := mlp(), DATA, DATA, device="cuda", **how())
    fit(expected := mlp(), DATA, DATA, **how())
    assert_close(model.cpu(), expected)


class Centred(stoker.Task):
    def __init__(self):
        self.centre, self.recent = torch.zeros(1), deque(maxlen=2)

    def loss(self, model, batch):
        output = model(batch[0])
        if model.training:
            self.recent.append(output.detach().mean(0))
            self.centre = 0.9 * self.centre + 0.1 * torch.cat(list(self.recent)).mean()
        return stoker.Loss((output - self.centre - batch[1][:, None]).square().sum(), len(output))

    def state_dict(self):
        return {"centre": self.centre, "recent": self.recent}

    def load_state_dict(self, state):
        self.centre, self.recent = state["centre"], state["recent"]


class Averages(stoker.Callback):
    """It keeps one sum on the device, one on the host, and a generator."""

    def __init__(self):
        self.sums, self.on_host, self.noise = {}, torch.zeros(8), torch.Generator()

    def on_step(self, event):
        bias = event.model[0].bias.detach()
        self.sums["bias"] = self.sums.get("bias", 0) + bias
        self.on_host = self.on_host + bias.cpu() + torch.rand(8, generator=self.noise)

    def state_dict(self):
        return {"sums": self.sums, "on_host": self.on_host, "noise": self.noise.get_state()}

    def load_state_dict(self, state):
        self.sums, self.on_host = state["sums"], state["on_host"]
        self.noise.set_state(state["noise"])


def stateful(made, **settings):
    def live(model):
        made.append(Averages())
        return {"task": Centred(), "callbacks": made[-1:]}

    return fitting(mlp, DATA, live=live, steps=5, **settings)


def test_restored_state_is_where_it_was():
    stops_anywhere(stateful(made := [], device="cuda"))
    torch.testing.assert_close(made[-1].state_dict(), made[0].state_dict(), rtol=0, atol=0)


def test_each_seed_meets_a_shared_task_as_it_was_and_on_the_device():
    def losses(device):
        config = {"task": Centred(), "data": {"train": DATA}, "model": mlp, "device": device}
        results = stoker.train(config | {"seeds": 2, "epochs": 1}, runs=device, verbose=0)
        return [values(result, "loss")[0] for result in results]

    assert losses("cuda") == pytest.approx(losses("cpu"), rel=1e-4)


@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu")])
def test_state_follows_a_run_that_goes_on_elsewhere(devices):
    job = stateful(made := [])
    job("unbroken", device="cpu")
    with pytest.raises(KeyboardInterrupt):
        job("moved", [Stopper(2, interrupt)], device=devices[0])
    job("moved", [stopper := Stopper()], device=devices[1])
    assert stopper.starts == [2] and made[-1].sums["bias"].device.type == devices[1]
    torch.testing.assert_close(made[-1].state_dict(), made[0].state_dict(), check_device=False)


@pytest.mark.parametrize("kind", [torch.optim.Adagrad, torch.optim.Adam, torch.optim.RMSprop])
def test_an_optimiser_that_has_stepped_on_the_host_goes_on(kind):
    def warmed():
        optimizer = kind((model := mlp()).parameters(), lr=0.01)
        return by_hand(model, DATA, mse, epochs=1, optimizer=optimizer), optimizer

    (model, optimizer), (expected, plain) = warmed(), warmed()
    fit(model, DATA, optimizer=optimizer, device="cuda")
    assert_close(model.cpu(), by_hand(expected, DATA, optimizer=plain))


class ByColumn(stoker.Metric):
    def __init__(self):
        self.sums = {"errors": torch.zeros(1), "rows": [torch.zeros(1)]}

    def update(self, output, target):
        self.sums["errors"] += (output - target).abs().sum(0, keepdim=True)
        self.sums["rows"][0] += torch.ones_like(target).sum()

    def merge(self, other):
        raise NotImplementedError

    def compute(self):
        return float(self.sums["errors"] / self.sums["rows"][0])


def test_every_kind_of_metric_follows():
    metrics = {"built_in": "mae", "own": (own := ByColumn()), "library": MeanAbsoluteError()}
    metrics["function"] = lambda target, prediction: abs(target - prediction).mean()
    scores = fit(model := mlp(), DATA, DATA, metrics=metrics, device="cuda").metrics["valid"]
    expected = (model.cpu()(DATA[0])[:, 0] - DATA[1]).abs().mean().item()
    assert [scores[name] for name in metrics] == pytest.approx([expected] * 4, rel=1e-4)
    assert own.sums["errors"].is_cpu


def test_a_live_loss_is_on_the_device_only_while_it_trains(plays):
    class Reweighs(stoker.Callback):
        def on_step(self, event):
            if event.step == 10:
                weights[1] = 5

    def plainly(model, inputs, labels):
        steps.append(None)
        plain.weight[1] = 5 if len(steps) > 10 else 1
        return plain(model(inputs), labels)

    data, weights, steps = classification(), torch.ones(3), []
    plain = copy.deepcopy(loss := nn.CrossEntropyLoss(weights))
    settings = {"loss": loss, "callbacks": [Reweighs()], "device": "cuda", "epochs": 6}
    settings |= {"optimizer": {"type": "sgd", "lr": 0.1}, "shuffle": False}
    trainer = stoker.Trainer(model := mlp(4, 3), **settings)
    trainer.fit(data)
    assert plays and loss.weight is weights and weights.is_cpu and weights.tolist() == [1, 5, 1]
    loss.register_forward_hook(lambda *_: None)
    score = trainer.evaluate(data)["loss"]
    assert_close(model.cpu(), by_hand(mlp(4, 3), data, plainly, epochs=6))
    assert score == pytest.approx(plain(model(data[0]), data[1]).item(), rel=1e-4)


@pytest.mark.emulated(waits="weights that are left on the host are copied in each step")
def test_a_callback_may_give_a_loss_weights_from_the_host():
    def trained(device):
        loss = nn.CrossEntropyLoss(torch.ones(3))
        reweigh = Stopper(2, lambda: setattr(loss, "weight", torch.tensor([1.0, 5.0, 1.0])))
        settings = {"loss": loss, "callbacks": [reweigh], "device": device, "directory": device}
        fit(model := mlp(4, 3), classification(), **settings)
        return model.cpu()

    assert_close(trained("cuda"), trained("cpu"))

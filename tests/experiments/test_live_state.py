"""State in a loss, a task, a callback or a stream: saved with its run, and no other run's."""

import pytest
import torch
from stopping import fitting, stops_anywhere
from support import classification, mlp, record, regression, weights_bytes
from torch import nn
from torch.utils.data import IterableDataset

import stoker

SGD = {"type": "sgd", "lr": 0.02}


class Normalised(nn.Module):
    """Keeps a running mean, whatever its mode."""

    def __init__(self, rebinds=False):
        super().__init__()
        self.rebinds = rebinds
        self.register_buffer("mean", torch.ones(()))

    def forward(self, output, target):
        loss = (output - target).square().mean()
        mean = 0.5 * (self.mean + loss.detach())
        self.mean = mean if self.rebinds else self.mean.copy_(mean)
        return loss / mean


class Counts:
    count = 0

    def state_dict(self):
        return self.count

    def load_state_dict(self, count):
        self.count = count


class Warming(Counts, stoker.Task):
    def loss(self, model, batch):
        self.count += model.training
        errors = (model(batch[0])[:, 0] - batch[1]).square()
        return stoker.Loss(errors.sum() * min(self.count / 20, 1), len(errors))


class Impatient(Counts, stoker.Callback):
    def on_step(self, event):
        self.count += 1
        if self.count >= 4:
            event.stop()


class Stream(Counts, IterableDataset):
    def __iter__(self):
        inputs, target = regression()
        while True:
            self.count += 1
            yield inputs[self.count % 96], target[self.count % 96]


def train(runs, **settings):
    config = {"task": "custom", "data": {"train": regression()}, "model": lambda: mlp(), "steps": 6}
    return stoker.train(config | {"optimizer": SGD} | settings, runs=runs)


@pytest.mark.parametrize(
    "live",
    [
        lambda: {"task": Warming()},
        lambda: {"loss": Normalised()},
        lambda: {"loss": Normalised(rebinds=True)},
        lambda: {"callbacks": [Impatient()]},
        lambda: {"data": {"train": Stream()}, "loss": "mse"},
    ],
)
def test_a_run_inherits_nothing_from_the_one_before(live):
    first, second = train("both", seeds=2, **live())
    (alone,) = train("alone", seed=1, **live())
    assert first.directory.parent == second.directory.parent
    assert weights_bytes(second.directory) == weights_bytes(alone.directory)


def test_an_iterator_cannot_serve_several_runs():
    with pytest.raises(stoker.ConfigError, match="use up this iterator"):
        train("runs", data={"train": iter([regression()] * 12)}, loss="mse", seeds=2)


def test_all_seeds_share_a_stack_with_a_loss_of_the_users():
    results = train("runs", seeds=3, loss=lambda output, target: (output - target).abs())
    assert [len(record(run.directory)["auto"]["stack"]["members"]) for run in results] == [3] * 3


@pytest.mark.parametrize("rebinds", [False, True])
def test_the_buffers_of_a_loss_are_saved_and_evaluation_leaves_them_alone(rebinds):
    def live(model):
        return {"loss": Normalised(rebinds)}

    settings = {"live": live, "steps": 5, "optimizer": SGD}
    stops_anywhere(fitting(mlp, regression(), **settings))
    losses = []
    for every in (1, 5):
        job = fitting(mlp, regression(), 0.25, eval_every=f"{every} steps", **settings)
        losses.append(job(f"every{every}")[0].history.query("split == 'train'").value.tolist())
    assert losses[0] == losses[1]


def test_a_fork_takes_its_own_class_weights():
    def weighted(*weights):
        return nn.CrossEntropyLoss(torch.tensor(weights))

    model, (inputs, labels) = mlp(4, 3), classification()
    trainer = stoker.Trainer(model, loss=weighted(1.0, 1.0, 1.0), epochs=1, directory="run")
    trainer.fit((inputs, labels), valid=(inputs, labels))
    result = trainer.resume(loss=weighted(9.0, 1.0, 1.0), epochs=2)
    expected = weighted(9.0, 1.0, 1.0)(model(inputs), labels).item()
    assert result.metrics["valid"]["loss"] == pytest.approx(expected)

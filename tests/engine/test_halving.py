"""`micro_batch: auto`, against runs that were given the size."""

import subprocess
import sys

import pytest
import torch
from stopping import fitting, stops_anywhere
from support import mlp, record, regression
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stoker


class Memory(nn.Module):
    """Has room for so many samples; or for any number, until a large input comes."""

    def __init__(self, room, large=None):
        super().__init__()
        self.room, self.large = room, large

    def forward(self, hidden):
        if len(hidden) > self.room and (not self.large or hidden.abs().max() > self.large):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return hidden


class Stream:
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        inputs, targets = regression()
        pair = (inputs.split(self.size), targets.split(self.size)) if self.size else regression()
        return zip(*pair, strict=True)


class Rows:
    def __len__(self):
        return 96

    def __getitem__(self, index):
        return tuple(each[index] for each in regression())


def fitted(data, micro_batch, **settings):
    model = mlp(4, 1, nn.BatchNorm1d(8), nn.Dropout(0.2), Memory(10))
    trainer = stoker.Trainer(model, loss="mse", steps=5, micro_batch=micro_batch, **settings)
    return trainer, trainer.fit(data(), regression(40, seed=1))


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        (regression, {}),
        (Rows, {}),
        (lambda: DataLoader(TensorDataset(*regression()), 32, num_workers=1), {}),
        (lambda: Stream(0), {"batch_size": 32}),
        (lambda: Stream(32), {}),
    ],
)
def test_it_ends_as_a_run_that_was_given_the_size(data, settings):
    trainer, result = fitted(data, "auto", **settings)
    given, expected = fitted(data, 8, **settings)
    assert result.metrics == expected.metrics
    torch.testing.assert_close(trainer.model.state_dict(), given.model.state_dict(), rtol=0, atol=0)
    assert (trainer.predict(regression()[0]) == given.predict(regression()[0])).all()


def test_the_size_is_recorded_and_used_to_predict(device, caplog):
    def build():
        return mlp(4, 1, Memory(10))

    settings = {"loss": "mse", "steps": 2, "micro_batch": "auto", "device": device}
    result = stoker.Trainer(build(), directory="run", **settings).fit(regression(), 0.3, 0.3)
    assert record(result.directory)["auto"]["micro_batch"] == 8
    assert len(stoker.load("run", model=build()).predict(regression()[0])) == 96


def test_a_run_that_halves_on_the_way_stops_anywhere():
    inputs, targets = regression(48)
    inputs[30] = 1000  # in the fourth step
    job = fitting(
        lambda: mlp(4, 1, nn.Dropout(0.2), Memory(3, large=50)),
        (inputs, targets),
        regression(16, seed=1),
        loss="mse",
        epochs=1,
        batch_size=8,
        shuffle=False,
        micro_batch="auto",
    )
    (result,) = stops_anywhere(job, save_every=2)
    assert record(result.directory)["auto"]["micro_batch"] == 2


def test_one_sample_that_does_not_fit_is_an_error():
    trainer = stoker.Trainer(mlp(4, 1, Memory(0)), loss="mse", micro_batch="auto")
    with pytest.raises(stoker.TrainingError, match="single sample"):
        trainer.fit(regression())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_memory_really_runs_out():
    script = """
import psutil, resource, stoker, torch
class Wide(torch.nn.Linear):
    def forward(self, x):  # some 40 MB a sample
        return super().forward(x).expand(-1, 5_000_000).tanh().mean(1)
trainer = stoker.Trainer(Wide(4, 1), loss="mse", steps=2, micro_batch="auto", directory="run")
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**9,) * 2)
trainer.fit((torch.randn(64, 4), torch.randn(64)), 0.5)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert record("run")["auto"]["micro_batch"] < 32

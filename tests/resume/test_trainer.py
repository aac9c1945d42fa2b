"""`Trainer(directory=...)` and `trainer.resume`, with live objects."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from jupyter_client.manager import KernelManager
from safetensors.torch import load_file
from stopping import Crash, Stopper, crash, interrupt
from support import cli, mlp, record, regression
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, WeightedRandomSampler

import stoker

DATA = regression()


def trainer(model=None, **settings):
    settings = {"directory": "run", "epochs": 2, "batch_size": 32} | settings
    return stoker.Trainer(model or mlp(), **settings)


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def trained(**settings):
    fresh = trainer(directory=None, **settings)
    fresh.fit(DATA, 0.25)
    return fresh.model


def test_reuse_leaves_the_runs_weights_in_the_model():
    first, second = trainer(), trainer()
    result, again = first.fit(DATA, 0.25), second.fit(DATA, 0.25)
    assert (again.reused, again.metrics) == (True, result.metrics)
    assert again.history.equals(result.history)
    assert_same_weights(second.model, first.model)
    assert (second.predict(DATA[0]) == first.predict(DATA[0])).all()


def test_a_finished_run_is_reused_only_from_the_same_weights(capsys):
    first = trainer()
    first.fit(DATA, 0.25)
    other = trainer(mlp(seed=1))
    assert other.fit(DATA, 0.25).directory == Path("run@2")
    assert "the starting weights have changed" in capsys.readouterr().err
    assert_same_weights(other.model, trained(model=mlp(seed=1)))
    assert first.fit(DATA, 0.25).directory == Path("run@3")  # it trains on, as with no folder
    assert_same_weights(first.model, trained(model=trained()))


def loaded(seed):
    model = mlp()
    model.load_state_dict(mlp(seed=seed).state_dict())
    return model


def tuned(seed):
    """Written with no trace of a load."""
    model = drawn(wide=True, seed=0)
    for parameter in model.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    return model


def drawn(wide=False, seed=None):
    """As in a script with no seed."""
    with torch.random.fork_rng(devices=[], enabled=seed is not None):
        seed is None or torch.manual_seed(seed)
        width = 64 if wide else 8
        return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 1))


def initialised(seed):
    model = drawn(wide=True)
    nn.init.orthogonal_(model[0].weight), nn.init.zeros_(model[0].bias)
    nn.init.normal_(model[2].weight, std=0.02)
    return model


class Fourier(nn.Linear):
    def __init__(self, scale=1.0):
        super().__init__(64, 1)
        self.features = torch.randn(4, 64) * scale

    def forward(self, x):
        return super().forward((x @ self.features).sin())


def seeded(seed):
    torch.manual_seed(seed)
    return drawn()


@pytest.mark.parametrize(
    ("build", "continues"),
    [
        *((build, True) for build in (lambda n: drawn(), initialised, lambda n: Fourier())),
        *((build, False) for build in (loaded, tuned, seeded, lambda n: Fourier(10.0**n))),
    ],
)
def test_an_unfinished_run_goes_on_after_a_new_draw_but_not_with_other_weights(build, continues):
    torch.seed()
    first = build(1)
    unbroken = trained(model=copy.deepcopy(first))
    with pytest.raises(KeyboardInterrupt):
        trainer(first, callbacks=[Stopper(2, interrupt)]).fit(DATA, 0.25)
    torch.seed()
    second = build(2)
    expected = unbroken if continues else trained(model=copy.deepcopy(second))
    assert trainer(second).fit(DATA, 0.25).directory == Path("run" if continues else "run@2")
    assert torch.equal(second(DATA[0]), expected(DATA[0]))


def test_the_objects_that_a_run_left_go_on_with_it():
    def live(model):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        return {"model": model, "optimizer": optimizer, "schedule": "cosine", "loss": nn.L1Loss()}

    used = trainer(**live(mlp()), callbacks=[Stopper(2, interrupt)])
    with pytest.raises(KeyboardInterrupt):
        used.fit(DATA, 0.25)
    assert used.fit(DATA, 0.25).directory == Path("run")
    assert_same_weights(used.model, trained(**live(mlp())))


class Noisy(Dataset):
    """It has an unseeded generator, and a cache."""

    def __init__(self):
        self.random, self.cache, self.reads = np.random.default_rng(), {}, 0

    def __len__(self):
        return 96

    def __getitem__(self, index):
        self.reads += 1
        if index not in self.cache:
            self.cache[index] = torch.full((4,), index / 96)
        return self.cache[index] + self.random.normal(), torch.ones(1)


def weighted():
    sampler = WeightedRandomSampler(torch.arange(96.0), 96, generator=torch.Generator())
    return DataLoader(TensorDataset(*DATA), 32, sampler=sampler)


@pytest.mark.parametrize("same_object", [True, False])
@pytest.mark.parametrize("build", [Noisy, weighted])
def test_data_that_changes_as_it_is_read_is_still_the_same_data(build, same_object):
    data, stopper = build(), Stopper(2, interrupt)
    with pytest.raises(KeyboardInterrupt):
        trainer(callbacks=[stopper]).fit(data)
    result = trainer(callbacks=[stopper]).fit(data if same_object else build())
    assert (result.directory, stopper.starts) == (Path("run"), [0, 2])
    assert result.exact == trainer().fit(build()).reused == (build is weighted)


def test_changed_data_is_named(capsys):
    trainer().fit(DATA)
    target = DATA[1].clone()
    target[50] += 1
    assert trainer().fit((DATA[0], target)).directory == Path("run@2")
    assert "the data of train has changed" in capsys.readouterr().err


@pytest.mark.parametrize("directory", ["run", None])
def test_resume_equals_the_longer_run(directory):
    short = trainer(mlp(4, 1, nn.Dropout(0.2)), directory=directory)
    longer = trained(model=copy.deepcopy(short.model), epochs=5)
    short.fit(DATA, 0.25)
    short.resume(epochs=3)
    result = short.resume(epochs=5)
    assert_same_weights(short.model, longer)
    assert result.history.query("split == 'valid'").epoch.unique().tolist() == [1, 2, 3, 4, 5]
    if directory:
        assert result.directory == Path("run@3")
        assert record("run@3")["parent"]["directory"] == str(Path("run@2").resolve())


@pytest.mark.parametrize("directory", ["run", None])
def test_resume_goes_on_after_ctrl_c(directory):
    stopped = trainer(directory=directory, callbacks=[stopper := Stopper(2, interrupt)])
    with pytest.raises(KeyboardInterrupt):
        stopped.fit(DATA, 0.25)
    assert stopped.predict(DATA[0]).shape == (96,)
    assert stopped.resume().directory == (directory and Path(directory))
    assert stopper.starts == [0, 2]
    assert_same_weights(stopped.model, trained())


def test_resume_goes_on_after_an_error():
    broken = trainer(callbacks=[stopper := Stopper(5, crash)], checkpoint={"every": "2 steps"})
    with pytest.raises(Crash):
        broken.fit(DATA, 0.25)
    stopper.at = None
    assert broken.resume().directory == Path("run")
    assert_same_weights(broken.model, trained())


def test_a_new_trainer_resumes_given_the_data():
    trainer().fit(DATA, 0.25)
    for reused in (False, True):
        later = trainer(mlp(seed=1))
        result = later.resume(DATA, 0.25, epochs=4)
        assert (result.directory, result.reused) == (Path("run@2"), reused)
        assert_same_weights(later.model, trained(epochs=4))


@pytest.mark.parametrize("directory", ["run", None])
def test_a_refused_change_is_forgotten(directory):
    fitted = trainer(directory=directory)
    fitted.fit(DATA, 0.25)
    for change in ({"batch_size": 8}, {"epochs": 1}):
        with pytest.raises(stoker.ConfigError):
            fitted.resume(**change)
    fitted.resume(epochs=3)
    assert_same_weights(fitted.model, trained(epochs=3))
    with pytest.raises(stoker.ConfigError, match="held out"):
        fitted.resume(DATA, 0.26, epochs=4)


def test_nothing_to_resume_is_said_plainly():
    unsaved = trainer(directory=None, callbacks=[Stopper(2, crash)])
    with pytest.raises(Crash):
        unsaved.fit(DATA)
    for attempt in (trainer().resume, lambda: trainer().resume(DATA), unsaved.resume):
        with pytest.raises(stoker.ConfigError, match="nothing to resume"):
            attempt()


def test_the_command_cannot_resume_live_objects():
    trainer().fit(DATA)
    done = cli("resume", "run", "epochs=3")
    assert done.exit_code == 2
    assert "data.train, model from Python" in done.stderr


def test_the_users_own_files_are_never_overwritten(monkeypatch, capsys):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    Path("config.yaml").write_text("mine")
    assert trainer(directory=".").fit(DATA).directory.name == "project@2"
    assert "so as not to overwrite" in capsys.readouterr().err
    assert Path("config.yaml").read_text() == "mine"


CELL = """
import json, os, signal, torch, stoker
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 1)

    def forward(self, x):
        return self.last(self.first(x).tanh())

class Interrupt(stoker.Callback):
    def on_step(self, event):
        if event.step == 4 and not os.path.exists("once"):
            open("once", "w").close()
            signal.raise_signal(signal.SIGINT)

x = torch.linspace(-1, 1, 256).reshape(64, 4)
model = Net()  # at random
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
trainer = stoker.Trainer(
    model, loss=lambda y, t: (y - t).abs().mean(), optimizer=optimizer, epochs=3,
    directory="run", callbacks=[Interrupt()],
)
result = trainer.fit((x, x.sum(1, keepdim=True)))
print(json.dumps([str(result.directory), result.reused, model.last.bias.item()]))
"""


def bias(run):
    return load_file(Path(run, "model.safetensors"))["last.bias"].item()


def test_a_notebook_cell_is_run_again_and_edited(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    manager = KernelManager(ip="127.0.0.1", connection_file=str(tmp_path / "kernel.json"))
    manager.start_kernel()
    client = manager.client()

    def run(cell):
        printed = []

        def hear(message):
            if message["msg_type"] == "stream":
                printed.append(message["content"]["text"])

        reply = client.execute_interactive(cell, timeout=600, output_hook=hear)["content"]
        said = "".join(printed)
        return reply.get("ename") or json.loads(said.splitlines()[-1]), said

    seeded = CELL.replace("model = Net()", "torch.manual_seed(0); model = Net()")
    try:
        client.start_channels()
        client.wait_for_ready(timeout=600)
        assert run(CELL)[0] == "KeyboardInterrupt"
        outcome, said = run(CELL)
        assert outcome == ["run", False, bias("run")]
        assert "from step 4" in said
        assert run(CELL)[0] == ["run@2", False, bias("run@2")]  # from other weights
        assert run(seeded)[0] == ["run@3", False, bias("run@3")]
        outcome, said = run(seeded.replace("tanh", "relu"))
        assert outcome == ["run@4", False, bias("run@4")]
        assert "model has changed" in said
        assert run(seeded)[0] == ["run@3", True, bias("run@3")]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_script_is_stopped_and_run_again():
    Path("script.py").write_text(CELL)
    command = [sys.executable, "script.py"]
    assert subprocess.run(command, capture_output=True).stderr.endswith(b"KeyboardInterrupt\n")
    again = subprocess.run(command, capture_output=True, text=True)
    assert json.loads(again.stdout) == ["run", False, bias("run")]
    assert "from step 4" in again.stderr

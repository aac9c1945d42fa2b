"""What training leaves alone is stored once, and what it does not is never taken for that."""

import errno
import importlib
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, load_model
from stopping import Stopper, assert_same_run, fitting, interrupt, stops_anywhere, training
from support import record, regression, write_config
from torch import nn

import stoker
from stoker.engine.run import Run
from stoker.engine.selection import Best, Goal
from stoker.state.frozen import FrozenFiles
from stoker.state.store import CheckpointStore
from stoker.state.weights import save_weights

WIDTH = 384
FROZEN = 4 * WIDTH * WIDTH  # bytes
DATA = regression(48)
SETTINGS = {"steps": 5, "batch_size": 8, "eval_every": "1 step", "optimizer": {"lr": 0.1}}
EVERY_STEP = {"checkpoint": {"every": "1 step", "keep": "all"}}


def probe(seed=0, *, frozen=True):
    """A large body, with drifting statistics, under a small head."""
    if seed is not None:
        torch.manual_seed(seed)
    body = [nn.Linear(4, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Tanh()]
    return nn.Sequential(nn.Sequential(*body).requires_grad_(not frozen), nn.Linear(WIDTH, 1))


def job_of(build=probe, **settings):
    return fitting(build, DATA, 0.25, **SETTINGS | settings)


def stop(job, step, root=".", **more):
    with pytest.raises(KeyboardInterrupt):
        job(root, [Stopper(step, interrupt)], **more)
    return Path(root, "run")


def copies_in(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return sum(file.stat().st_size for file in files) // FROZEN


def assert_same(found, wanted):
    torch.testing.assert_close(dict(found), dict(wanted), rtol=0, atol=0)


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


class Watch(stoker.Callback):
    """Changes one frozen value after step `at`, unseen by autograd. Notes each step's weights."""

    def __init__(self, at=None):
        self.at = at

    def on_step(self, event):
        if event.step == self.at:
            event.model[0][2].weight.data[5, 7] += 1000
        torch.save(event.model.state_dict(), f"seen-{event.step}.pt")


def test_they_are_on_disk_once_before_and_after_the_finish(device):
    job = job_of(ema=0.5, device=device, **EVERY_STEP)
    assert copies_in(stop(job, 3)) == 1
    (result,) = job(".")
    assert copies_in(result.directory) == 1
    assert copies_in(result.directory / "checkpoints") == 0
    probe().load_state_dict(load_file(result.directory / "model.safetensors"))


def test_the_head_learns_what_it_does_in_a_plain_loop():
    settings = {"optimizer": {"type": "sgd", "lr": 0.01, "momentum": 0}, "schedule": "constant"}
    job = fitting(probe, DATA, steps=4, batch_size=48, **settings)
    stop(job, 2)
    model = probe()
    optimizer = torch.optim.SGD(model[1].parameters(), lr=0.01)
    for _ in range(4):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(DATA[0])[:, 0], DATA[1]).backward()
        optimizer.step()
    saved = load_file(job(".")[0].directory / "model.safetensors")
    torch.testing.assert_close(saved, dict(model.state_dict()))


class Teaching(stoker.Task):
    """Learns from a frozen model, which the task alone holds."""

    def __init__(self):
        self.teacher = probe(seed=1).eval()

    def loss(self, model, batch):
        errors = model(batch[0]) - self.teacher(batch[0]).detach()
        return stoker.Loss(errors.square().sum(), len(errors))

    def state_dict(self):
        return self.teacher.state_dict()

    def load_state_dict(self, state):
        self.teacher.load_state_dict(state)


class Projecting(nn.Module):
    """Has a plain tensor, which no state_dict holds."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = torch.randn(WIDTH, WIDTH), nn.Linear(WIDTH, 1)

    def forward(self, inputs):
        return self.head(inputs @ self.table[:4])


def tied():
    model = probe()
    model[0].append(nn.Linear(WIDTH, WIDTH, bias=False))
    model[0][4].weight = model[0][2].weight
    return model


KINDS = {
    "freeze": lambda: job_of(lambda: probe(frozen=False), freeze={"params": ["0"]}),
    "not optimised": lambda: job_of(
        lambda: probe(frozen=False),
        live=lambda model: {"optimizer": torch.optim.Adam(model[1].parameters())},
    ),
    "in the task": lambda: job_of(lambda: nn.Linear(4, 1), live=lambda _: {"task": Teaching()}),
    "an attribute": lambda: job_of(Projecting),
}


@pytest.mark.parametrize("kind", KINDS)
def test_however_they_stand_still(kind):
    job = KINDS[kind]()
    assert copies_in(stop(job, 3, **EVERY_STEP)) == 1
    assert copies_in(job(".", **EVERY_STEP)[0].directory) == 1


def test_tied_ones_repeat_only_where_load_state_dict_needs_them():
    job = job_of(tied, **EVERY_STEP)
    assert copies_in(stop(job, 3)) == 1
    run = job(".")[0].directory
    assert copies_in(run / "checkpoints") == 0
    tied().load_state_dict(load_file(run / "model.safetensors"))


def test_a_large_tied_one_is_in_the_finished_folder_once():
    def build(seed=0):
        torch.manual_seed(seed)
        first, second = (nn.Linear(1024, 1024, bias=False).requires_grad_(False) for _ in "ab")
        second.weight = first.weight
        return nn.Sequential(nn.Linear(4, 1024), first, second, nn.Linear(1024, 1))

    stoker.Trainer(model := build(), steps=2, directory="run", verbose=0).fit(regression())
    assert sum(file.stat().st_size for file in Path("run").rglob("*")) < 5e6
    load_model(outside := build(1), "run/model.safetensors")
    stoker.Trainer(reused := build(), steps=2, directory="run", verbose=0).fit(regression())
    for other in (outside, reused, stoker.load("run", model=build(1)).model):
        torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "build", [lambda: nn.Sequential(probe()[0][0], probe()[1]), lambda: probe(frozen=False)]
)
def test_a_small_or_wholly_trained_model_keeps_checkpoints_that_stand_alone(build):
    trainer = stoker.Trainer(build(), directory="run", verbose=0, **SETTINGS)
    trainer.fit(DATA, 0.25)
    for run in (Path("run"), trainer.resume(steps=7).directory):
        alone = shutil.copytree(run / "checkpoints", f"{run}-alone/checkpoints")
        assert not list(Path(alone).glob("frozen-*"))
        assert CheckpointStore(Path(alone)).newest()["step"] == record(run)["steps"]


@pytest.mark.parametrize(
    "settings",
    [
        {"ema": 0.5, "callbacks": [Watch(at=2)]},
        {"build": lambda: probe(frozen=False), "freeze": {"params": ["0"], "until": "2 steps"}},
    ],
    ids=["changed through .data", "thawed"],
)
def test_it_stops_anywhere(settings):
    stops_anywhere(job_of(**settings | {"steps": 4}), save_every=2)


@pytest.mark.parametrize("directory", ["run", None])
def test_the_best_weights_are_those_of_their_step_whatever_happens_later(directory):
    model, settings = probe(), SETTINGS | (EVERY_STEP if directory else {})
    trainer = stoker.Trainer(model, directory=directory, callbacks=[Watch(at=4)], **settings)
    result = trainer.fit(DATA, 0.25)
    assert not torch.load("seen-5.pt")["0.2.weight"].equal(model[0][2].weight)
    assert_same(model.state_dict(), torch.load(f"seen-{result.best_step}.pt"))
    for step in range(1, 6) if directory else ():
        loaded = stoker.load(directory, checkpoint=step, model=probe(seed=9))
        assert_same(loaded.model.state_dict(), torch.load(f"seen-{step}.pt"))


def test_the_best_weights_hold_no_copy_of_them():
    model, frozen = probe(), FrozenFiles(Path("checkpoints"))
    frozen.expect(model.state_dict().values())
    best = Best(Goal("loss", "min"), model.state_dict, frozen)
    best.consider(1, {"loss": 1.0})
    with torch.profiler.profile(profile_memory=True) as profile:
        best.consider(2, {"loss": 0.5})
    assert max(event.self_cpu_memory_usage for event in profile.events()) < FROZEN / 10
    assert best.weights["0.2.weight"].data_ptr() == model[0][2].weight.data_ptr()


@pytest.mark.parametrize("damage", [Path.unlink, flip_a_bit, lambda file: os.truncate(file, 99)])
@pytest.mark.parametrize("file", ["checkpoints/frozen-*", "model.safetensors"])
def test_a_lost_file_is_mended_from_the_model_as_it_is_built(file, damage):
    job, starts = job_of(), Stopper()
    unbroken = job("unbroken")[0].directory
    run = job(".")[0].directory if file == "model.safetensors" else stop(job, 3)
    damage(*run.glob(file))
    job(".", [starts])
    assert starts.starts == [5 if file == "model.safetensors" else 3]
    assert_same_run(run, unbroken)


def test_those_that_cannot_be_built_again_are_named_and_nothing_is_given_up():
    job = job_of(lambda: probe(seed=None))
    torch.seed()
    (file,) = stop(job, 3).glob("checkpoints/frozen-*")
    whole = file.read_bytes()
    flip_a_bit(file)
    torch.seed()
    with pytest.raises(stoker.StorageError, match=rf"0\.2\.weight.*{file.name}.*--restart"):
        job(".")
    shutil.copytree("run", "other")
    anew = stoker.Trainer(probe(seed=None), directory="other", **SETTINGS)
    assert anew.fit(DATA, 0.25, restart=True).directory.name == "other@2"
    file.write_bytes(whole)
    (result,) = job(".", [starts := Stopper()])
    assert (result.directory.name, starts.starts) == ("run", [3])
    assert copies_in("run") == 1


def test_checkpoints_that_are_deleted_in_mid_run_come_back_whole():
    job = job_of(**EVERY_STEP)
    with pytest.raises(KeyboardInterrupt):
        job(".", [Stopper(2, lambda: shutil.rmtree("run/checkpoints")), Stopper(3, interrupt)])
    state = CheckpointStore(Path("run/checkpoints")).load(3)
    assert state["model"]["0.2.weight"].equal(probe()[0][2].weight)


def test_a_callback_that_changes_them_at_the_end_leaves_the_checkpoints_whole():
    class Halve(stoker.Callback):
        def on_end(self, event):
            event.model[0][2].weight.data /= 2

    run = job_of(callbacks=[Halve()])(".")[0].directory
    weight = probe()[0][2].weight
    assert load_file(run / "model.safetensors")["0.2.weight"].equal(weight / 2)
    assert CheckpointStore(run / "checkpoints").load(5)["model"]["0.2.weight"].equal(weight)


def test_a_failure_at_any_write_loses_nothing(monkeypatch):
    """The store alone, with no model to mend from, through two saves and the hand-over."""
    weights = probe().state_dict() | {"teacher": torch.randn(WIDTH, WIDTH)}

    def run(folder):
        store = CheckpointStore(folder / "checkpoints", keep=1)
        if (state := store.newest()) is None:
            store.frozen.expect(weights.values())
            store.save(1, weights, None)
        else:
            assert_same(state, weights)
        store.save(2, state or weights, None)
        save_weights(probe().state_dict(), folder / "model.safetensors")
        store.rely_on([folder / "model.safetensors"])

    def failing(call):
        def fail(*arguments, **keywords):
            if next(calls) == nth:
                raise OSError(errno.ENOSPC, "No space left")
            return call(*arguments, **keywords)

        return fail

    for nth in count():
        calls, folder = count(), Path(str(nth))
        with monkeypatch.context() as patch, suppress(stoker.StorageError):
            for name in ("fsync", "replace", "rename", "unlink"):
                patch.setattr(os, name, failing(getattr(os, name)))
            run(folder)
        run(folder)
        assert_same(CheckpointStore(folder / "checkpoints").load(2), weights)
        assert copies_in(folder) == 2
        if next(calls) <= nth:
            break
    assert nth > 15


@pytest.mark.parametrize("change", [{}, {"freeze": {"params": ["0"]}}])
def test_a_fork_has_them_once_and_needs_nothing_of_its_parent(change):
    model, settings = probe(frozen=not change), {"optimizer": {"type": "sgd", "momentum": 0}}
    trainer = stoker.Trainer(model, directory="first/run", steps=2, **settings | EVERY_STEP)
    trainer.fit(DATA)
    moved = trainer.resume(steps=5, **change).directory.rename("moved")
    shutil.rmtree("first")
    assert copies_in(moved) == 1
    last = stoker.load(moved, checkpoint="last", model=probe(seed=9))
    assert_same(last.model.state_dict(), model.state_dict())


def test_each_member_of_a_stack_has_its_own_once(monkeypatch):
    model = {"type": "mlp", "hidden": [WIDTH, WIDTH]}
    config = write_config(model=model, seeds=2, stack=True, freeze={"params": ["*", "!*.bias"]})
    job, save = training(config, EVERY_STEP), Run.save
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Run, "save", lambda run: (save(run), run.step == 3 and interrupt()))
        job("stopped")
    for result, unbroken in zip(job("stopped"), job("unbroken"), strict=True):
        assert "stack" in record(result.directory)["auto"]
        assert copies_in(result.directory) == 1
        assert_same_run(result.directory, unbroken.directory)


def test_two_devices_go_on_to_the_same_bits():
    job = job_of(devices=2, **EVERY_STEP)
    assert copies_in(stop(job, 3)) == 1
    assert_same_run(job(".")[0].directory, job("unbroken")[0].directory)
    assert copies_in("run") == 1


LORA = """
import os, signal
import peft, stoker, torch, transformers

class NextToken(stoker.Task):
    def loss(self, model, ids):
        return stoker.Loss(model(input_ids=ids, labels=ids).loss * len(ids), len(ids))

class Kill(stoker.Callback):
    def __init__(self, at):
        self.at = at

    def on_step(self, event):
        if event.step == self.at:
            os.kill(os.getpid(), signal.SIGKILL)

def build(seed):
    base = transformers.GPT2LMHeadModel.from_pretrained("base")
    torch.seed() if seed is None else torch.manual_seed(seed)
    return peft.get_peft_model(base, peft.LoraConfig(r=2, fan_in_fan_out=True, lora_dropout=0.1))

def fit(model, directory, killed_at=None):
    settings = {"steps": 5, "batch_size": 4, "checkpoint": {"every": "2 steps"}, "ema": 0.5}
    trainer = stoker.Trainer(
        model, task=NextToken(), callbacks=[Kill(killed_at)], directory=directory, **settings
    )
    return trainer.fit(torch.arange(128).reshape(16, 8), 0.25)
"""
KILLED = """
import os, lora, torch
for seed in (1, None):  # one start of Python serves both
    if os.fork() == 0:
        torch.save((model := lora.build(seed)).state_dict(), f"start-{seed}.pt")
        lora.fit(model, f"killed-{seed}", killed_at=3)
    assert os.wait()[1] == 9
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_killed_lora_script_goes_on_to_the_same_bits(monkeypatch, request):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("peft")
    sizes = {"n_layer": 1, "n_embd": 96, "n_head": 2, "vocab_size": 128, "n_positions": 8}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained("base")
    Path("lora.py").write_text(LORA)
    subprocess.run([sys.executable, "-c", KILLED], check=True)
    monkeypatch.syspath_prepend(".")
    lora = importlib.import_module("lora")
    request.addfinalizer(lambda: sys.modules.pop("lora"))
    for seed in (1, None):
        result = lora.fit(lora.build(seed), f"killed-{seed}")
        assert "from step 2 " in Path(f"killed-{seed}/log.txt").read_text()
        (model := lora.build(seed)).load_state_dict(torch.load(f"start-{seed}.pt"))
        assert_same_run(result.directory, lora.fit(model, f"unbroken-{seed}").directory)
        assert copies_in(result.directory / "checkpoints") == 0

"""However a program keeps and changes its state, Stoker trains it as a plain PyTorch loop does.

The quick sample runs with the other tests. `pytest tests/habits -m slow` runs 2,000 programs.
"""

import copy
import os
import random
import sys
import types
from pathlib import Path

import pytest
import torch
from habits.grammar import Program
from safetensors.torch import load_file
from stopping import Crash, Stopper, crash
from support import record, regression, weights_bytes

import stoker
from stoker.state.seeds import derive_seed

TRAIN, VALID = regression(44), regression(16, seed=1)  # six steps an epoch, of which one is short
SETTINGS = {
    "optimizer": {"type": "sgd", "lr": 0.03, "momentum": 0.8},
    "epochs": 4,
    "batch_size": 8,
    "eval_batch_size": 16,
    "shuffle": False,
    "device": "cpu",
}


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: None
    )  # these runs need not outlast a power cut
    yield
    sys.modules.pop("program", None)
    for name in [name for name in os.environ if name.startswith("HABIT_")]:
        del os.environ[name]


@pytest.fixture(autouse=True)
def hasty_recordings(seed, monkeypatch):
    """In runs this short, a rare branch would never be recorded."""
    if seed % 3 == 0:
        monkeypatch.setattr("stoker.accel.capture._WATCH_AFTER", 1)
        monkeypatch.setattr("stoker.accel.ledger._FEW", 8)


def fresh(program, turned=None):
    """Its objects as a new process would have them: from a script, or from a notebook's cell."""
    module = sys.modules["program"] = types.ModuleType("program")
    if program.seed % 2:
        module.__file__ = str(Path("program.py").absolute())
    exec(
        compile(program.source(turned), vars(module).get("__file__", "<cell>"), "exec"),
        vars(module),
    )
    return module


def built(module, seed=0):
    torch.manual_seed(derive_seed(seed, "weights"))  # as for a run of that seed
    return module.Net()


def plain_loop(program, validates, turned=None, seed=0):
    module = fresh(program, turned)
    model, task, callback = built(module, seed), module.TASK, module.Change()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.8)
    step, best, lowest = 0, None, float("inf")
    task.step, task.progress = 0, 0.0

    def call(hook, split=None):
        getattr(callback, hook)(types.SimpleNamespace(step=step, model=model, split=split))

    call("on_start")
    for _ in range(SETTINGS["epochs"]):
        for batch in zip(*(field.split(8) for field in TRAIN), strict=True):
            optimizer.zero_grad()
            loss = task.loss(model, module.collate(list(zip(*batch, strict=True))))
            (loss.total / loss.count).backward()
            optimizer.step()
            step += 1
            task.step, task.progress = step, step / 24
            with torch.no_grad():
                task.after_step(model)
            call("on_step")
        call("on_log", "train")
        if validates:
            modes = [(part, part.training) for part in model.modules()]
            buffers = {k: v.clone() for k, v in model.state_dict().items()}
            with torch.no_grad():
                score = task.loss(
                    model.eval(), module.collate(list(zip(*VALID, strict=True)))
                ).total.item()
            model.load_state_dict(buffers)  # scoring never changes what is saved
            if score < lowest:
                best, lowest = copy.deepcopy(model.state_dict()), score
            for part, training in modes:
                part.training = training
            call("on_eval", "valid")
    model.load_state_dict(best or model.state_dict())
    call("on_end")
    return model.state_dict()


def fit(program, validates, directory, turned=None, callbacks=(), **settings):
    module = fresh(program, turned)
    callbacks = [module.Change()] * program.has_callback + [*callbacks]
    model = built(module)
    settings |= {"task": module.TASK, "callbacks": callbacks, "directory": directory}
    settings |= {"collate": module.collate} if program.collates else {}
    trainer = stoker.Trainer(model, verbose=0, **SETTINGS, **settings)
    result = trainer.fit(TRAIN, VALID if validates else None)
    torch.testing.assert_close(model.state_dict(), saved(result), rtol=0, atol=0)
    return result


def saved(result):
    return load_file(result.directory / "model.safetensors")


def are_close(weights, others):
    return all(torch.allclose(weights[key], others[key], rtol=2e-4, atol=2e-5) for key in others)


def check(seed):
    program, chance = Program.draw(seed), random.Random(-seed)
    print(program.habits, program.source(), sep="\n")
    validates = chance.random() < 0.5
    expected = plain_loop(program, validates)

    default = fit(program, validates, "run")
    assert are_close(saved(default), expected)
    again = fit(program, validates, "run")
    assert again.reused or program.may_gain_code
    assert not (again.reused and program.gains_a_forward_hook)
    assert weights_bytes(again.directory) == weights_bytes(default.directory)

    every = {"every": f"{chance.randint(1, 7)} steps"}
    with pytest.raises(Crash):
        stopper = Stopper(chance.randint(8, 24), crash)
        fit(program, validates, "broken", callbacks=[stopper], checkpoint=every)
    resumed = fit(program, validates, "broken", callbacks=[watcher := Stopper()])
    assert resumed.directory == Path("broken") and watcher.starts > [0]
    assert resumed.exact or program.may_be_inexact
    if resumed.exact or program.habits == ["an own generator"]:
        assert weights_bytes(resumed.directory) == weights_bytes(default.directory)

    turned = chance.randrange(len(program.knobs))
    edited = fit(program, validates, "run", turned)
    assert are_close(saved(edited), plain_loop(program, validates, turned))

    module = fresh(program)
    data = {"train": TRAIN, "valid": VALID if validates else None}
    config = {"task": module.TASK, "model": module.Net, "data": data, "seeds": 2} | SETTINGS
    config["callbacks"] = [module.Change] * program.has_callback
    config |= {"collate": module.collate} if program.collates else {}
    try:
        results = stoker.train(config | {"stack": True}, verbose=0)
    except stoker.StokerError as error:  # it says why not, and the default then runs in turn
        assert "stack" in str(error)
        module = fresh(program)
        config |= {"task": module.TASK, "model": module.Net}
        config["callbacks"] = [module.Change] * program.has_callback
        results = stoker.train(config, runs="in turn", verbose=0)
    for number, result in enumerate(results):
        assert are_close(saved(result), plain_loop(program, validates, seed=number))
    return "stack" in record(results[0].directory)["auto"]


@pytest.mark.parametrize("seed", range(40))
def test_a_sample_of_programs(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2000))
def test_two_thousand_programs(seed, plays, record_property):
    record_property("stacked", check(seed))
    record_property("replayed", bool(plays))

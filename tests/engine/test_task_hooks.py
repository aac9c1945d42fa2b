"""A task's `step`, `progress`, `after_step` and `log`, and the gradient's norm."""

import math

import pytest
import torch
from safetensors.torch import load_file
from stopping import fitting, stops_anywhere
from support import logged, mlp, record, regression, weights_bytes
from taught import Pair, Taught, pair
from torch import nn

import stoker

DATA, STEPS = regression(32), 12
SETTINGS = {"optimizer": {"type": "sgd", "lr": 0.1}, "batch_size": 8, "shuffle": False}
SETTINGS |= {"steps": STEPS, "log_every": "1 step", "device": "cpu"}


def plain_loop(model, clip_norm=math.inf, clip_value=math.inf):
    optimizer, rows = torch.optim.SGD(model.student.parameters(), lr=0.1), []
    for step in range(STEPS):
        x, y = (field.split(8)[step % 4] for field in DATA)
        output = model.student(x)[:, 0]
        loss = (output - y).square() + step / STEPS * (output - model.teacher(x)[:, 0]).square()
        optimizer.zero_grad()
        loss.mean().backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), math.inf).item()
        nn.utils.clip_grad_value_(model.parameters(), clip_value)
        nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        optimizer.step()
        for old, new in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
            old.data += (new.data - old.data) / (step + 2)
        row = {"loss": loss.mean().item(), "loss/step": step, "before": step, "after": step + 1}
        row |= {"hits": ((output > 0) == (y > 0)).float().mean().item(), "grad_norm": norm}
        rows.append(row | {"teacher/bias": model.teacher[2].bias.item(), "lr": 0.1})
    return model.state_dict(), rows


def assert_plain(result, seed=0, **clipping):
    weights, rows = plain_loop(pair(seed), **clipping)
    torch.testing.assert_close(load_file(result.directory / "model.safetensors"), weights)
    expected = [pytest.approx(row, rel=1e-4, abs=1e-6) for row in rows]
    assert [row["metrics"] for row in logged(result.directory)] == expected


def fit(model=None, task=None, valid=None, directory="run", **settings):
    settings = SETTINGS | {"task": task or Taught(), "directory": directory} | settings
    return stoker.Trainer(model or pair(), verbose=0, **settings).fit(DATA, valid)


def column(result, name, split="train"):
    return [row["metrics"].get(name) for row in logged(result.directory) if row["split"] == split]


CLIPPINGS = [{}, {"clip_norm": 0.3}, {"clip_value": 0.1}, {"clip_value": 0.1, "clip_norm": 0.2}]


@pytest.mark.parametrize("clipping", CLIPPINGS, ids=str)
@pytest.mark.parametrize("way", [{}, {"compile": False}, {"micro_batch": 3}], ids=str)
def test_weights_and_rows_are_the_plain_loops(way, clipping, device, plays):
    assert_plain(fit(**way, **clipping, device=device), **clipping)
    assert bool(plays) == ("compile" not in way)


@pytest.mark.parametrize("clipping", CLIPPINGS[:3], ids=str)
def test_in_a_stack(clipping, device, plays):
    config = {"task": Taught(), "model": Pair, "data": {"train": DATA}, "seeds": 2, "stack": True}
    results = stoker.train(config | SETTINGS | clipping | {"device": device}, verbose=0)
    for seed, result in enumerate(results):
        assert_plain(result, seed, **clipping)
    assert plays


def test_on_two_devices():
    assert_plain(fit(devices=2, micro_batch=3, clip_norm=0.3), clip_norm=0.3)


class OwnTeacher(stoker.Task):
    def __init__(self):
        self.mean = torch.zeros(1)

    def loss(self, model, batch):
        return stoker.Loss((model.student(batch[0]) - self.mean - 1).square().sum(), 8)

    def after_step(self, model):
        self.mean.lerp_(model.student[2].bias, 0.5 * (self.step > 3))


def test_runs_whose_after_step_changes_the_task_are_not_stacked():
    config = {"task": OwnTeacher, "model": Pair, "data": {"train": DATA}, "seeds": 2} | SETTINGS
    second = stoker.train(config, verbose=0)[1]
    assert "stack" not in record(second.directory)["auto"]
    alone = fit(pair(1), OwnTeacher(), seed=1)
    assert weights_bytes(second.directory) == weights_bytes(alone.directory)


def test_several_optimizers_make_one_update():
    optimizers = {
        name: {"type": "sgd", "lr": 0.1, "params": f"student.{layer}.*"}
        for name, layer in (("first", 0), ("last", 2))
    }
    settings = {key: value for key, value in SETTINGS.items() if key != "optimizer"}
    trainer = stoker.Trainer(
        pair(), task=Taught(), optimizers=optimizers, directory="r", **settings
    )
    rows = [row["metrics"] for row in logged(trainer.fit(DATA).directory)]
    assert [(row["before"], row["after"]) for row in rows] == [(n, n + 1) for n in range(STEPS)]
    assert all(row["loss"] == row["loss/first"] + row["loss/last"] for row in rows)
    student = pair().student
    for name, layer in (("first", student[0]), ("last", student[2])):
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        optimizer.zero_grad()
        (student(DATA[0][:8])[:, 0] - DATA[1][:8]).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(layer.parameters(), math.inf).item()
        assert rows[0][f"grad_norm/{name}"] == pytest.approx(norm)
        optimizer.step()


def far_off():
    """Its first gradients overflow fp16."""
    model = pair()
    model.student[2].bias.data += 2
    return model


def test_a_step_that_fp16_skips_is_no_update():
    result = fit(far_off(), valid=DATA, precision="fp16", eval_every="1 step")
    norms, after = column(result, "grad_norm"), column(result, "after")
    made = [norm is not None for norm in norms]
    counts = [sum(made[:n]) for n in range(STEPS + 1)]
    assert not made[0] and made[-1]
    assert column(result, "before") == counts[:-1]
    assert after == [count if did else None for count, did in zip(counts[1:], made, strict=True)]
    assert column(result, "loss/step", "valid") == counts[1:]
    loaded = stoker.load(result.directory, model=pair(), overrides={"task": Taught()})
    assert loaded.evaluate(DATA)["loss/step"] == counts[result.best_step]

    student, first = far_off().student, made.index(True)
    x, y = (field.split(8)[first % 4] for field in DATA)
    (student(x)[:, 0] - y).square().mean().backward()
    norm = nn.utils.clip_grad_norm_(student.parameters(), math.inf).item()
    assert norms[first] == pytest.approx(norm, rel=0.02)


def test_evaluation_has_the_step_of_the_weights_that_it_scores():
    monitor = {"metric": "loss/step", "mode": "min"}  # so the first evaluation is the best
    settings = SETTINGS | {"monitor": monitor, "checkpoint": {"every": "4 steps", "keep": "all"}}
    trainer = stoker.Trainer(pair(), task=Taught(), directory="run", verbose=0, **settings)
    result = trainer.fit(DATA, DATA, DATA)
    assert column(result, "loss/step", "valid") == [4, 8, 12]
    assert column(result, "before", "valid") == [None] * 3
    assert result.metrics["test"] == result.metrics["valid"] == trainer.evaluate(DATA)
    assert result.metrics["test"]["loss/step"] == 4
    assert trainer.predict(DATA[0]) == pytest.approx(4 / STEPS)
    for checkpoint, step in (("best", 4), (8, 8), ("last", 12)):
        given = {"model": pair(), "overrides": {"task": Taught()}, "checkpoint": checkpoint}
        assert stoker.load("run", **given).predict(DATA[0]) == pytest.approx(step / STEPS)

    fork = trainer.resume(steps=16)
    assert column(fork, "before") == list(range(16))
    assert fork.metrics["valid"]["loss/step"] == 4
    assert trainer.predict(DATA[0]) == pytest.approx(4 / 16)


def test_the_task_is_left_as_it_was_and_its_run_is_reused():
    fit(task=(task := Taught()))
    assert vars(task) == {} and (task.step, task.progress) == (0, 0.0)
    trainer = stoker.Trainer(pair(), task=task, directory="run", verbose=0, **SETTINGS)
    assert trainer.fit(DATA).reused and trainer.predict(DATA[0]) == pytest.approx(1)


def test_a_task_inside_another_knows_the_step():
    class Outer(stoker.Task):
        inner = Taught()
        loss, after_step = inner.loss, inner.after_step

    assert_plain(fit(task=Outer()))


def test_a_tasks_own_attribute_wins():
    class Counting(stoker.Task):
        def __init__(self):
            self.step = 100

        def loss(self, model, batch):
            self.step += 1
            self.log("own", self.step)
            return stoker.Loss(model.student(batch[0]).square().sum(), 8)

    assert column(fit(task=Counting()), "own") == list(range(101, 101 + STEPS))


@pytest.mark.parametrize("name, value", [("loss", 1), ("lr/mine", 1), ("mine", "high")])
def test_what_cannot_be_logged_is_refused(name, value):
    class Wrong(Taught):
        def after_step(self, model):
            self.log(name, value)

    with pytest.raises(stoker.StokerError, match=r"Task\.log"):
        fit(task=Wrong())


@pytest.mark.parametrize("more", [{"clip_norm": 0.3}, {"precision": "fp16"}], ids=str)
def test_it_stops_anywhere(more):
    settings = SETTINGS | {"steps": 8, "log_every": "3 steps"} | more
    stops_anywhere(fitting(far_off, DATA, DATA, live=lambda _: {"task": Taught()}, **settings))


def test_the_norm_of_a_compiled_step():
    rows = [
        column(fit(mlp(), "custom", directory=str(way), compile=way, clip_norm=0.3), "grad_norm")
        for way in (True, False)
    ]
    assert rows[0] == pytest.approx(rows[1], rel=1e-4) and max(rows[0]) > 0.3


def test_measuring_a_sparse_gradient_changes_no_weight():
    def run(every):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(3, 4, sparse=True), nn.Linear(4, 1))
        trainer = stoker.Trainer(model, directory=every, **SETTINGS | {"log_every": every})
        return trainer.fit((torch.arange(32) % 3, DATA[1])).directory

    assert weights_bytes(run("1 step")) == weights_bytes(run("12 steps"))

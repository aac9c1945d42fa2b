"""The user's model, optimiser, callbacks and data act as they would in a plain loop."""

import copy
import itertools
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from by_hand import assert_close, assert_equal, by_hand, fit, mse
from safetensors.torch import load_file, save_file
from stopping import Crash, Stopper, crash, fitting, interrupt, stops_anywhere, training
from support import mlp, record, regression, weights_bytes
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import Dataset, IterableDataset, Subset

import stoker

DATA = regression()


class At(stoker.Callback):
    def __init__(self, step, change):
        self.step, self.change = step, change

    def on_step(self, event):
        if event.step == self.step:
            self.change(event.model)


def at(step, change, model):
    """The same, for `by_hand`."""
    steps = itertools.count(1)
    return lambda: next(steps) == step and change(model)


def thaw(model):
    model.requires_grad_(True)


def half_frozen():
    model = mlp()
    model[0].requires_grad_(False)
    return model


@pytest.mark.parametrize("kind", ["AdamW", "RMSprop"])
def test_a_thawed_parameter_joins_its_group(kind):
    model, plain = half_frozen(), half_frozen()
    optimizer = {"type": kind.lower(), "lr": 0.01, "groups": [{"params": "0.*", "lr": 0.03}]}
    fit(model, DATA, optimizer=optimizer, epochs=6, callbacks=[At(9, thaw)])
    groups = [{"params": plain[2].parameters()}, {"params": plain[0].parameters(), "lr": 0.03}]
    optimizer = getattr(torch.optim, kind)(groups, lr=0.01)
    assert_close(
        model, by_hand(plain, DATA, epochs=6, optimizer=optimizer, after=at(9, thaw, plain))
    )
    assert not torch.equal(model[0].weight, mlp()[0].weight)


@pytest.mark.parametrize("optimizer", ["adamw", "rmsprop"])
def test_thawing_stops_anywhere(optimizer):
    settings = {"optimizer": optimizer, "ema": 0.5, "clip_norm": 0.1, "steps": 6}
    stops_anywhere(fitting(half_frozen, DATA, callbacks=[At(3, thaw)], **settings))


def test_a_group_and_a_rate_that_a_callback_sets_stop_anywhere():
    def live(model):
        optimizer = torch.optim.Adam(model[2].parameters(), lr=0.01)

        def grow(model):
            optimizer.param_groups[0]["lr"] = 0.1
            optimizer.add_param_group({"params": thaw(model) or model[0].parameters(), "lr": 0.05})

        return {"optimizer": optimizer, "callbacks": [At(2, grow)]}

    (result,) = stops_anywhere(fitting(half_frozen, DATA, live=live, steps=6, shuffle=False))
    settings = live(plain := half_frozen())
    after = at(2, settings["callbacks"][0].change, plain)
    by_hand(plain, DATA, optimizer=settings["optimizer"], after=after)
    torch.testing.assert_close(
        load_file(result.directory / "model.safetensors"), plain.state_dict()
    )


class Mirrored(torch.optim.SGD):
    """Is scored with other weights than it trains with, as a schedule-free optimiser is."""

    is_scored = False

    def _switch(self, is_scored):
        if is_scored != self.is_scored:
            for parameter in self.param_groups[0]["params"]:
                parameter.data.mul_(0.5 if is_scored else 2.0)
        self.is_scored = is_scored

    def train(self):
        self._switch(False)

    def eval(self):
        self._switch(True)


def test_an_optimisers_modes_are_set():
    model = mlp()
    optimizer = Mirrored(model.parameters(), lr=0.1)
    trainer = stoker.Trainer(model, optimizer=optimizer, epochs=1, shuffle=False, verbose=0)
    result = trainer.fit(DATA, DATA)
    plain = by_hand(mlp(), DATA, epochs=1)
    Mirrored(plain.parameters()).eval()
    assert_close(model, plain)
    assert result.metrics["valid"]["loss"] == pytest.approx(mse(plain, *DATA).item())
    longer = mlp()
    fit(longer, DATA, DATA, optimizer=Mirrored(longer.parameters(), lr=0.1))
    trainer.resume(epochs=2)
    assert_close(model, longer)


class Pretrained(nn.Sequential):
    from_pretrained = None


@pytest.mark.parametrize(
    ("prepare", "settings", "trains"),
    [
        (lambda model: model[1].requires_grad_(False), {}, True),
        (lambda model: model.eval(), {}, True),
        (lambda model: model[1].eval(), {}, False),
        (lambda model: None, {"freeze": "1"}, False),
        (lambda model: model.__setitem__(1, Pretrained(*model[1]).eval()), {}, True),
    ],
)
def test_what_stays_in_eval_mode(prepare, settings, trains, capsys):
    prepare(model := mlp(4, 1, nn.Sequential(nn.BatchNorm1d(8))))
    has_gradients = model[1][0].weight.requires_grad
    trainer = stoker.Trainer(model, epochs=1, **settings)
    trainer.fit(DATA, 0.25)
    assert ("BatchNorm goes on updating" in capsys.readouterr().err) != has_gradients
    trainer.resume(epochs=2)
    assert model[1][0].num_batches_tracked == 6 * trains


class Tempered(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.temperature = 1.0

    def forward(self, x):
        return super().forward(x) / self.temperature


class Cool(stoker.Callback):
    def on_step(self, event):
        event.model.temperature *= 0.9


class Prune(stoker.Callback):
    def on_end(self, event):
        event.model.weight.data[:, :2] = 0


@pytest.mark.parametrize("callback", [Cool, Prune])
def test_what_a_callback_leaves_is_scored_saved_and_reused(callback):
    def train():
        torch.manual_seed(0)
        model, optimizer = Tempered(), {"type": "sgd", "lr": 0.3}
        result = fit(
            model, DATA, DATA, DATA, callbacks=[callback()], optimizer=optimizer, directory="run"
        )
        return model, result

    model, result = train()
    assert model.temperature < 0.6 or not model.weight[:, :2].any()
    for split in ("valid", "test"):
        assert result.metrics[split]["loss"] == pytest.approx(mse(model, *DATA).item())
    again, result = train()
    assert result.reused and torch.equal(again(DATA[0]), model(DATA[0]))
    loaded = stoker.load("run", model=Tempered).predict(DATA[0])
    assert loaded == pytest.approx(model(DATA[0])[:, 0].detach().numpy())


def test_a_fork_calls_the_hooks_in_order():
    class Listen(stoker.Callback):
        def on_start(self, event):
            heard.append("start")

        def on_checkpoint(self, event):
            heard.append(event.step)

    heard = []
    trainer = stoker.Trainer(mlp(), epochs=1, directory="run", callbacks=[Listen()], verbose=0)
    trainer.fit(DATA)
    trainer.resume(epochs=2)
    assert heard == ["start", 3, "start", 3, 6]


def test_what_on_start_resets_is_put_back_on_a_resume():
    class Anchored(stoker.Callback):
        def on_start(self, event):
            self.anchor, event.model.temperature = event.model.weight.detach().clone(), 2.0
            event.model.bias.data.zero_()

        def on_step(self, event):
            event.model.temperature *= 0.9
            event.model.weight.data.lerp_(self.anchor, 0.1)

    def build():
        torch.manual_seed(0)
        return Tempered()

    stops_anywhere(fitting(build, DATA, live=lambda _: {"callbacks": [Anchored()]}, steps=5))


def test_an_iterator_loses_no_item_to_a_trial_and_is_not_called_exact():
    class Ramp(nn.Module):
        def __init__(self):
            super().__init__()
            self.gains = (n / 10 for n in itertools.count())

        def forward(self, x):
            return x * next(self.gains)

    fit(model := mlp(4, 1, Ramp()), DATA, epochs=4)
    assert_close(model, by_hand(mlp(4, 1, Ramp()), DATA, epochs=4))
    job = fitting(lambda: mlp(4, 1, Ramp()), DATA, steps=6)
    with pytest.raises(KeyboardInterrupt):
        job(".", [Stopper(3, interrupt)])
    assert "gains" in record(job(".")[0].directory)["inexact_because"][0]


def test_objects_that_a_crash_left_ahead_of_the_checkpoint_do_not_go_on_from_it():
    def heat(model):
        model.temperature = 3.0

    model, saving = Tempered(), {"checkpoint": {"every": "2 steps"}, "directory": "run"}
    with pytest.raises(Crash):
        fit(model, DATA, callbacks=[At(3, heat), Stopper(3, crash)], **saving)
    assert fit(model, DATA, callbacks=[At(3, heat)], **saving).directory == Path("run@2")


def test_an_observer_does_not_count_and_what_can_change_the_run_does():
    class Print(stoker.Callback):
        def on_log(self, event):
            print(event.step, os.environ.get("USER"))

    class Halt(stoker.Callback):
        def on_log(self, event):
            event.stop()

    lists = [], [Print()], [Halt()], [At(2, thaw)], [At(2, thaw), Print()], [At(3, thaw)]
    runs = [fit(mlp(), DATA, callbacks=each, directory="run") for each in lists]
    assert [run.reused for run in runs] == [False, True, False, False, True, False]


READERS = {
    "at import": ("K = float(open('k.txt').read())", "K", "1"),
    "when built": ("", "float(os.environ['K'])", "1"),
    "by a compiled library": ("", "load_file('k.safetensors')['k']", "1"),
    "as it trains": ("", "1", "float(open('k' + '.txt').read())"),
    "as it trains, by a compiled library": ("", "1", "load_file('k.safetensors')['k']"),
    "a variable, as it trains": ("", "1", "float(os.getenv('K'))"),
}


@pytest.mark.parametrize("reader", READERS)
def test_what_the_code_reads_counts(reader, monkeypatch):
    top, built, trained = READERS[reader]
    Path("net.py").write_text(
        f"import os, torch\nfrom safetensors.torch import load_file\n{top}\n"
        "class Net(torch.nn.Linear):\n"
        f"    def __init__(self): super().__init__(4, 1); self.k = {built}\n"
        f"    def forward(self, x): return super().forward(x) * self.k * {trained}\n"
    )
    runs = []
    for k in (1, 1, 2, 1):
        Path("k.txt").write_text(str(k))
        save_file({"k": torch.full((1,), k)}, "k.safetensors")
        for name in ("k.txt", "k.safetensors"):
            os.utime(name, (0, 0))  # as files that were there before the run
        monkeypatch.setenv("K", str(k))
        monkeypatch.setenv("UNRELATED", str(len(runs)))
        config = {"task": "custom", "data": {"train": DATA}, "model": "net.py:Net", "epochs": 1}
        runs += stoker.train(config, verbose=0)
    assert [run.reused for run in runs] == [False, True, False, True]
    assert runs[3].directory == runs[0].directory != runs[2].directory


def test_a_stacks_result_does_not_stand_for_runs_in_turn():
    config = {
        "task": "custom",
        "data": {"train": DATA},
        "model": lambda: nn.Linear(4, 1),
        "seeds": 2,
    }
    runs = [stoker.train(config, {"stack": how}, verbose=0) for how in ("auto", False, False)]
    assert [run.reused for each in runs for run in each] == [False] * 4 + [True] * 2
    assert ["stack" in record(each[1].directory)["auto"] for each in runs] == [True, False, False]


def test_each_run_meets_the_objects_anew_and_what_they_collect_is_kept():
    class Collect(stoker.Callback):
        def __init__(self):
            self.steps, self.biases, self.by_name = 0, [], {}

        def on_step(self, event):
            self.steps += 1
            event.model.temperature = 1 + self.steps / 10

        def on_end(self, event):
            self.biases.append(event.model.bias.item())
            self.by_name.setdefault("steps", []).append(self.steps)

    config = {"task": "custom", "data": {"train": DATA}, "model": Tempered, "epochs": 1}
    runs = stoker.train(config | {"seeds": 3, "callbacks": [collect := Collect()]}, verbose=0)
    (alone,) = stoker.train(config | {"seed": 2, "callbacks": [Collect()]}, runs="alone", verbose=0)
    assert weights_bytes(runs[2].directory) == weights_bytes(alone.directory)
    assert collect.biases == [
        load_file(r.directory / "model.safetensors")["bias"].item() for r in runs
    ]
    assert collect.by_name == {"steps": [3, 3, 3]}


class Samples(Dataset):
    gain = 1.0

    def __len__(self):
        return 96

    def __getitem__(self, index):
        return DATA[0][index] * self.gain, DATA[1][index]


class ByEpoch(Samples):
    def set_epoch(self, epoch):
        self.gain = 1.0 + epoch


class Counting(Samples):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        self.gain = 1.0 + self.reads // 100
        return super().__getitem__(index)


class Drawing(Samples):
    def __init__(self):
        self.random = np.random.default_rng(0)

    def __getitem__(self, index):
        return DATA[0][index] + float(self.random.normal()), DATA[1][index]


def over(data, before_epoch=lambda epoch: None, after_step=lambda step: None):
    model, steps = mlp(), itertools.count(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(2):
        before_epoch(epoch)
        for batch in torch.utils.data.DataLoader(data, 32):
            optimizer.zero_grad()
            mse(model, *batch).backward()
            optimizer.step()
            after_step(next(steps))
    return model


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [ByEpoch, Counting, Drawing])
def test_a_data_set_with_state_is_read_as_in_one_process(kind, workers):
    fit(model := mlp(), Subset(kind(), range(96)), workers=workers)
    plain = kind()
    assert_close(model, over(plain, getattr(plain, "set_epoch", lambda epoch: None)))


@pytest.mark.parametrize("kind", [ByEpoch, Counting])
def test_a_data_set_with_state_stops_anywhere(kind):
    def job(root, callbacks=(), **more):
        return fitting(mlp, kind(), epochs=2)(root, callbacks, **more)

    assert stops_anywhere(job)[0].exact


def test_validation_data_with_state_stops_anywhere():
    data = {"train": Samples, "valid": Counting}
    config = {"task": "custom", "model": mlp, "loss": "mse", "data": data, "epochs": 3}
    assert stops_anywhere(training(config | {"batch_size": 48}))[0].exact


def test_a_phase_may_use_the_graph_that_another_has_left():
    class Sharing(stoker.Task):
        def loss(self, model, batch, phase):
            if phase == "head":
                self.hidden = model[:2](batch[0])
            hidden = self.hidden.detach() if phase == "head" else self.hidden
            return stoker.Loss((model[2](hidden) - batch[1]).square().sum(), len(hidden))

    def trained(**more):
        optimizers = {
            "head": {"type": "sgd", "params": "2.*"},
            "body": {"type": "sgd", "params": "0.*"},
        }
        trainer = stoker.Trainer(
            model := mlp(), task=Sharing(), optimizers=optimizers, epochs=4, **more
        )
        trainer.fit(DATA)
        return model

    assert_equal(trained(), trained(compile=False))


def test_workers_see_what_a_callback_or_the_task_does_to_the_data():
    def louder(data):
        return lambda *_: setattr(data, "gain", 3.0)

    class Loud(stoker.Task):
        def __init__(self, data):
            self.data, self.steps = data, 0

        def loss(self, model, batch):
            self.steps += 1
            if self.steps == 2:
                self.data.gain = 3.0
            return stoker.Loss(mse(model, *batch) * 32, 32)

    plain = Samples()
    expected = over(plain, after_step=lambda step: step == 2 and louder(plain)())
    for how in (lambda d: {"callbacks": [At(2, louder(d))]}, lambda d: {"task": Loud(d)}):
        fit(model := mlp(), data := Samples(), workers=2, **how(data))
        assert_close(model, expected)


def test_tensors_that_a_callback_changes_are_read_as_they_are_then():
    def flip(target):
        return lambda _: target.neg_()

    data, plain, other = copy.deepcopy(DATA), mlp(), copy.deepcopy(DATA)
    fit(model := mlp(), data, callbacks=[At(2, flip(data[1]))])
    assert_close(model, by_hand(plain, other, after=at(2, flip(other[1]), plain)))


def test_a_stream_is_told_of_each_pass():
    class Stream(IterableDataset):
        def set_epoch(self, epoch):
            self.gain = 1.0 + epoch

        def __iter__(self):
            return zip(DATA[0] * self.gain, DATA[1], strict=True)

    fit(model := mlp(), Stream(), steps=6, loss="mse")
    fit(expected := mlp(), ByEpoch())
    assert_equal(model, expected)


def test_a_model_that_is_pruned_further_is_reused_and_loads():
    def masked():
        prune.identity((model := mlp())[0], "weight")
        return model

    def thin(model):
        prune.l1_unstructured(model[0], "weight", amount=0.5)

    def trained():
        settings = {"loss": "mse", "epochs": 2, "callbacks": [At(2, thin)], "directory": "run"}
        return stoker.Trainer(model := masked(), **settings).fit(DATA), model(DATA[0])

    (_, expected), (again, found) = trained(), trained()
    assert again.reused and again.exact and torch.equal(found, expected)
    loaded = stoker.load("run", model=masked()).predict(DATA[0])
    torch.testing.assert_close(torch.as_tensor(loaded).flatten(), expected.detach().flatten())

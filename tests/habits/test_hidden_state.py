"""What decides a result out of sight is noticed, and is saved or else refused."""

import collections
import copy
import sys
from pathlib import Path

import pytest
import torch
from stopping import Stopper, fitting, interrupt, stops_anywhere
from support import mlp, record, regression
from torch import nn

import stoker

DATA = regression()
X = DATA[0]


def fit(model, data=DATA, **settings):
    settings = {"steps": 6, "directory": "run", "verbose": 0} | settings
    return stoker.Trainer(model, **settings).fit(data)


def stopped(model, **settings):
    with pytest.raises(KeyboardInterrupt):
        fit(model, callbacks=[Stopper(3, interrupt)], **settings)


class Gained(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, x):
        from hidden.conf import GAIN

        return self.layers(x) * GAIN

    def never_called(self):
        import hidden.script  # noqa: F401


class Counting(Gained):
    def forward(self, x):
        import hidden.conf as conf

        conf.GAIN *= 0.9 if self.training else 1
        return self.layers(x) * conf.GAIN


def forget():
    """As a new process would have it."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "hidden"]:
        del sys.modules[name]


@pytest.fixture
def conf(tmp_path, monkeypatch):
    (package := tmp_path / "hidden").mkdir()
    (package / "__init__.py").touch()
    (package / "script.py").write_text("open('ran', 'w').close()\n")
    (package / "conf.py").write_text(
        "from pathlib import Path\nGAIN = float(Path('gain').read_text())\n"
    )
    Path("gain").write_text("1.5")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield package / "conf.py"
    forget()


@pytest.mark.parametrize("is_imported", [False, True])
def test_a_value_that_a_function_imports_counts(conf, is_imported):
    def script():
        forget()
        if is_imported:
            __import__("hidden.conf")
        return fit(Gained()).reused

    assert [script(), script()] == [False, True]
    Path("gain").write_text("0.5")
    assert [script(), script()] == [False, True]
    assert not Path("ran").exists()


def test_state_in_a_module_that_a_function_imports_stops_anywhere(conf):
    stops_anywhere(fitting(lambda: forget() or Counting(), DATA, steps=4))


def test_a_module_that_cannot_be_imported_ahead_fails_safe(conf):
    conf.write_text(conf.read_text() + "print(GAIN)\n")
    stopped(Counting())
    forget()
    assert not fit(Counting()).exact
    forget()
    assert not fit(Counting()).reused
    assert "hidden.conf" in record("run")["doubt"]


WRAPPERS = [
    lambda layer: layer,
    nn.utils.weight_norm,
    nn.utils.spectral_norm,
    nn.utils.parametrizations.weight_norm,
    nn.utils.parametrizations.spectral_norm,
]


def wrapped(wrap, *, bias=True):
    torch.seed()
    return nn.Sequential(wrap(nn.Linear(4, 8, bias)), nn.Tanh(), wrap(nn.Linear(8, 4, bias)))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("wrap", WRAPPERS)
def test_loaded_weights_are_no_new_draw(wrap, bias):
    def loaded():
        model = wrapped(wrap, bias=bias)
        model.load_state_dict(wrapped(wrap, bias=bias).state_dict())
        return model

    stopped(loaded(), data=(X, X))
    assert fit(loaded(), (X, X)).directory.name == "run@2"


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", WRAPPERS)
def test_wrapped_layers_without_a_seed_go_on(wrap):
    stopped(wrapped(wrap), data=(X, X))
    assert fit(wrapped(wrap), (X, X)).directory.name == "run"


def test_an_initialiser_is_no_load():
    def build():
        torch.seed()
        model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 1))
        nn.init.kaiming_normal_(model[0].weight)
        return model

    stopped(build())
    assert fit(build()).directory.name == "run"


class At(stoker.Callback):
    def __init__(self, change):
        self.change = change

    def on_step(self, event):
        if event.step == 2:
            self.change(event.model)


class Swish(nn.Module):
    def forward(self, x):
        return x * x.sigmoid()


def output(model):
    with torch.no_grad():
        return model(X)[:, 0].numpy()


def loaded_output(model, **how):
    return stoker.load("run", model=model, **how).predict(X)


def swap(layer):
    return lambda model: model.__setitem__(1, layer())


def swap_in_one_made_before():
    layer = nn.LeakyReLU(0.3)
    return lambda model: model.__setitem__(1, layer)


@pytest.mark.parametrize("change", [lambda: swap(nn.ReLU), swap_in_one_made_before])
def test_a_swapped_layer_comes_back(change):
    fit(first := mlp(), callbacks=[At(change())])
    assert fit(second := mlp(), callbacks=[At(change())]).reused
    assert output(second) == pytest.approx(output(first))
    assert loaded_output(mlp()) == pytest.approx(output(first))


def test_a_swapped_layer_stops_anywhere():
    stops_anywhere(fitting(mlp, DATA, steps=4, callbacks=[At(swap(nn.ReLU))]))


def double(model):
    model[0].register_forward_hook(lambda layer, inputs, output: 2 * output)


@pytest.mark.parametrize(
    ("change", "name"), [(swap(Swish), "model.1"), (double, "model.0._forward_hooks")]
)
def test_a_model_that_cannot_be_saved_is_not_reused_or_mistaken(change, name):
    fit(first := mlp(), callbacks=[At(change)])
    with pytest.raises(stoker.StokerError, match=name):
        loaded_output(mlp())
    change(same := mlp())
    assert loaded_output(same) == pytest.approx(output(first))
    assert not fit(mlp(), callbacks=[At(change)]).reused


def test_a_hook_that_only_watches_is_a_warning(caplog, capsys):
    def watch(layer, inputs, output):
        assert output.isfinite().all()

    fit(first := mlp(), callbacks=[At(lambda model: model[0].register_forward_hook(watch))])
    assert loaded_output(mlp()) == pytest.approx(output(first))
    assert "model.0._forward_hooks" in caplog.text + capsys.readouterr().err


class Noting(Gained):
    activation = staticmethod(torch.tanh)

    def forward(self, x):
        self.belief = torch.distributions.Normal(self.layers(self.activation(x)), 1)
        return self.belief.mean


def test_an_unsaved_attribute_matters_only_if_it_is_read(conf):
    fit(first := Noting())
    assert loaded_output(Noting()) == pytest.approx(output(first))
    change = At(lambda model: setattr(model, "activation", torch.relu))
    result = fit(Noting(), callbacks=[change])
    with pytest.raises(stoker.StokerError, match=r"model\.activation"):
        stoker.load(result.directory, model=Noting()).predict(X)


Item = collections.namedtuple("Item", "x y")


class Meter:
    total = 0.0


class Remembering(stoker.Task):
    def __init__(self):
        self.bank = collections.deque(maxlen=2)
        self.meters = collections.defaultdict(Meter)
        self.teacher = None

    def loss(self, model, batch):
        self.bank.append(Item(*batch))
        if self.step_count() == 2:
            self.teacher = copy.deepcopy(model).requires_grad_(False)
        x, y = self.bank[0].x, self.bank[0].y
        target = y if self.teacher is None else y + self.teacher(x)[:, 0]
        error = (model(x)[:, 0] - target).square().sum()
        self.meters["error"].total += error.item()
        return stoker.Loss(error / (1 + self.meters["error"].total), len(x))

    def step_count(self):
        self.meters["steps"].total += 1
        return self.meters["steps"].total


class Averaging(stoker.Callback):
    def on_start(self, event):
        self.average = torch.optim.swa_utils.AveragedModel(event.model)

    def on_step(self, event):
        self.average.update_parameters(event.model)

    def on_end(self, event):
        event.model.load_state_dict(self.average.module.state_dict())


def test_objects_made_in_mid_run_stop_anywhere():
    def live(model):
        return {"task": Remembering(), "callbacks": [Averaging()]}

    (result,) = stops_anywhere(fitting(mlp, DATA, live=live, steps=4))
    assert result.exact


class Sharing(stoker.Callback):
    def on_step(self, event):
        if event.step == 1:
            self.one = self.other = Meter()
        self.one.total += 1
        event.model[0].bias.data += self.other.total


def test_an_object_under_two_names_is_not_restored_as_two():
    class Guarded(Sharing):
        one = other = Meter()

    with pytest.raises(KeyboardInterrupt):
        fit(mlp(), callbacks=[Guarded(), Stopper(3, interrupt)])
    assert not fit(mlp(), callbacks=[Guarded()]).exact


class BCEWithLogitsLoss(nn.Module):
    """torch's name, and another meaning."""

    def forward(self, output, target):
        return (output - target).abs().mean()


@pytest.mark.parametrize(
    ("loss", "meaning"),
    [
        (lambda output, target: (output - target).abs().mean(), lambda values: values),
        (BCEWithLogitsLoss(), lambda values: values),
        (nn.HuberLoss(delta=0.1), lambda values: values),
        (nn.BCEWithLogitsLoss(), lambda values: 1 * (values > 0)),
    ],
)
def test_predicting_needs_no_live_loss_but_scoring_does(loss, meaning):
    data = X, (DATA[1] > 0).float()
    fit(model := mlp(), data, loss=loss)
    assert loaded_output(mlp()) == pytest.approx(meaning(output(model)))
    with pytest.raises(stoker.StokerError, match=r'overrides=\{"loss": '):
        stoker.load("run", model=mlp()).evaluate(data)
    scores = stoker.load("run", model=mlp(), overrides={"loss": loss}).evaluate(data)
    assert scores["loss"] == pytest.approx(loss(model(X)[:, 0], data[1]).item(), rel=1e-5)


def test_a_live_task_is_asked_for_by_its_key():
    fit(mlp(), task=Remembering())
    with pytest.raises(stoker.StokerError, match=r'overrides=\{"task": '):
        loaded_output(mlp())

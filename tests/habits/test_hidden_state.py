"""What decides a result out of sight is noticed, and is saved or else refused."""

import sys
from pathlib import Path

import pytest
import torch
from stopping import Crash, Stopper, crash, fitting, interrupt, stops_anywhere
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

"""Live objects: the same source gives the same digest anywhere, and any edit another."""

import ctypes
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset

from stoker.identity.fingerprint import fingerprint, fingerprint_data
from stoker.ownership import is_library

HEADER = """
import collections, dataclasses, enum, functools, operator, random, re, types
import numpy as np, torch
from torch import nn
model = nn.Linear(2, 2)
"""


def module(init="pass", forward="return x", more=""):
    return f"""
class Net(nn.Module):
    def __init__(self, k):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        {init}
    def forward(self, x):
        {forward}
    {more}
it = model = Net(KNOB)
"""


# Each defines `it`, with 1 or 2 in place of KNOB.
CASES = {
    "a constant": "it = lambda x: x * KNOB",
    "an operator": "it = eval('lambda x: x' + ' +-'[KNOB] + '1')",
    "a default": "it = lambda x, *, k=KNOB: x * k",
    "a closure": "it = (lambda k: lambda x: x * k)(KNOB)",
    "a global": "K = KNOB\nit = lambda xs: [x * K for x in xs]",
    "a helper": "def helper(x): return helper(x - KNOB)\nit = lambda x: helper(x)",
    "a cached helper": "helper = functools.cache(lambda: KNOB)\nit = lambda: helper()",
    "a decorated function": "it = torch.no_grad()(lambda x: x * KNOB)",
    "a partial": "it = functools.partial(nn.functional.huber_loss, delta=KNOB)",
    "a library function": "it = [0, torch.sin, torch.cos][KNOB]",
    "a bound built-in": "it = {'a': KNOB}.get",
    "an item getter": "it = operator.itemgetter(KNOB)",
    "a set of text": "it = lambda x: x in {'a', 'b', 'c', 'dKNOB'}",
    "a class of settings": "class C: k = KNOB\nit = lambda x: x * C.k",
    "a dataclass": "@dataclasses.dataclass\nclass C: k: int = 0\nc = C(KNOB)\nit = lambda: c.k",
    "slots": "class C: __slots__ = ('k',)\nit = C()\nit.k = KNOB",
    "a namespace": "it = types.SimpleNamespace(k=KNOB)",
    "an enum": "class E(enum.Enum): A = KNOB\nit = E.A",
    "a pattern": "it = re.compile('a' * 300 + 'KNOB')",
    "a deque": "it = collections.deque([torch.arange(5000).clamp(KNOB, 9)])",
    "a seeded generator": "it = random.Random(KNOB)",
    "a NumPy generator": "it = np.random.default_rng(KNOB)",
    "a torch generator": "it = torch.Generator().manual_seed(KNOB)",
    "an image": "import PIL.Image\nit = PIL.Image.new('L', (2, 2), KNOB)",
    "a lazy layer": "it = model = nn.LazyLinear(KNOB)",
    "forward": module(forward="return x * KNOB").replace("Net(KNOB)", "Net(0)"),
    "an attribute": module("self.k = k"),
    "an attribute that forward changes": module("self.k = k", "self.k *= 0.5"),
    "an attribute named as a local list": module("self.out = [k]", "out = []; out.append(x)"),
    "a list that a method adds to": module(
        "self.scales = []; self.add(k)", more="def add(self, k): self.scales.append(k)"
    ),
    "a tensor that forward rebinds": module("self.t = torch.tensor(k)", "self.t = self.t * 0.9"),
    "a tensor on one of torch's layers": module("self.layer.mask = torch.arange(2) < k"),
    "an attribute of a parameter": module("self.layer.weight.decay = k"),
    "a hook on a gradient": module("self.layer.weight.register_hook(lambda g: g * k)"),
    "a backward hook": module("self.layer.register_full_backward_hook(lambda *_: k)"),
    "a part in eval mode": module("self.layer.train(k == 1)"),
    "a global that is rebound": "K = KNOB\ndef it():\n    global K\n    K *= 0.5",
    "an attribute of a function": "def it(): return it.k\nit.k = KNOB",
    "a recurrent layer": "it = model = nn.LSTM(2, KNOB)",
    "a plain tensor": module("self.mask = torch.ones(k).sum()"),
    "an unsaved buffer": module("self.register_buffer('b', torch.tensor(k), persistent=False)"),
    "a shape": module("self.more = nn.Parameter(torch.randn(k))"),
    "a frozen layer": module("self.layer.requires_grad_(k == 1)"),
    "tying": module("self.b = nn.Linear(2, 2); self.b.bias = [0, self.b, self.layer][k].bias"),
    "a hook": module("self.register_forward_hook(lambda m, i, o: o * k)"),
    "a cached property": module(more="p = functools.cached_property(lambda s: KNOB)").replace(
        "Net(KNOB)", "Net(0)"
    ),
    "a chemist's method": module("self.k = k", more="def fingerprint(self, molecule): pass"),
    "a deep layer": "it = nn.Dropout(KNOB / 4)\nfor _ in range(30): it = model = nn.Sequential(it)",
    "class weights": "it = nn.CrossEntropyLoss(torch.tensor([1.0, KNOB]))",
    "a teacher's weights": "torch.manual_seed(KNOB)\nt = nn.Linear(2, 2)\nit = lambda x: t(x)",
    "a penalty on the model": "it = lambda: KNOB * model.weight.sum()",
    "an optimiser's rate": "it = torch.optim.SGD(model.parameters(), lr=KNOB)",
    "an optimiser's parameters": "it = torch.optim.SGD([[0, model.weight, model.bias][KNOB]])",
}


def digest(source, knob):
    scope = {"__name__": "__main__"}
    exec(HEADER + source.replace("KNOB", str(knob)), scope)
    found = fingerprint(scope["it"], [scope["model"]])
    assert found.doubt is None
    return found.digest


@pytest.fixture(autouse=True)
def as_in_a_notebook(monkeypatch):
    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)


@pytest.mark.parametrize("case", CASES)
def test_an_edit_changes_the_digest_and_nothing_else_does(case):
    source = CASES[case]
    assert digest(source, 1) == digest(f"\n# moved down\n{source}", 1) != digest(source, 2)


def test_another_process_finds_the_same_digests():
    script = f"""
import json, runpy
tests = runpy.run_path({__file__!r})
print(json.dumps({{name: tests["digest"](source, 1) for name, source in tests["CASES"].items()}}))
"""
    environment = os.environ | {"PYTHONHASHSEED": "123"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment)
    assert json.loads(output) == {name: digest(source, 1) for name, source in CASES.items()}


@pytest.mark.parametrize(
    "source",
    [
        "it = model = nn.Sequential(nn.utils.parametrizations.spectral_norm(model), nn.Dropout())",
        "it = model = nn.BatchNorm1d(2)",
        "it = model = nn.TransformerEncoderLayer(2, 1, 4)",
    ],
)
def test_use_leaves_a_module_the_same(source):
    scope = {"__name__": "__main__"}
    exec(HEADER + source.replace("KNOB", "1"), scope)
    model = scope["model"]
    before = fingerprint(model, [model])
    model(torch.randn(3, 2)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert fingerprint(model.eval(), [model]) == before


@pytest.mark.parametrize(
    "source",
    [
        "import helpers\nit = lambda: helpers.f()",
        "from helpers import f\nit = lambda: f()",
        "def it():\n    from helpers import f\n    return f()",
    ],
)
def test_a_users_module_counts_with_what_it_imports(source, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("helpers.py").write_text("import deeper\ndef f(): return deeper.K")
    digests = []
    for value in (1, 1, 2):
        Path("deeper.py").write_text(f"K = {value}")
        digests.append(digest(source, 0))
        sys.modules.pop("helpers", None), sys.modules.pop("deeper", None)
    assert digests[0] == digests[1] != digests[2]


def test_a_setting_made_on_a_users_module_counts(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    Path("knobs.py").write_text("K = 0")
    source = "import knobs\nknobs.K = KNOB\nit = lambda x: x * knobs.K"
    assert digest(source, 1) != digest(source, 2)
    del sys.modules["knobs"]


@pytest.mark.parametrize(
    "value",
    [
        lambda: ctypes.pointer(ctypes.c_int(1)),
        lambda: (each for each in range(3)),
        lambda: lambda name: globals()[name],
        lambda: type("Hostile", (), {"__slots__": (), "__reduce_ex__": lambda *_: 1 / 0})(),
    ],
)
def test_what_cannot_be_looked_into_is_doubted(value):
    assert fingerprint([value()]).doubt


def test_what_differs_between_processes_does_not_count():
    def holder():
        held = torch.nn.Identity()
        held.started, held.clock, held.address = time.time(), time.monotonic(), id(held)
        return held

    one, other = holder(), holder()
    assert fingerprint(one) == fingerprint(other)
    other.started = 1e9 + 1 / 3  # long before this process, and so a setting
    assert fingerprint(one) != fingerprint(other)


def test_an_installed_library_is_not_the_users_code_wherever_it_lies(tmp_path):
    Path("libs/thing-1.0.dist-info").mkdir(parents=True)
    Path("libs/thing-1.0.dist-info/RECORD").write_text("thing/__init__.py,sha256=x,1\n")
    assert is_library(tmp_path / "libs/thing/__init__.py")
    assert not is_library(tmp_path / "libs/mine.py")


def test_what_is_nested_too_deeply_is_doubted():
    chain = []
    for _ in range(5000):
        chain = [chain]
    assert "too deeply" in fingerprint(chain).doubt


def mapped(values):
    np.save("array.npy", values)
    return np.load("array.npy", mmap_mode="r")


@pytest.mark.parametrize(
    "form",
    [
        torch.from_numpy,
        np.asfortranarray,
        mapped,
        pd.DataFrame,
        lambda a: a.astype(str).astype("O"),
    ],
)
def test_one_changed_cell_changes_an_array(form):
    values = np.arange(6000.0).reshape(-1, 3)
    first = fingerprint(form(values))
    assert fingerprint(form(values.copy())) == first
    values[777, 1] += 1
    assert fingerprint(form(values)) != first


class Reader(Dataset):
    def __len__(self):
        return 9

    def __getitem__(self, index):
        return torch.tensor(float(index))


class Vouching(Reader):
    def fingerprint(self):
        return Path("version").read_text()


WRAPPERS = [
    lambda data: data,
    lambda data: Subset(data, [1, 2]),
    lambda data: DataLoader(ConcatDataset([TensorDataset(torch.ones(2)), data])),
]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_data_set_is_doubted_unless_it_vouches_for_itself(wrap):
    assert "Reader reads cannot be known" in fingerprint_data(wrap(Reader())).doubt
    found = []
    for version in "112":
        Path("version").write_text(version)
        found.append(fingerprint_data(wrap(Vouching())))
    assert found[0] == found[1] != found[2]
    assert found[0].doubt is None


def test_a_loaders_settings_count_but_not_its_workers():
    data = TensorDataset(torch.ones(8))
    choices = [{}, {"batch_size": 2}, {"shuffle": True}, {"sampler": [0, 1]}, {"sampler": [1, 0]}]
    digests = [fingerprint_data(DataLoader(data, **choice)).digest for choice in choices]
    assert len(set(digests)) == len(choices)
    assert fingerprint_data(DataLoader(data, num_workers=1)).digest == digests[0]

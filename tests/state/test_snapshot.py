"""The quick test of each step sees whatever a full comparison would."""

import pytest
from torch import Tensor, nn

from stoker.state.reach import Reach
from stoker.state.snapshot import Snapshot

CHANGES = {
    "a first hook": lambda model, _: model[0].register_forward_hook(print),
    "a first item": lambda model, _: model.empty.append(1),
    "an item gone": lambda model, _: model.table.clear(),
    "another value": lambda model, _: model.table.update(scale=2),
    "an equal of another type": lambda model, _: model.table.update(scale=1.0),
    "another key": lambda model, _: model.table.update(other=model.table.pop("scale")),
    "a tensor's first attribute": lambda model, _: setattr(model[0].weight, "mark", 1),
    "a library's method": lambda _, patch: patch.setattr(nn.Linear, "forward", print),
    "a method over one in C": lambda _, patch: patch.setattr(Tensor, "relu", print),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_seen(change, monkeypatch):
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    model.empty, model.table = [], {"scale": 1}
    is_unchanged = Snapshot(Reach({"model": model}, lazy=True)).watch()
    assert is_unchanged()
    change(model, monkeypatch)
    assert not is_unchanged()

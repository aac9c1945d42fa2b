"""Starting from saved weights."""

import json
import shutil
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from by_hand import assert_equal, fit
from safetensors.torch import save_file
from stopping import Stopper, interrupt
from support import classification, mlp, record, regression
from torch import nn

import stoker

DONOR = mlp(seed=7)


def started(model, weights, data=None):
    fit(model, data or regression(), weights=weights, optimizer={"type": "sgd", "lr": 0}, steps=1)
    return model


def prefixed(prefix):
    return {prefix + key: value for key, value in DONOR.state_dict().items()}


def test_from_a_run():
    fit(donor := mlp(seed=7), regression(), directory="donor")
    assert_equal(started(mlp(), "donor"), donor)


@pytest.mark.parametrize(
    "saved",
    [
        prefixed(""),
        prefixed("module._orig_mod."),
        {"state_dict": prefixed("net."), "epoch": 3, "hyper_parameters": {"lr": 0.1}},
        {"model": prefixed(""), "optimizer": {"state": {}}},
    ],
)
def test_from_a_pt_file(saved):
    torch.save(saved, "donor.pt")
    assert_equal(started(mlp(), "donor.pt"), DONOR)


class Hub:
    """Lays its files out as the hub's cache does."""

    def __init__(self):
        self.revisions = {}

    def publish(self, model, *tags, sharded=False):
        commit = f"{len(self.revisions):040x}"
        self.revisions |= dict.fromkeys([None, commit, *tags], commit)
        (folder := Path("snapshots", commit)).mkdir(parents=True)
        if not sharded:
            save_file(model.state_dict(), folder / "model.safetensors")
            return commit
        homes = {key: f"part-{key[0]}.safetensors" for key in model.state_dict()}
        for home in set(homes.values()):
            save_file(
                {k: v for k, v in model.state_dict().items() if homes[k] == home}, folder / home
            )
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
        return commit

    def download(self, name, file, revision=None):
        path = Path("snapshots", self.revisions.get(revision, "none"), file)
        if name != "someone/donor" or not path.exists():
            raise OSError("404 Client Error")
        return str(path)


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", (hub := Hub()).download)
    return hub


@pytest.mark.parametrize("sharded", [False, True])
def test_from_the_hub(hub, sharded):
    commit = hub.publish(DONOR, "v1", sharded=sharded)
    assert_equal(started(mlp(), "someone/donor"), DONOR)
    hub.publish(mlp(seed=8), sharded=sharded)
    assert_equal(started(mlp(), "hf:someone/donor"), mlp(seed=8))
    for revision in ("v1", commit):
        assert_equal(started(mlp(), f"hf:someone/donor@{revision}"), DONOR)
    for name in ("hf:someone/else", "hf:someone/donor@v9"):
        with pytest.raises(stoker.ConfigError, match="nor on the hub: 404"):
            started(mlp(), name)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_change_on_the_hub_leaves_a_begun_run_alone(hub, sharded):
    def job(directory, *callbacks, restart=False):
        settings = {"weights": "hf:someone/donor", "steps": 4, "callbacks": list(callbacks)}
        trainer = stoker.Trainer(mlp(), directory=directory, verbose=0, **settings)
        return trainer.fit(regression(), restart=restart)

    commit = hub.publish(DONOR, sharded=sharded)
    with pytest.raises(KeyboardInterrupt):
        job("run", Stopper(2, interrupt))
    hub.publish(mlp(seed=8), sharded=sharded)
    assert job("run", stopper := Stopper()).directory == Path("run") and stopper.starts == [2]
    assert record("run")["hub"] == {"hf:someone/donor": f"hf:someone/donor@{commit}"}
    assert job("run").reused
    anew = job("run", restart=True).directory
    assert record(anew)["identity"]["weights"] != record("run")["identity"]["weights"]


def test_a_later_seed_starts_from_its_experiments_commit(hub):
    config = {"task": "custom", "data": {"train": regression()}, "model": mlp, "steps": 1}
    config |= {"weights": "hf:someone/donor", "optimizer": {"type": "sgd", "lr": 0}}
    hub.publish(DONOR)
    stoker.train(config, verbose=0)
    hub.publish(mlp(seed=8))
    first, second = stoker.train(config | {"seeds": 2}, verbose=0)
    assert first.reused and second.directory.parent == first.directory.parent
    assert_equal(started(mlp(), str(second.directory)), DONOR)


def test_shards_in_a_folder_count_by_their_content(hub):
    folder, other = (Path("snapshots", hub.publish(m, sharded=True)) for m in (DONOR, mlp(seed=8)))
    assert_equal(started(mlp(), str(folder)), DONOR)
    fit(mlp(), regression(), weights=str(folder), directory="run")
    shutil.copy(other / "part-2.safetensors", folder)
    assert not fit(mlp(), regression(), weights=str(folder), directory="run").reused
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../x"}}')
    with pytest.raises(stoker.ConfigError, match="files beside it"):
        started(mlp(), str(folder))


def test_a_new_head_is_skipped_and_listed(capsys):
    save_file(prefixed("") | {"extra.bias": torch.ones(1)}, "donor.safetensors")
    settings = {"weights": "donor.safetensors", "optimizer": {"type": "sgd", "lr": 0}}
    fit(model := mlp(4, 3), classification(), **settings)
    assert_equal(model[0], DONOR[0])
    assert_equal(model[2], mlp(4, 3)[2])
    log = capsys.readouterr().err
    assert "2.weight, 2.bias" in log and "extra.bias" in log


def test_a_backbone_finds_its_place_in_a_larger_model():
    save_file(mlp(4, 8, seed=7).state_dict(), "donor.safetensors")
    model = nn.Sequential(OrderedDict(backbone=mlp(4, 8), head=mlp(8)))
    assert_equal(started(model, "donor.safetensors").backbone, mlp(4, 8, seed=7))


def test_tied_weights_need_be_there_only_once():
    def build(seed):
        model = nn.Sequential(mlp(4, 4, seed=seed), mlp(4, 4, seed=seed), mlp(seed=seed))
        model[1][0].weight = model[0][0].weight
        return model

    saved = {key: value for key, value in build(7).state_dict().items() if key != "1.0.weight"}
    save_file(saved, "donor.safetensors")
    assert_equal(started(build(0), "donor.safetensors"), build(7))


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (mlp(5).state_dict(), r"0.weight is \(8, 4\) here and \(8, 5\) there"),
        ({k: v for k, v in prefixed("").items() if k != "0.bias"}, "0.bias is not there"),
        ({"other": torch.ones(1)}, "does not fit"),
        (DONOR, "could run code"),
        (torch.ones(1), "not a state_dict"),
    ],
)
def test_any_other_mismatch_is_an_error(saved, message):
    torch.save(saved, "donor.pt")
    with pytest.raises(stoker.ConfigError, match=message):
        started(mlp(), "donor.pt")


@pytest.mark.parametrize("name", ["broken.pt", "broken.safetensors"])
@pytest.mark.parametrize("content", [b"", b"hello, world", b"PK\x03\x04 cut short"])
def test_a_broken_file_is_named(name, content):
    Path(name).write_bytes(content)
    with pytest.raises(stoker.ConfigError, match=name):
        started(mlp(), name)

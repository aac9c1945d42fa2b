"""Starting from saved weights."""

from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from by_hand import assert_equal, fit
from safetensors.torch import save_file
from support import classification, mlp, regression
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


def test_from_the_hub(monkeypatch):
    import huggingface_hub

    def download(name, file):
        if name != "someone/donor":
            raise OSError("404 Client Error")
        save_file(prefixed(""), file)
        return file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_equal(started(mlp(), "someone/donor"), DONOR)
    with pytest.raises(stoker.ConfigError, match="nor on the hub: 404"):
        started(mlp(), "hf:someone/else")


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

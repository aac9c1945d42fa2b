"""Saved weights load into the plain module with nothing but safetensors."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import mlp
from torch import nn

from stoker import StorageError
from stoker.state.randomness import seed_host
from stoker.state.seeds import derive_seed
from stoker.state.weights import Weights, load_weights, save_weights

FILE = Path("model.safetensors")


def assert_same(found, wanted):
    torch.testing.assert_close(dict(found), dict(wanted), rtol=0, atol=0)


def test_wrappers_leave_no_trace_in_the_keys():
    plain, inner = mlp(), mlp(seed=1)
    inner[0] = torch.compile(inner[0])
    wrapped = torch.compile(nn.DataParallel(inner))
    Weights(wrapped).load_state_dict(plain.state_dict())
    save_weights(Weights(wrapped).state_dict(), FILE)
    assert_same(load_file(FILE), plain.state_dict())
    assert list(Weights(wrapped).parameters()) == list(plain.state_dict())


def test_a_layer_that_is_called_module_keeps_its_name():
    model = nn.ModuleDict({"module": nn.Linear(1, 1)})
    assert list(Weights(model).state_dict()) == ["module.weight", "module.bias"]


def test_tied_and_overlapping_weights_are_all_in_the_file():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5), nn.Linear(5, 3), nn.Linear(3, 2))
    model[1].weight = model[0].weight
    model[2].weight = nn.Parameter(model[0].weight.detach().t())
    model[3].weight = nn.Parameter(model[0].weight.detach()[:2])
    save_weights(Weights(model).state_dict(), FILE)
    assert_same(load_file(FILE), model.state_dict())


class Unusual(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.filter = nn.Parameter(torch.full((2,), scale * 1j, dtype=torch.complex128))
        self.register_buffer("graph", (scale * torch.eye(3)).to_sparse())
        self.notes = {"scale": scale, "seen": torch.tensor([scale])}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes


def test_complex_sparse_and_extra_state_come_back():
    saved, other = Unusual(2), Unusual(1)
    save_weights(Weights(saved).state_dict(), FILE)
    Weights(other).load_state_dict(load_weights(FILE))
    assert_same(other.state_dict(), saved.state_dict())


def test_weights_of_another_model_are_refused_by_name():
    with pytest.raises(StorageError, match=r"0\.weight has the shape \(8, 5\), not \(8, 4\)"):
        Weights(mlp(5)).load_state_dict(mlp(4).state_dict())


def test_the_file_is_as_readable_as_any_other_and_leaves_no_litter():
    save_weights(mlp().state_dict(), FILE)
    assert list(Path().iterdir()) == [FILE]
    Path("other").touch()
    assert FILE.stat().st_mode == Path("other").stat().st_mode


def test_a_truncated_file_is_a_clear_error():
    save_weights(mlp().state_dict(), FILE)
    FILE.write_bytes(FILE.read_bytes()[:-4])
    with pytest.raises(StorageError, match=r"cannot read model\.safetensors"):
        load_weights(FILE)


def test_neighbouring_seeds_share_nothing():
    seeds = {derive_seed(seed, "order", epoch) for seed in range(30) for epoch in range(30)}
    assert len(seeds) == 900


def test_torch_and_numpy_draw_different_streams():
    seed_host(derive_seed(0, "step", 0))
    assert torch.randint(2, (64,)).tolist() != np.random.randint(2, size=64).tolist()

"""The code around a CUDA graph, on a CPU. The stand-in has a graph's two traits: capturing changes
nothing, and every replay writes to the memory that the capture used. The `gpu` tests use real ones.
"""

from contextlib import nullcontext
from unittest.mock import MagicMock

import pytest
import torch
from by_hand import fit, values
from support import classification, mlp, regression
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from stoker.engine.fast.capture import Capture
from stoker.engine.flops import KernelWatcher


class Graph(KernelWatcher):
    def capture_begin(self, pool, capture_error_mode):
        self.calls, self.found, self.generator = [], {}, torch.get_rng_state()
        self.__enter__()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        for tensor in tensors_in((args, kwargs)):
            storage = tensor.untyped_storage()
            self.found.setdefault(storage.data_ptr(), (storage, storage.clone()))
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.calls.append((func, *aliases((args, kwargs or {}, tensors_in(result)))))
        return result

    def capture_end(self):
        self.__exit__(None, None, None)
        torch.set_rng_state(self.generator)
        for storage, content in self.found.values():
            storage.copy_(content)

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, places in self.calls:
            for place, value in zip(places, tensors_in(func(*args, **kwargs)), strict=True):
                place.data.copy_(value)


def aliases(tree):
    """The same memory, without autograd's history."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, tree)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    cuda = MagicMock(CUDAGraph=Graph, stream=nullcontext)
    cuda.memory_reserved.return_value = cuda.memory_allocated.return_value = 0
    cuda.mem_get_info.return_value = 1, 1
    monkeypatch.setattr("stoker.engine.fast.graphs.torch", MagicMock(cuda=cuda))
    start = Capture.__init__

    def as_on_a_gpu(capture, *arguments):
        start(capture, *arguments)
        capture._on_gpu = True

    monkeypatch.setattr(Capture, "__init__", as_on_a_gpu)
    # A GPU's losses are read later, so one that lay in a graph's memory would be lost.
    monkeypatch.setattr("stoker.engine.tally._kept", aliases)
    return cuda


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "adamw", "schedule": "cosine", "ema": 0.9, "clip_norm": 0.1},
        {"micro_batch": 8, "loss": {"type": "cross_entropy", "weight": [1, 2, 3]}},
        {"optimizer": "rmsprop", "precision": "fp16"},
    ],
    ids=str,
)
def test_a_run_on_graphs_is_the_eager_run(settings, plays):
    def run(**more):
        model, data = mlp(4, 3, nn.BatchNorm1d(8), nn.Dropout(0.2)), classification(104)
        result = fit(model, data, data, epochs=9, **settings, **more)
        return model.state_dict(), values(result, "loss")

    torch.testing.assert_close(run(), run(compile=False), rtol=0, atol=0)
    assert len(plays) > 20


def test_a_step_that_fills_the_gpu_is_not_captured(stand_in, plays):
    stand_in.memory_reserved.return_value = 1
    assert fit(mlp(), regression(), epochs=4).steps == 12
    assert not plays

"""Any state comes back from the disk as it went in."""

import gc
import math
from collections import Counter, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stoker import TrainingError
from stoker.state.store import CheckpointStore
from stoker.state.tree import snapshot, take_apart

DTYPES = [
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex128),
    *(torch.uint8, torch.int8, torch.int32, torch.int64, torch.bool, torch.complex64),
]
VIEWS = [
    lambda t: t,
    lambda t: t.transpose(0, -1),
    lambda t: t.flatten()[::2],
    lambda t: t.flatten()[1:],
    lambda t: t[None].expand(2, *t.shape),
    lambda t: t.conj(),
]


@st.composite
def tensors(draw):
    shape, dtype = draw(st.lists(st.integers(0, 3), max_size=4)), draw(st.sampled_from(DTYPES))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 9)))
    values = torch.randn(shape, generator=generator, dtype=dtype if dtype.is_complex else None)
    return draw(st.sampled_from(VIEWS))((values * 9).to(dtype))


arrays = st.builds(
    lambda values, dtype, step: np.array(values, dtype)[::step],
    st.lists(st.integers(0, 99), max_size=4),
    st.sampled_from(["<f4", ">f8", "u1", "u4", "i8", "?", "c16"]),
    st.sampled_from([1, -1, 2]),
)
names = st.text(max_size=4) | st.sampled_from(["$tensor", "$set", "a/b", "a", "0", "__metadata__"])
keys = names | st.integers() | st.none() | st.tuples(st.integers(), names)
leaves = st.one_of(
    keys, st.booleans(), st.floats(), st.binary(max_size=3), st.sets(keys, max_size=3),
    st.floats(width=32).map(np.float32), st.lists(names).map(Counter), tensors(), arrays,
)  # fmt: skip
trees = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.lists(inner, max_size=3).map(lambda items: deque(items, 5)),
        st.dictionaries(keys, inner, max_size=3),
        st.dictionaries(names, inner, max_size=3).map(lambda items: defaultdict(list, items)),
    ),
    max_leaves=8,
)


def assert_equal(found, wanted):
    assert type(found) is type(wanted)
    if isinstance(wanted, torch.Tensor):
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    elif isinstance(wanted, np.ndarray | np.generic):
        assert found.dtype.name == wanted.dtype.name
        np.testing.assert_array_equal(found, wanted)
    elif isinstance(wanted, dict):
        assert_equal(list(found.items()), list(wanted.items()))
        assert getattr(found, "default_factory", 0) is getattr(wanted, "default_factory", 0)
    elif isinstance(wanted, list | tuple | deque):
        assert getattr(found, "maxlen", 0) == getattr(wanted, "maxlen", 0)
        for pair in zip(found, wanted, strict=True):
            assert_equal(*pair)
    elif isinstance(wanted, float):
        assert repr(found) == repr(wanted)
    else:
        assert found == wanted


def through_the_disk(tree):
    store = CheckpointStore(Path("checkpoints"))
    store.save(1, tree, None)
    return store.load(1)


@settings(
    max_examples=150,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(trees)
def test_any_tree_survives(tree):
    assert_equal(through_the_disk(tree), tree)
    assert_equal(snapshot(tree), tree)


def test_paths_that_read_alike_keep_their_own_tensors():
    one, two, three, four = torch.arange(4.0)
    tree = {"a/b": one, "a": {"b": two}, 0: three, "0": four, "nan": math.nan}
    assert_equal(through_the_disk(tree), tree)


def test_a_tied_tensor_is_stored_once_and_comes_back_as_copies():
    weight = torch.ones(3)
    assert len(take_apart({"a": weight, "b": [weight.detach()]})[1]) == 1
    first, second = through_the_disk([weight, weight])
    first.zero_()
    assert second.sum() == 3


def test_a_snapshot_is_left_alone():
    tree = {"tensor": torch.ones(2), "array": np.ones(2), "list": [1]}
    kept = snapshot(tree)
    tree["tensor"].zero_(), tree["array"].fill(0), tree["list"].clear()
    assert_equal(kept, {"tensor": torch.ones(2), "array": np.ones(2), "list": [1]})


def test_channels_last_stays_so():
    moment = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert through_the_disk(moment).stride() == snapshot(moment).stride() == moment.stride()


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_tensors_are_never_made_dense():
    size = (10**6, 10**6)
    repeated = torch.sparse_coo_tensor([[5, 5, 1], [2, 2, 9]], [1.0, 2.0, 0.0], size)
    for tensor in (repeated, repeated.coalesce()):
        found = through_the_disk(tensor)
        assert (found.shape, found.is_coalesced()) == (size, tensor.is_coalesced())
        assert_equal([found._indices(), found._values()], [tensor._indices(), tensor._values()])
    rows = torch.eye(3).to_sparse_csr()
    assert_equal(through_the_disk(rows), rows)


def test_generators_can_be_saved_by_their_states():
    generator = np.random.default_rng(3)
    state = through_the_disk(generator.bit_generator.state)
    drawn, generator.bit_generator.state = generator.random(), state
    assert generator.random() == drawn


def test_what_would_need_pickle_is_refused_by_name():
    with pytest.raises(TrainingError, match=r"callbacks/0/file, which is a \w*Path"):
        take_apart({"callbacks": [{"file": Path("a")}]})


def test_a_snapshot_leaves_nothing_for_the_garbage_collector():
    tensor = torch.zeros(3)
    gc.collect()
    gc.disable()
    try:
        snapshot({"weights": [tensor]})
        assert gc.collect() == 0
    finally:
        gc.enable()

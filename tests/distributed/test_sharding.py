"""`fsdp` on two and three processes, against one process and plain PyTorch."""

import copy
import json
import os
import runpy
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from pandas.testing import assert_frame_equal
from safetensors.torch import load_file
from stopping import assert_same_run
from support import cli, houses, record, write_config
from torch import nn

import stoker
from stoker.experiment.blocks import find_blocks
from stoker.state.paging import paged_parameters
from stoker.state.parts import own_rows
from stoker.state.store import CheckpointStore

CASES = Path(__file__).with_name("sharded_cases.py")
shared = SimpleNamespace(**runpy.run_path(str(CASES)))

# The store listens on a socket that is bound to the loopback. Left alone, it takes every interface.
START = """
import os, runpy, sys
from torch.distributed import TCPStore
port, listener = int(os.environ["MASTER_PORT"]), int(sys.argv.pop())
if os.environ["RANK"] == "0":
    kept = TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def launch(size, extent):
    """Returns the processes' exit codes."""
    (loopback,) = (
        name
        for name, addresses in psutil.net_if_addrs().items()
        if any(address.address == "127.0.0.1" for address in addresses)
    )
    with socket.create_server(("127.0.0.1", 0)) as meeting:
        environment = os.environ | {
            "GLOO_SOCKET_IFNAME": loopback,
            "CUDA_VISIBLE_DEVICES": "",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(meeting.getsockname()[1]),
            "WORLD_SIZE": str(size),
        }
        processes = [
            subprocess.Popen(
                [sys.executable, "-c", START, CASES, extent, str(meeting.fileno())],
                env=environment | {"RANK": str(rank)},
                pass_fds=[meeting.fileno()],
            )
            for rank in range(size)
        ]
        try:
            return [process.wait(timeout=600) for process in processes]
        finally:
            for process in processes:
                process.kill()


def assert_close(found, expected, name):
    within = {"rtol": 0.05, "atol": 5e-3} if name == "bf16" else {"rtol": 1e-4, "atol": 1e-5}
    torch.testing.assert_close(found, expected, **within, msg=lambda text: f"{name}: {text}")


def check_a_launch(size, extent):
    assert launch(size, extent) == [0] * size
    first, *others = (torch.load(f"{rank} of {size}.pt") for rank in range(size))
    for name, expected in shared.outcomes(extent).items():
        assert_close(first["outcomes"][name], expected, name)
        for other in others:
            assert_close(other["outcomes"][name]["weights"], expected["weights"], name)

    whole = shared.kept(f"alone beside {size}")
    for name in first.keys() - {"outcomes", "refusals"}:
        assert_close(first[name], whole, name)
    assert_close(load_file(f"unbroken on {size}/model.safetensors"), whole["weights"], "the file")
    assert_same_run(f"resumed on {size}", f"unbroken on {size}")
    assert record(f"resumed on {size}")["exact"] and not record(f"unsharded on {size}")["exact"]
    assert (
        record(f"unbroken on {size}")["parameters"] == record(f"alone beside {size}")["parameters"]
    )

    shutil.copytree(f"stopped on {size}", f"from {size} to 1")
    assert_close(shared.kept(f"from {size} to 1"), whole, "continued in one process")
    check_that_a_damaged_part_is_noticed(Path(f"stopped on {size}/checkpoints"), size)
    check_that_parts_are_cleaned(f"resumed on {size}")

    refusals = first["refusals"]
    assert "may need whole tensors" in refusals["optimizer"]
    assert "no module matches 'Blok'" in refusals["name"] and "Block" in refusals["name"]
    for kind, reason in shared.REFUSED.items():
        assert reason in (refusals[kind.__name__] or ""), kind
    return first


def check_that_a_damaged_part_is_noticed(folder, size):
    store = CheckpointStore(shutil.copytree(folder, Path(f"damaged on {size}")))
    parts = sorted(store.path(5).glob("part-*"))
    assert len(parts) == size and store.newest_step() == 5
    content = parts[-1].read_bytes()
    parts[-1].write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert store.newest_step() == 3


def check_that_parts_are_cleaned(run):
    assert cli("clean", run, "--all-checkpoints", "--yes").exit_code == 0
    assert not list(Path(run).glob("checkpoints/*"))


def test_two_processes_give_what_one_does():
    shared.kept("stopped on 1", stop_at=5)
    assert "from 1" in check_a_launch(2, "some")


@pytest.mark.slow
def test_three_processes_and_then_two_with_transformers():
    check_a_launch(3, "all")
    assert "from 3" in check_a_launch(2, "all")
    assert all(launch(2, "killed"))
    assert CheckpointStore(Path("killed/checkpoints")).steps() == [3]
    assert launch(2, "killed") == [0, 0]
    assert_same_run("killed", "unbroken on 2")


@pytest.mark.slow
def test_a_config_is_sharded_and_its_weights_predict_in_one_process():
    model = {"type": "mlp", "hidden": [300, 300], "dropout": 0}
    config = write_config(model=model, optimizer={"type": "sgd", "lr": 0.01}, seeds=2)
    answers = []
    for runs, more in {"whole": [], "cut": ["devices=2", "fsdp=true"]}.items():
        for words in (["train", config, *more], ["resume", "houses/base/seed0", "epochs=3"]):
            assert (done := cli(*words, "--runs", runs)).exit_code == 0, done.stderr
        predictor = stoker.load(f"{runs}/houses/base@2/seed0")
        answers.append(predictor.predict("houses.csv"))
    assert list(Path("cut").rglob("part-00001.safetensors"))
    assert_frame_equal(*answers, rtol=1e-4)


@pytest.mark.slow
def test_the_families_give_what_they_do_unsharded():
    from crystals import write_salts
    from tiny_text import reviews, save_checkpoint

    random = np.random.default_rng(0)
    np.savez("pairs.npz", image=random.normal(size=(40, 7)), text=random.normal(size=(40, 5)))
    images = random.integers(256, size=(30, 12, 12, 3), dtype=np.uint8)
    np.savez("photos.npz", images=images, labels=np.arange(30) % 3)
    reviews().to_csv("reviews.csv", index=False)
    houses().to_csv("houses.csv", index=False)
    write_salts()
    texts = {"train": "reviews.csv", "text": "text", "target": "topic"}
    text = {"task": "text", "data": texts, "model": str(save_checkpoint(Path("bert").absolute()))}
    table = {"task": "tabular", "data": {"train": "houses.csv", "target": "price"}}
    configs = {
        "text": text,
        "lora": text | {"lora": {"rank": 2}},
        "table": table,
        "image": {"task": "image", "data": {"train": "photos.npz"}, "sync_bn": True}
        | {"model": {"type": "cnn", "channels": [4, 5]}},
        "retrieval": {"task": "retrieval", "data": {"train": "pairs.npz"}}
        | {"model": {"type": "two_tower", "hidden": [16], "dim": 8}},
        "crystal": {"task": "crystal", "data": {"train": "salts.csv", "target": "stiffness"}}
        | {"model": {"width": 16, "layers": 2}},
    }
    quick = {"epochs": 2, "batch_size": 11, "optimizer": {"type": "sgd", "lr": 0.01}}
    for name, config in configs.items():
        data = {"data": config["data"] | {"valid": 0.25}}
        Path(f"{name}.yaml").write_text(json.dumps(config | data | quick))
    assert launch(2, "families") == [0, 0]
    for name in configs:
        whole, cut = (Path(runs, name, "base/seed0") for runs in ("whole", "cut"))
        assert record(cut)["auto"]["sharded"]
        assert_close(*(load_file(run / "model.safetensors") for run in (cut, whole)), name)
        assert_close(*(record(run)["metrics"] for run in (cut, whole)), name)


@pytest.mark.parametrize("ranks", [1, 2, 3, 5, 9])
def test_rows_are_dealt_as_torch_chunks_them(ranks):
    whole = torch.arange(14).view(7, 2)
    expected = [*whole.chunk(ranks), *[whole[:0]] * ranks]
    for pieces in ([whole], whole.split([3, 3, 1, 0])):
        for rank in range(ranks):
            assert torch.equal(own_rows(pieces, rank, ranks), expected[rank])


def test_a_model_that_is_built_in_files_has_the_same_weights():
    def build():
        torch.manual_seed(0)
        first = nn.Linear(300, 300)
        model = nn.Sequential(first, copy.deepcopy(first), nn.Linear(300, 300), nn.Linear(300, 300))
        model[3].weight = model[2].weight
        nn.init.orthogonal_(model[1].weight)
        model[0].weight = nn.Parameter(values := torch.zeros(300, 300))
        values.normal_()
        del values
        return model

    with paged_parameters():
        paged = build()
    torch.testing.assert_close(paged.state_dict(), build().state_dict(), rtol=0, atol=0)
    assert paged[3].weight is paged[2].weight
    assert not any(layer.weight.untyped_storage().resizable() for layer in paged)


def test_blocks_are_the_members_of_lists_unless_tied():
    model = shared.Tied()
    assert set(find_blocks(model)) == {*model.blocks, model.last[0]}
    assert set(find_blocks(nn.Sequential(model, nn.ReLU()))) == {*model.blocks, model.last[0]}
    model.blocks[0].wide.weight = model.blocks[1].wide.weight
    assert find_blocks(model, ["blocks.*"]) == [model.blocks[2]]
    with pytest.raises(stoker.ConfigError, match="list of modules"):
        find_blocks(model, ["blocks"])

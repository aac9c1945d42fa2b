"""Two nodes of one process, and one node of three, against one process and plain PyTorch."""

import contextlib
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from by_hand import by_hand
from stopping import assert_same_run
from support import ROOT, mlp, record

HERE = Path(__file__).parent
shared = SimpleNamespace(**runpy.run_path(str(HERE / "cases.py")))


def launch(folder, nodes, each):
    """Returns what each node wrote to stderr."""
    (loopback,) = (
        name
        for name, addresses in psutil.net_if_addrs().items()
        if any(address.address == "127.0.0.1" for address in addresses)
    )
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": loopback,
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]),
        "CUDA_VISIBLE_DEVICES": "",
    }
    with socket.create_server(("127.0.0.1", 0)) as meeting, contextlib.ExitStack() as cleanup:
        start = [sys.executable, HERE / "torchrun.py", meeting.fileno(), meeting.getsockname()[1]]
        words = [f"--nnodes={nodes}", f"--nproc-per-node={each}", HERE / "cases.py"]
        # Slow to look, so that the processes get to report a failure before torchrun ends them.
        words.insert(0, "--monitor-interval=2")
        agents = []
        for node in range(nodes):
            agent = subprocess.Popen(
                [*map(str, [*start, node, *words])],
                cwd=folder,
                env=environment,
                pass_fds=[meeting.fileno()],
                stderr=cleanup.enter_context((folder / f"node{node}.txt").open("w")),
            )
            cleanup.callback(agent.wait)
            cleanup.callback(agent.terminate)
            agents.append(agent)
        assert [agent.wait(timeout=600) for agent in agents] == [1] * nodes  # as the last case asks
    return [(folder / f"node{node}.txt").read_text() for node in range(nodes)]


@pytest.mark.parametrize(("nodes", "each"), [(2, 1), (1, 3)])
def test_a_launch(tmp_path, nodes, each):
    """One test, because a fixture would be launched again by each of pytest's own processes."""
    with pytest.raises(KeyboardInterrupt):
        shared.moved_between_machines(stop_at=3)
    errors = launch(tmp_path, nodes, each)
    assert Path("rank0.pt").exists(), errors[0]
    ranks = [torch.load(f"rank{rank}.pt") for rank in range(nodes * each)]

    check_against_one_process(ranks[0]["outcomes"])
    check_that_all_hold_one_model(ranks)
    check_that_a_checkpoint_opens_with_any_count()
    assert all(rank["sent"] == [0, 1] for rank in ranks)  # in the last micro-batch alone
    assert_same_run("broken/run", "unbroken/run")
    assert record("broken/run")["exact"]

    assert ranks[0]["printed"]["runs"][0]["status"] == "finished" and not ranks[1]["printed"]
    assert all(address.endswith("127.0.0.1") for rank in ranks for address in rank["addresses"])
    assert "process 1 failed" in errors[0] and "lost in process 1" in errors[0]
    assert record("failed")["status"] == "failed"


def check_against_one_process(outcomes):
    for name, expected in shared.outcomes().items():
        torch.testing.assert_close(
            outcomes[name], expected, rtol=1e-5, atol=2e-6, msg=lambda text, n=name: f"{n}: {text}"
        )
    truth = by_hand(mlp(), shared.TRAIN).state_dict()
    for name in ("plain", "pieces of 1", "pieces of 7"):
        torch.testing.assert_close(outcomes[name]["weights"], truth)
    assert outcomes["plain"]["valid"]["count"] == outcomes["stream"]["valid"]["count"] == 101


def check_that_all_hold_one_model(ranks):
    for other in ranks[1:]:
        for key in ("outcomes", "started apart"):
            torch.testing.assert_close(other[key], ranks[0][key], rtol=0, atol=0)
        assert not torch.equal(other["masks"][0], ranks[0]["masks"][0])


def check_that_a_checkpoint_opens_with_any_count():
    result, stopper = shared.moved_between_machines()
    assert stopper.starts == [8] and result.steps == 12 and not result.exact

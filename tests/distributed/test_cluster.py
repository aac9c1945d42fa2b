"""`cluster`, on a real Ray cluster of two nodes that never leaves 127.0.0.1."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from side_by_side import held, holding, products, wait_until
from support import STOKER, record, write_config

import stoker
from stoker.runs.folder import RunFolder

pytestmark = pytest.mark.slow

LOCAL = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # a node's address is 127.0.0.1, with no look-up
    "RAY_enable_metrics_collection": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),  # or Ray would write one into the home folder
    "RAY_health_check_period_ms": "500",
}


@pytest.fixture(scope="module")
def nodes():
    """The address, and the second node's own process."""
    with (
        pytest.MonkeyPatch.context() as patch,
        tempfile.TemporaryDirectory(prefix="ray") as folder,  # short, for its sockets
    ):
        for name, value in (LOCAL | {"RAY_TMPDIR": folder}).items():
            patch.setenv(name, value)
        words = [sys.executable, Path(__file__).with_name("ray_nodes.py"), f"{folder}/ray"]
        with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cluster:
            address, node = cluster.stdout.readline().decode().split()
            for process in psutil.Process(cluster.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    for each in process.net_connections():
                        assert each.laddr.ip.endswith("127.0.0.1"), process.cmdline()
            yield address, psutil.Process(int(node))
            cluster.communicate()


def train(config, *words, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*STOKER, "train", config, "--json", *words], **pipes, **options)


def results_of(output):
    runs = (RunFolder(Path(run["directory"])) for run in json.loads(output)["runs"])
    return [stoker.Result.of(run, run.read()) for run in runs]


def test_a_runs_folder_that_the_nodes_do_not_see_is_named(nodes):
    Path("private").mkdir()
    own = os.open("private", os.O_RDONLY)  # by this number, only the command has it
    os.dup2(own, 987)
    words = (f"cluster={nodes[0]}", "--runs", "/proc/self/fd/987")
    with train(write_config(), *words, pass_fds=[987]) as command:
        os.close(own), os.close(987)
        errors = command.communicate()[1]
    assert command.returncode == 1 and "does not see the runs folder /proc/self/fd/987" in errors
    assert [path.name for path in Path("private").rglob("*")] == ["houses"]


def test_an_address_at_which_nothing_listens_is_named(nodes):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(stoker.ConfigError, match=r"no Ray cluster answers at 127\.0\.0\.1"):
            stoker.train(write_config(cluster=f"127.0.0.1:{closed.getsockname()[1]}"))


def test_a_killed_nodes_run_goes_on_elsewhere_to_the_unbroken_bytes(nodes, monkeypatch):
    address, node = nodes
    config = write_config(seeds=3, **holding())
    unbroken = stoker.train(config, runs="unbroken")
    for file in Path().glob("at-*"):
        file.unlink()
    Path("hold").touch()
    monkeypatch.setenv("RAY_ADDRESS", address)
    with train(config, "cluster=ray") as command:
        try:
            workers = {name: psutil.Process(held(name)) for name in ("seed0", "seed1")}
            (lost,) = [name for name, worker in workers.items() if node in worker.parents()]
            for process in [node, *node.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            Path("hold").unlink()
            output, errors = command.communicate(timeout=240)
        finally:
            command.kill()
    assert command.returncode == 0, errors
    assert products(results := results_of(output)) == products(unbroken)
    assert f"The worker for base/{lost} was lost" in errors
    assert "Continuing from step 4" in Path("runs/houses/base", lost, "log.txt").read_text()
    assert command.pid not in [record(result.directory)["owner"]["pid"] for result in results]
    wait_until(lambda: not any(worker.is_running() for worker in workers.values()))

"""Systems with no fork, no SIGUSR1 or no /proc, and file systems that refuse things."""

import errno
import multiprocessing
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from by_hand import fit
from support import mlp, record, regression

from stoker.distributed import follower, workers
from stoker.distributed.children import inherited_variables
from stoker.distributed.world import World
from stoker.errors import StorageError
from stoker.experiment import hardware, resolve
from stoker.io.files import write_text, writing

UNGUARDED = """
import multiprocessing, pathlib
multiprocessing.set_start_method("{method}", force=True)
import stoker, torch
from PIL import Image
from stoker.experiment import resolve
resolve._cores = lambda world: 4
with open("starts", "a") as starts:
    starts.write("x")

class Own:
    transform = None
    def __len__(self):
        return 400
    def __getitem__(self, index):
        return self.transform(torch.ones(4)), 1.0

data = Own()
data.transform = lambda x: 2 * x
stoker.Trainer(torch.nn.Sequential(
    torch.nn.Unflatten(1, (1, 4)), torch.nn.Conv1d(1, 1, 4), torch.nn.Flatten()
), steps=2, device="cpu", directory="own").fit(data)

class Grid(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cells = torch.nn.Conv2d(3, 5, 16, 16)
    def forward(self, images, labels=None):
        cells = self.cells(images).flatten(2).transpose(1, 2)
        found = dict(pred_boxes=cells[..., :4].sigmoid(), logits=cells[..., 4:])
        return found if labels is None else found | dict(loss=cells.square().mean())

pathlib.Path("scenes").mkdir()
for n in range(200):
    Image.new("RGB", (32, 32), (n, 0, 0)).save(f"scenes/{{n}}.png")
    pathlib.Path(f"scenes/{{n}}.txt").write_text("0 0.5 0.5 0.5 0.5")
config = dict(task="detection", data=dict(train="scenes", size=32, valid=None), model=Grid)
print(stoker.train(config | dict(steps=2, device="cpu"))[0].directory)
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_script_needs_no_guard(method):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this system has no {method}")
    Path("script.py").write_text(UNGUARDED.format(method=method))
    done = subprocess.run(
        [sys.executable, "script.py"], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    assert Path("starts").read_text() == "x"
    assert record("own")["auto"]["workers"] == 0
    assert record(done.stdout.strip())["auto"]["workers"] == 1


@pytest.mark.parametrize(("method", "workers"), [("fork", 2), ("spawn", 0)])
def test_your_own_data_set_gets_workers_where_they_are_forked(monkeypatch, method, workers):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: method)
    assert resolve._workers([0] * 500, torch.device("cpu"), World(cores=8)) == workers


def test_a_run_needs_no_sigusr1_no_proc_and_no_affinity(monkeypatch):
    monkeypatch.delattr(signal, "SIGUSR1", raising=False)
    monkeypatch.delattr("psutil.Process.cpu_affinity", raising=False)
    monkeypatch.setattr(hardware, "Path", lambda path: Path("missing"))
    assert fit(mlp(), regression(), directory="run").status == "finished"


def test_a_follower_needs_no_sigusr1(monkeypatch):
    monkeypatch.delattr(signal, "SIGUSR1", raising=False)
    ignored = {}
    monkeypatch.setattr(signal, "signal", ignored.__setitem__)
    monkeypatch.setattr(follower, "end_with_parent", lambda tidy_up: None)
    monkeypatch.setattr(follower, "follow", lambda *place: sys.exit())
    with pytest.raises(SystemExit):
        follower.main("meeting", "1", "2")
    assert ignored == dict.fromkeys([signal.SIGINT, signal.SIGTERM], signal.SIG_IGN)


def test_a_child_is_asked_to_stop_with_no_signal_sent(monkeypatch):
    Path("child.py").write_text(
        "import time\n"
        "from stoker.engine.signals import StopSignals\n"
        "from stoker.experiment.worker import _Channel\n"
        "channel = _Channel()\n"
        "with StopSignals() as signals:\n"
        "    channel.send('ready')\n"
        "    while not signals.received:\n"
        "        time.sleep(0.01)\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(workers, "_PROGRAM", "child")
    child = workers.Child(inherited_variables())
    try:
        assert child.receive()
        child.send(int(signal.SIGTERM))
        assert child._process.wait(300) == 128 + signal.SIGTERM
    finally:
        child.end()


def refusing(monkeypatch, number, kind):
    def fsync(descriptor):
        if kind(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)


@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOTSUP])
def test_a_folder_that_cannot_be_synced_holds_a_run(monkeypatch, number):
    refusing(monkeypatch, number, stat.S_ISDIR)
    assert fit(mlp(), regression(), directory="run").status == "finished"
    assert list(Path("run/checkpoints").iterdir())


def test_a_sync_that_fails_is_still_an_error(monkeypatch):
    refusing(monkeypatch, errno.EIO, stat.S_ISDIR)
    with pytest.raises(StorageError, match="Check the disk"):
        fit(mlp(), regression(), directory="run")
    refusing(monkeypatch, errno.EINVAL, stat.S_ISREG)
    with pytest.raises(StorageError, match="file system"):
        write_text(Path("file"), "")


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (OSError(errno.ENOSPC, "full"), "Free some space, then"),
        (OSError(f"I/O error: No space left (os error {errno.ENOSPC})"), "Free some space, then"),
        (OSError(errno.EACCES, "denied"), "permissions"),
        (OSError(errno.EROFS, "no"), "read-only"),
        (OSError(errno.EMFILE, "no"), "open files"),
        (OSError(errno.ENOTDIR, "no"), "Check the path"),
        (OSError(errno.ESTALE, "no"), "connection"),
    ],
)
def test_the_advice_fits_the_error(error, advice):
    with pytest.raises(StorageError, match=advice), writing(Path("file")):
        raise error

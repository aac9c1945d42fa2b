"""Forks a process for each line that it reads. Each trains the same run, as a machine would.

A line is JSON: `home` is the machine's disk, and `name` the run's folder or URL. With `kill`, the
machine dies so many seconds after its first step. With `hold`, it waits there for that file.
"""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
from torch import nn

import stoker


class Fate(stoker.Callback):
    def __init__(self, order):
        self.order, self.has_begun = order, False

    def on_step(self, event):
        if not self.has_begun:
            self.has_begun = True
            Path(self.order["home"], "began").write_text(str(event.step - 1))
            if "kill" in self.order:
                threading.Timer(self.order["kill"], os.kill, [os.getpid(), signal.SIGKILL]).start()
            while "hold" in self.order and not Path(self.order["hold"]).exists():
                time.sleep(0.02)
        if "kill" in self.order:
            time.sleep(0.1)


def train(order):
    home = Path(order["home"])
    home.mkdir()
    os.environ.update(STOKER_CACHE=str(home / "cache"), XDG_STATE_HOME=str(home / "state"))
    os.environ["STOKER_LEASE"] = str(order.get("lease", 1))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Tanh(), nn.Linear(8, 1))
    inputs = torch.randn(80, 4)
    settings = {"epochs": order["epochs"], "batch_size": 16, "ema": 0.9, "verbose": 0}
    every = {"every": "1 steps" if "kill" in order else "20 steps"}
    trainer = stoker.Trainer(
        model, directory=order["name"], callbacks=[Fate(order)], checkpoint=every, **settings
    )
    try:
        result = trainer.fit((inputs, inputs.sum(1).sin()), 0.2)
        told = {"directory": str(result.directory), "reused": result.reused}
    except OSError as error:
        told = {"error": str(error)}
    (home / "told").write_text(json.dumps(told))


if __name__ == "__main__":
    train({"home": "warm", "name": "warm/run", "epochs": 1})  # for all that is imported late
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if pid := os.fork():
            print(pid, flush=True)
            continue
        try:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            train(json.loads(line))
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(0)

"""For the tests of `jobs` and `cluster`."""

import time
from pathlib import Path

from support import record

# It only observes, so a run with it is the run without it.
_HOLDING = '''
import os
import time
from pathlib import Path


class Hold:
    """At step 5, leaves its process's id in a file, and waits while the file `hold` exists."""

    def on_step(self, event):
        if event.step == 5:
            Path(f"draft-{os.getpid()}").write_text(str(os.getpid()))
            Path(f"draft-{os.getpid()}").replace(f"at-{event.directory.name}")
            while Path("hold").exists():
                time.sleep(0.01)
'''


def holding():
    """Of runs that wait at step 5, just after a checkpoint. `micro_batch` keeps them unstacked."""
    Path("holding.py").write_text(_HOLDING)
    model = {"type": "mlp", "hidden": [8], "dropout": 0.2}
    saving = {"checkpoint": {"every": "4 steps"}, "callbacks": ["holding.py:Hold"]}
    return saving | {"model": model, "epochs": 4, "micro_batch": 16}


def held(member):
    """The id of the process that trains it, once that is waiting."""
    wait_until(Path(f"at-{member}").exists)
    return int(Path(f"at-{member}").read_text())


def wait_until(condition, patience=90):
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def products(results):
    """Each run's name, and the bytes of all that it made that has no time in it."""
    names = ("config.yaml", "model.safetensors", "inputs.json", "predictions/*", "../oof.csv")
    return [
        (
            run.parts[1:],
            {file.name: file.read_bytes() for name in names for file in run.glob(name)},
            {key: record(run)[key] for key in ("identity", "auto", "hardware", "metrics", "exact")},
        )
        for run in (result.directory for result in results)
    ]


def owners(results):
    return [record(result.directory)["owner"]["pid"] for result in results]

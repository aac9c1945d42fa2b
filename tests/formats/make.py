"""Makes the sample run of the present format: `PYTHONPATH=tests python tests/formats/make.py`.

Run it once, when the format's number goes up. Older samples stay as they are.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

from support import houses

import stoker
from stoker.runs.folder import FORMAT, RunFolder
from stoker.state.store import CheckpointStore

HERE = Path(__file__).resolve().parent
LOSS = "def loss(output, target):\n    return (output - target).square().mean()\n"
CONFIG = {
    "task": "tabular",
    "data": {"train": "houses.csv", "target": "price", "id": "id", "valid": 0.2, "test": 0.2},
    "model": {"type": "mlp", "hidden": [16, 16], "dropout": 0.1},
    "freeze": {"params": ["3"]},
    "loss": "own.py:loss",
    "optimizer": {"type": "adamw", "lr": 0.03},
    "schedule": {"type": "plateau", "patience": "1 epoch"},
    "early_stopping": {"patience": "9 epochs"},
    "ema": 0.5,
    "epochs": 3,
    "batch_size": 8,
    "checkpoint": {"every": "5 steps"},
}


def make(sample):
    table = houses(40).drop(columns=["band", "street"])
    table.to_csv("houses.csv", index=False)
    Path("own.py").write_text(LOSS)
    sample.mkdir()
    rely_on = CheckpointStore.rely_on

    def keep_frozen(store, files):  # which only an unfinished run has
        shutil.copy(*store.frozen.files(), sample)
        rely_on(store, files)

    with (
        mock.patch("stoker.state.frozen._FEWEST", 1),  # so that the sample can be small
        mock.patch.object(CheckpointStore, "rely_on", keep_frozen),
    ):
        run = stoker.train(CONFIG)[0].directory
    shutil.copytree(run, sample / "run", ignore=shutil.ignore_patterns(".*"))
    shutil.copy("houses.csv", sample)
    stoker.load(run).predict(table).round(2).to_csv(sample / "expected.csv", index=False)

    # As though it had been trained in /project/run, by nobody in particular.
    for file in (sample / "run" / name for name in ("config.yaml", "run.json", "log.txt")):
        text = file.read_text().replace(str(run), "run").replace(str(Path.cwd()), "/project")
        if file.name == "run.json":
            owner = {"pid": 1, "host": "a-host", "user": "someone"}
            anew = {"owner": owner, "checksums": RunFolder(file.parent).checksums(finished=True)}
            text = json.dumps(json.loads(text) | anew, indent=2) + "\n"
        file.write_text(text)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as project:
        os.chdir(project)
        os.environ["XDG_STATE_HOME"] = project
        make(HERE / str(FORMAT))

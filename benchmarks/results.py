"""Times `stoker list`, `compare` and `report` as whole processes, over copies of one real run.

python -m benchmarks.results
"""

import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np
import pandas as pd

import stoker

_SEEDS = 5
_REPEATS = 5
_FEW, _MANY = 100, 1000
_COMMANDS = [
    (_MANY, ["list"]),
    (_MANY, ["compare"]),
    (_MANY, ["compare", "lr=*", "--baseline", "lr=0", "--epoch", "last"]),
    (_FEW, ["report", "--baseline", "lr=0"]),
]


def _train(folder: Path) -> Path:
    """100 epochs, so the log has 200 rows, and 4,000 test rows."""
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.normal(size=(8000, 8))).add_prefix("x")
    table.assign(y=np.sin(table.sum(axis=1))).to_csv(folder / "table.csv", index=False)
    config = {
        "task": "tabular",
        "data": {"train": str(folder / "table.csv"), "target": "y", "test": 0.5},
        "model": {"type": "mlp", "hidden": [32]},
        "epochs": 100,
        "batch_size": 1024,
    }
    (result,) = stoker.train(config, runs=folder / "original")
    assert result.directory is not None
    return result.directory


def multiply(run: Path, root: Path, count: int) -> None:
    noise, names = random.Random(0), [f"seed{seed}" for seed in range(_SEEDS)]
    for number in range(count):
        setting, seed = divmod(number, _SEEDS)
        copy = root / "sweep" / f"lr={setting}" / names[seed]
        shutil.copytree(run, copy, copy_function=lambda old, new: Path(new).hardlink_to(old))
        record = json.loads((run / "run.json").read_text())
        record |= {"member": names[seed], "planned": names, "best_step": record["steps"] - 4}
        record["identity"] |= {"optimizer.lr": str(setting), "seed": str(seed)}
        for scores in record["metrics"].values():
            scores |= {name: value * noise.gauss(1, 0.02) for name, value in scores.items()}
        (copy / "run.json").unlink()
        (copy / "run.json").write_text(json.dumps(record, indent=2))


def _run(words: list[str], folder: Path, *flags: str) -> tuple[float, str]:
    command, started = [sys.executable, *flags, "-m", "stoker", *words], time.perf_counter()
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    return time.perf_counter() - started, done.stderr


@click.command()
def main() -> None:
    """Prints the median of five, and whether torch was imported."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run = _train(folder)
        for count in (_FEW, _MANY):
            multiply(run, folder / str(count) / "runs", count)
        for count, words in _COMMANDS:
            place = folder / str(count)
            imports = _run(words, place, "-X", "importtime")[1].splitlines()
            torch = "with" if any(line.endswith(" torch") for line in imports) else "without"
            seconds = np.median([_run(words, place)[0] for _ in range(_REPEATS)])
            click.echo(f"{seconds:5.2f} s  {count:5,} runs, {torch} torch:  {' '.join(words)}")


if __name__ == "__main__":
    main()

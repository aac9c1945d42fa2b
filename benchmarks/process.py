"""A small `stoker train` against the same job as a Lightning script, each as a whole process.

python -m benchmarks.process
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import click
import pandas as pd

from benchmarks import lightning_script
from benchmarks.workloads import regression


@click.command(context_settings={"show_default": True})
@click.option("--rows", default=2000, type=click.IntRange(100))
@click.option("--epochs", default=10, type=click.IntRange(1))
@click.option("--repeats", default=3, type=click.IntRange(1), help="The best counts.")
def main(rows: int, epochs: int, repeats: int) -> None:
    """Both read a CSV, validate after each epoch, log, and save the best weights."""
    config = {
        "task": "tabular",
        "data": {"train": "table.csv", "target": "y", "valid": 0.1},
        "model": {"type": "mlp", "hidden": [128, 128], "dropout": 0},
        "epochs": epochs,
        "batch_size": 128,
        "device": "cpu",
    }
    commands = {
        "stoker": ["-m", "stoker", "train", "table.yaml", "--restart"],
        "lightning": [lightning_script.__file__, "table.csv", str(epochs)],
    }
    best = dict.fromkeys(commands, float("inf"))
    with tempfile.TemporaryDirectory() as name:
        folder, (x, y) = Path(name), regression(rows, 16)
        table = pd.DataFrame(x.numpy()).add_prefix("x").assign(y=y[:, 0].numpy())
        table.to_csv(folder / "table.csv", index=False)
        (folder / "table.yaml").write_text(json.dumps(config))
        for _ in range(repeats):
            for contender, words in commands.items():
                started = perf_counter()
                subprocess.run(
                    [sys.executable, *words], cwd=folder, check=True, capture_output=True
                )
                best[contender] = min(best[contender], perf_counter() - started)
    for contender, seconds in best.items():
        click.echo(f"{contender:<10} {seconds:5.2f} s  {seconds / best['stoker']:.2f}×")


if __name__ == "__main__":
    main()

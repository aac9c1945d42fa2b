"""Matbench's tasks on formulas, from the config that `stoker init` writes plus `loss: mae`."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np

import stoker

_FOLDS = {"steels": "{count: 5, seed: 18012019}", "gaps": "{column: fold}"}


@click.command()
@click.argument("task", type=click.Choice([*_FOLDS]))
@click.argument("table", type=click.Path(exists=True, dir_okay=False, resolve_path=True))
@click.argument("overrides", nargs=-1)
def main(task: str, table: str, overrides: tuple[str, ...]) -> None:
    """The mean absolute error over the five folds.

    TABLE has the columns `formula` and `target`: in Matbench's order for the steels, and with
    Matbench's `fold` for the band gaps.
    """
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "formulas.yaml")
        init = [sys.executable, "-m", "stoker", "init", "tabular", table, "-o", config]
        subprocess.run(init, check=True, capture_output=True)
        start = time.perf_counter()
        settings = ["loss=mae", f"folds={_FOLDS[task]}", *overrides]
        results = stoker.train(config, settings, runs=Path(folder, "runs"), verbose=0)
    seconds = time.perf_counter() - start
    for split in ("valid", "test"):
        errors = [result.metrics[split]["mae"] for result in results if split in result.metrics]
        if errors:
            click.echo(f"{split} MAE {np.mean(errors):.4g} ± {np.std(errors, ddof=1):.2g}")
    click.echo(f"{len(results)} runs in {seconds:.1f} s")


if __name__ == "__main__":
    main()

"""The crystal task on Matbench's five folds."""

import statistics
import tempfile
import time
from pathlib import Path

import click

import stoker

_FOLDS = {"count": 5, "seed": 18012019}  # Matbench's own, for regression


@click.command()
@click.argument("data", type=click.Path(exists=True, dir_okay=False, resolve_path=True))
@click.argument("overrides", nargs=-1)
def main(data: str, overrides: tuple[str, ...]) -> None:
    """The test MAE on DATA, such as matbench_phonons.json.gz, with the default settings."""
    config = {"task": "crystal", "name": "matbench", "data": {"train": data}, "folds": _FOLDS}
    wall, cpu = time.perf_counter(), time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        results = stoker.train(config, list(overrides), runs=Path(folder), verbose=0)
        errors = [result.metrics["test"]["mae"] for result in results]
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    click.echo(f"MAE {statistics.fmean(errors):.2f} ({', '.join(f'{e:.1f}' for e in errors)})")
    click.echo(f"{wall / len(errors):.0f} s a fold, and {cpu / len(errors):.0f} s of CPU time")


if __name__ == "__main__":
    main()

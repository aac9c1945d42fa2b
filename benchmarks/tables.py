"""The tabular task through the command: scores on real tables, and peak memory on a large one."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click

_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)
_BLOCK_ROWS = 250_000


@click.group(context_settings={"show_default": True})
def main() -> None:
    """Each figure comes from `stoker train` in a process of its own, with the default settings."""


@main.command()
@click.argument("housing", type=_FILE)
def california(housing: Path) -> None:
    """The test RMSE on every fifth row of Géron's housing.csv."""
    header, *rows = housing.read_text().splitlines(keepends=True)
    with tempfile.TemporaryDirectory() as folder:
        train, test = Path(folder, "train.csv"), Path(folder, "test.csv")
        train.write_text("".join([header, *(row for n, row in enumerate(rows) if n % 5)]))
        test.write_text("".join([header, *rows[::5]]))
        _score({"train": str(train), "test": str(test), "target": "median_house_value"}, "rmse")


@main.command()
@click.argument("train", type=_FILE)
@click.argument("test", type=_FILE)
def adult(train: Path, test: Path) -> None:
    """The test accuracy on UCI's two files, which have no header."""
    labels = {"<=50K.": "<=50K", ">50K.": ">50K"}
    data = {"train": str(train), "test": str(test), "header": False, "labels": labels}
    _score(data | {"target": "14"}, "accuracy")


@main.command()
@click.option("--rows", default=5_000_000)
@click.option("--columns", default=10, help="Inputs, besides the target.")
@click.option("--suffix", default="csv", type=click.Choice(["csv", "parquet"]))
@click.option("--steps", type=int, help="Cuts the training short. All else is still done.")
def memory(rows: int, columns: int, suffix: str, steps: int | None) -> None:
    """The peak resident memory of a run, less what a process holds once it imports torch."""
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, f"large.{suffix}")
        # A child starts with its parent's peak, so this process must stay small.
        writer = multiprocessing.Process(target=_write_table, args=(table, rows, columns))
        writer.start()
        writer.join()
        _, seconds, peak = _train({"train": str(table), "target": "y"}, steps=steps)
    bare = int(_run("-c", "import psutil, torch; print(psutil.Process().memory_info().rss)")[0])
    values = rows * (columns + 1) * 4
    click.echo(
        f"peak {peak / 1e6:,.0f} MB, torch alone {bare / 1e6:,.0f} MB, float32 values "
        f"{values / 1e6:,.0f} MB: {(peak - bare) / values:.2f} times, in {seconds:.0f} s"
    )


def _write_table(path: Path, rows: int, columns: int) -> None:
    import numpy as np
    import pyarrow as pa
    from pyarrow import csv, parquet

    random = np.random.default_rng(0)
    schema = pa.schema((name, pa.float32()) for name in [*(f"x{n}" for n in range(columns)), "y"])
    kind = csv.CSVWriter if path.suffix == ".csv" else parquet.ParquetWriter
    with kind(path, schema) as writer:
        for start in range(0, rows, _BLOCK_ROWS):
            inputs = random.standard_normal((columns, min(_BLOCK_ROWS, rows - start)), np.float32)
            writer.write_table(pa.table([*inputs, np.sin(inputs[0]) + inputs[-1]], schema=schema))


def _score(data: dict[str, Any], metric: str) -> None:
    run, seconds, _ = _train(data)
    click.echo(f"test {metric} {run['metrics']['test'][metric]:,.5g}, in {seconds:.1f} s")


def _train(data: dict[str, Any], **settings: Any) -> tuple[Any, float, int]:
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "table.yaml")
        config.write_text(json.dumps({"task": "tabular", "data": data} | settings))
        output, seconds, peak = _run("-m", "stoker", "train", config, "--json", "--runs", folder)
    return json.loads(output)["runs"][0], seconds, peak


def _run(*arguments: str | Path) -> tuple[bytes, float, int]:
    """Python's output, its seconds and its peak resident bytes."""
    started = time.monotonic()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as child:
        assert child.stdout is not None
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise click.ClickException("the run failed")
    unit = 1 if sys.platform == "darwin" else 1024
    return output, time.monotonic() - started, usage.ru_maxrss * unit


if __name__ == "__main__":
    main()

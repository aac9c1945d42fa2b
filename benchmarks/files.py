"""How long a table takes to prepare and to predict from, in each way of saving it."""

import gzip
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd

import stoker
from stoker.experiment.build import prepare_data
from stoker.experiment.plan import resolve

_SAVED: dict[str, Callable[[bytes], bytes]] = {
    "plain.csv": lambda text: text,
    "packed.csv.gz": lambda text: gzip.compress(text, 1),
    "utf-16.txt": lambda text: text.replace(b",", b"\t").decode().encode("utf-16"),
    "decimal-commas.csv": lambda text: text.replace(b",", b";").replace(b".", b","),
}


@click.command(context_settings={"show_default": True})
@click.option("--rows", default=1_000_000)
def main(rows: int) -> None:
    """Nine number columns, a category and a target. Prediction includes a small model."""
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.standard_normal((10_000, 9)).round(5)).add_prefix("x")
    table = table.assign(town=random.choice(["north", "south"], len(table)), y=table.sum(axis=1))
    header, body = table.round(5).to_csv(index=False).encode().split(b"\n", 1)
    with tempfile.TemporaryDirectory() as folder:
        data = {"train": table, "target": "y"}
        model = {"type": "mlp", "hidden": [16]}
        config = {"task": "tabular", "data": data, "model": model, "epochs": 1}
        trained = stoker.load(stoker.train(config, runs=Path(folder, "runs"))[0].directory)
        cases = [
            ("plain.csv", rows // 4),
            *((name, rows) for name in _SAVED),
            ("plain.csv", 2 * rows),
        ]
        for name, count in cases:
            path = Path(folder, name)
            path.write_bytes(_SAVED[name](header + b"\n" + body * (count // len(table))))
            preparing = _seconds(prepare_data, resolve(config, {"data": {"train": str(path)}}))
            predicting = _seconds(trained.predict, path)
            times = f"prepare {preparing:.2f} s, predict {predicting:.2f} s"
            click.echo(f"{name:<20}{count:>10,} rows: {times}")


def _seconds(function: Callable[[Any], Any], argument: Any) -> float:
    started = time.perf_counter()
    function(argument)
    return time.perf_counter() - started


if __name__ == "__main__":
    main()

"""The tabular task: scores and time beside CatBoost on real tables, and memory on a large one."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import click

_BLOCK_ROWS = 250_000


@dataclass(frozen=True)
class _Table:
    name: str
    path: str
    target: str
    kind: str
    drop: tuple[str, ...] = ()
    """Names, ids and other targets, which neither is given."""
    header: int | None = 0

    @property
    def has_classes(self) -> bool:
        return self.kind != "regression"

    def read(self) -> Any:
        import pandas as pd

        frame = pd.read_csv(self.path, header=self.header, skipinitialspace=True, na_values="?")
        frame = frame.rename(columns=str).drop(columns=list(self.drop))
        if self.has_classes:  # numbered, so that both order their probabilities alike
            frame[self.target] = pd.factorize(frame[self.target], sort=True)[0]
        return frame

    def score(self, truth: Any, predicted: Any) -> float:
        from sklearn.metrics import log_loss, root_mean_squared_error

        return float((log_loss if self.has_classes else root_mean_squared_error)(truth, predicted))


_OTHER_TABLES = (
    _Table("california", "california_housing/housing.csv", "median_house_value", "regression"),
    _Table("adult", "adult/adult-train.csv", "14", "classification", header=None),
    _Table("concrete", "concrete/concrete.csv", "strength", "regression"),
    _Table(
        *("steel_strength", "steel_strength/steel_strength.csv", "yield strength", "regression"),
        drop=("formula", "tensile strength", "elongation"),
    ),
    _Table(
        *("titanic", "titanic/train.csv", "Survived", "classification"),
        drop=("PassengerId", "Name", "Ticket", "Cabin"),
    ),
    _Table(
        *("telco_churn", "telco_churn/Telco-Customer-Churn.csv", "Churn", "classification"),
        drop=("customerID",),
    ),
)


@click.group(context_settings={"show_default": True})
def main() -> None:
    """Each figure is that of Stoker's default settings."""


@main.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("settings", nargs=-1)
@click.option("--splits", default=3, help="Of each table, each with a quarter as test rows.")
@click.option("--only", multiple=True, help="A table's name.")
def catboost(folder: Path, settings: tuple[str, ...], splits: int, only: tuple[str, ...]) -> None:
    """Test RMSE or log loss, and seconds to fit and predict, beside those of default CatBoost.

    FOLDER holds `suite/index.json`, which lists a `name`, `target` and `kind` for each CSV file
    beside it, and any of the folders in `_OTHER_TABLES`. Both get the same frames, in this process.
    SETTINGS, as `key=value`, change Stoker's defaults.
    """
    import numpy as np
    from sklearn.model_selection import train_test_split

    rivals, ratios, totals = (partial(_stoker, settings=settings), _catboost), [], np.zeros(2)
    click.echo(f"{'':18}{'rows':>7}{'Stoker':>11}{'CatBoost':>11}{'ratio':>7}{'seconds':>15}")
    for table in _tables(folder):
        if only and table.name not in only:
            continue
        frame = table.read()
        classes = frame[table.target] if table.has_classes else None
        scores, seconds = np.zeros(2), np.zeros(2)
        for seed in range(splits):
            train, test = train_test_split(frame, random_state=seed, stratify=classes)
            for place, rival in enumerate(rivals):
                started = time.perf_counter()
                predicted = rival(table, train, test.drop(columns=table.target))
                seconds[place] += time.perf_counter() - started
                scores[place] += table.score(test[table.target], predicted) / splits
        ratios.append(scores[0] / scores[1])
        totals += seconds
        click.echo(
            f"{table.name:18}{len(frame):7,}{scores[0]:11.5g}{scores[1]:11.5g}{ratios[-1]:7.3f}"
            f"{seconds[0]:8.1f}{seconds[1]:7.1f}"
        )
    click.echo(
        f"Stoker is better on {sum(ratio < 1 for ratio in ratios)} of {len(ratios)} tables, its "
        f"worst ratio is {max(ratios):.3f}, and it took {totals[0]:.0f} s to {totals[1]:.0f} s."
    )


def _tables(folder: Path) -> list[_Table]:
    suite = [
        _Table(each["name"], f"suite/{each['name']}.csv", each["target"], each["kind"])
        for each in json.loads((folder / "suite/index.json").read_text())
    ]
    tables = [replace(each, path=str(folder / each.path)) for each in (*suite, *_OTHER_TABLES)]
    return [each for each in tables if Path(each.path).exists()]


def _stoker(table: _Table, train: Any, inputs: Any, settings: tuple[str, ...]) -> Any:
    import stoker

    kind = "regression"
    if table.has_classes:
        kind = "binary" if train[table.target].nunique() == 2 else "multiclass"
    config = {"task": "tabular", "data": {"train": train, "target": table.target, "kind": kind}}
    with tempfile.TemporaryDirectory() as folder:
        (result,) = stoker.train(config, list(settings), runs=folder, verbose=0)
        predicted = stoker.load(result.directory).predict(inputs)
    return predicted.filter(like="probability_") if table.has_classes else predicted["prediction"]


def _catboost(table: _Table, train: Any, inputs: Any) -> Any:
    from catboost import CatBoostClassifier, CatBoostRegressor

    words = list(inputs.select_dtypes(exclude=["number", "bool"]))
    filled = dict.fromkeys(words, "?")  # it takes no gap among categories
    kind = CatBoostClassifier if table.has_classes else CatBoostRegressor
    model = kind(cat_features=words, verbose=0, allow_writing_files=False)
    model.fit(train[list(inputs)].fillna(filled), train[table.target])
    return (model.predict_proba if table.has_classes else model.predict)(inputs.fillna(filled))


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

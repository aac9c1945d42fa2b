"""How often intervals hold the truth: overall, and in each third of the test rows by width."""

import tempfile
from pathlib import Path

import click
import numpy as np
import pandas as pd

import stoker


@click.command(context_settings={"show_default": True})
@click.argument("tables", nargs=-1, required=True, metavar="FILE:TARGET…")
@click.option("--level", default=0.9)
@click.option("--splits", default=3, help="Each holds out another fifth of the rows, up to 5.")
@click.option("--set", "overrides", multiple=True, help="An override, such as seeds=3.")
def main(tables: tuple[str, ...], level: float, splits: int, overrides: tuple[str, ...]) -> None:
    """Trains with the default settings. No run sees its test rows, not even to check its bounds.

    The interval score is the width plus 2 / (1 - level) times any miss, so lower is better. It is
    given as a share of that of one width for all rows, fitted to the test rows themselves.
    """
    click.echo(
        f"{'table':<20}{'rows':>8}{'covered':>9}  by third of width     widest/narrowest  score"
    )
    for table in tables:
        path, _, target = table.rpartition(":")
        frame = pd.read_csv(path)
        fifths = np.random.default_rng(0).permutation(len(frame)) % 5
        rows = pd.concat(
            _bounds(frame[fifths != n], frame[fifths == n], target, level, overrides)
            for n in range(splits)
        )
        covered = rows["truth"].between(rows["lower"], rows["upper"])
        thirds = "  ".join(f"{share:.1%}" for share in covered.groupby(rows["third"]).mean())
        widths = (rows["upper"] - rows["lower"]).groupby(rows["third"]).mean()
        reach = (rows["truth"] - rows["prediction"]).abs().quantile(level)
        even = rows.assign(lower=rows["prediction"] - reach, upper=rows["prediction"] + reach)
        click.echo(
            f"{Path(path).stem:<20}{len(rows):>8,}{covered.mean():>9.1%}  {thirds}"
            f"{widths[2] / widths[0]:>19.1f}{_score(rows, level) / _score(even, level):>7.2f}"
        )


def _bounds(
    train: pd.DataFrame, test: pd.DataFrame, target: str, level: float, overrides: tuple[str, ...]
) -> pd.DataFrame:
    with tempfile.TemporaryDirectory() as folder:
        train.to_csv(file := Path(folder, "train.csv"), index=False)
        data = {"train": str(file), "target": target, "kind": "regression"}
        results = stoker.train({"task": "tabular", "data": data}, overrides, runs=folder, verbose=0)
        rows = stoker.load(results[0].directory.parent).predict(test, interval=level)
    ranks = (rows["upper"] - rows["lower"]).rank(method="first") - 1
    return rows.assign(truth=test[target], third=(3 * ranks // len(rows)).astype(int))


def _score(rows: pd.DataFrame, level: float) -> float:
    misses = (rows["truth"] - rows["truth"].clip(rows["lower"], rows["upper"])).abs()
    return (rows["upper"] - rows["lower"] + 2 / (1 - level) * misses).mean()


if __name__ == "__main__":
    main()

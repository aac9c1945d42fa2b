"""What `--best`, `--ensemble` and `stoker refit` give after one sweep, on rows new to them."""

import tempfile
from pathlib import Path

import click
import pandas as pd

import stoker

_SWEEP = {
    "draws": 16,
    "optimizer.lr": {"min": 1e-3, "max": 3e-2, "log": True},
    "model.dropout": {"min": 0.0, "max": 0.3},
}


@click.command(context_settings={"show_default": True})
@click.argument("table", type=click.Path(exists=True, dir_okay=False))
@click.argument("target")
@click.option("--rows", default=2000, help="To train and validate on. The rest are tested.")
@click.option("--repeats", default=24)
def main(table: str, target: str, rows: int, repeats: int) -> None:
    """The RMSE, and the share of the rows inside their 90% intervals."""
    found = []
    for repeat in range(repeats):
        shuffled = pd.read_csv(table).sample(frac=1, random_state=repeat)
        with tempfile.TemporaryDirectory() as runs:
            shuffled[:rows].to_csv(train := Path(runs, "train.csv"), index=False)
            config = {"task": "tabular", "data": {"train": str(train), "target": target}}
            config |= {"model": {"type": "mlp", "hidden": [64, 64]}, "epochs": 40, "sweep": _SWEEP}
            stoker.train(config, runs=runs, verbose=0)
            stoker.refit("default", runs=runs, verbose=0)
            models = {
                "--best": stoker.load("default", best=True, runs=runs),
                "--ensemble": stoker.load("default", ensemble=True, runs=runs),
                "refit": stoker.load("default/refit", runs=runs),
            }
            for name, model in models.items():
                said = model.predict(shuffled[rows:], interval=0.9)
                true = shuffled[target].to_numpy()[rows:]
                rmse = ((said["prediction"] - true) ** 2).mean() ** 0.5
                covered = ((said["lower"] <= true) & (true <= said["upper"])).mean()
                found.append({"model": name, "rmse": rmse, "covered": covered})
    click.echo(pd.DataFrame(found).groupby("model").agg(["mean", "sem"]).round(4))


if __name__ == "__main__":
    main()

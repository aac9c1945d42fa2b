"""The commands that help to judge a model: find-lr, baseline and explain."""

import shlex
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path

import click

from stoker.cli.shared import DataPath, Shared, collector_paused, command, show, trust_option
from stoker.experiment.console import verbosity

_OUTPUT = click.option("-o", "--output", type=Path, metavar="FILE", help="Write the table here.")


@command
@click.argument("config", type=Path)
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--lowest", default=1e-6, show_default=True, help="The first rate.")
@click.option("--highest", default=10.0, show_default=True, help="The last rate.")
@click.option("--steps", default=100, show_default=True, help="How many steps that takes.")
@_OUTPUT
def find_lr(
    shared: Shared,
    config: Path,
    overrides: tuple[str, ...],
    lowest: float,
    highest: float,
    steps: int,
    output: Path | None,
) -> None:
    """Try a rising learning rate for a few steps, and suggest one.

    That is a tenth of the rate at which the loss was lowest. It needs one optimiser, and leaves no
    run.
    """
    with collector_paused():
        from stoker.cli.outputs import check_target, save
        from stoker.experiment import range_test
        from stoker.report.watching import curve

    check_target(output)
    with redirect_stdout(sys.stderr):  # the user's own prints
        test = range_test.find_lr(
            config, overrides, lowest=lowest, highest=highest, steps=steps, runs=shared.runs
        )
    if output:
        save({"lr": test.rates, "loss": test.losses, "smoothed": test.smoothed}, "lr", output)
    if shared.as_json:
        shared.emit(asdict(test))
        return
    ends = f"lr {test.rates[0]:.2g}", f"{test.rates[-1]:.2g}"
    ceiling = 1.25 * test.smoothed[0] - 0.25 * min(test.smoothed)  # or a rise would flatten it
    losses = [min(each, ceiling) for each in test.smoothed]
    show("\n".join(["loss", *curve(losses, 70, ends), ""]))
    if test.suggestion is None:
        show("The loss never clearly fell. Try more --steps, a larger batch_size or other rates.")
        return
    if min(test.smoothed) == test.smoothed[-1]:
        show("The loss was still falling at the end, so a higher rate may do better.")
    kept = (word for word in overrides if not word.startswith("optimizer.lr="))
    words = ["stoker", "train", str(config), *kept, f"optimizer.lr={test.suggestion}"]
    show(f"Suggested rate: {test.suggestion}\nNext: {shlex.join(words)}")


@command
@click.argument("run")
@click.argument("data", required=False, type=DataPath())
@click.option("--split", metavar="train|valid|test", help="[default: test, or else valid]")
@click.option("--metric", metavar="NAME", help="[default: rmse, or log_loss]")
@click.option("--best", is_flag=True, help="A group's best setting, on validation.")
@trust_option
@_OUTPUT
def explain(
    shared: Shared,
    run: str,
    data: Path | None,
    split: str | None,
    metric: str | None,
    best: bool,
    trust_code: bool,
    output: Path | None,
) -> None:
    """Show which columns matter, by shuffling each in held-out rows.

    The 95% intervals hold for all columns at once. They allow for which rows were held out, and not
    for what another training would learn.
    """
    with collector_paused():
        from stoker.cli.outputs import check_target, records, save
        from stoker.inference import importance, load
        from stoker.report.formats import Column, Table, as_text, rounded

    check_target(output, data)
    with redirect_stdout(sys.stderr):  # the user's own prints
        model = load.load(run, best=best, runs=shared.runs, trust_code=trust_code)
        table = importance.explain(model, data, split=split, metric=metric)
    if output:
        save(table, "importance", output)
    if shared.as_json:
        shared.emit({"columns": records(table, "importance")})
        return
    numbers = (Column(key, [*map(rounded, table[key])], True) for key in table.columns[1:4])
    verdicts = ["" if low > 0 else "no clear effect" for low in table["low"]]
    columns = [Column("column", list(table["column"])), *numbers, Column("", verdicts)]
    title = "How much worse {split} {metric} gets when a column is shuffled".format(**table.iloc[0])
    note = "Columns that stand in for each other share their importance."
    show(as_text(Table(columns, title, [note])))


@command
@click.argument("config", type=Path)
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
def baseline(shared: Shared, config: Path, overrides: tuple[str, ...]) -> None:
    """Score the mean, a linear model and boosted trees on the same splits.

    They get the config's splits, seeds, encoded columns, metrics and threshold, and `valid` chooses
    the penalty and the number of trees. Their scores and predictions are kept, but not the models.
    """
    with collector_paused():
        from stoker.experiment import baselines
        from stoker.report.comparison import Question, compare_runs
        from stoker.report.formats import as_text
        from stoker.report.results import results_table
        from stoker.runs.selection import runs_root

    with redirect_stdout(sys.stderr):  # the user's own prints
        results = baselines.baseline(config, overrides, runs=shared.runs, verbose=verbosity())
    shared.emit({"runs": [result.to_json() for result in results]})
    if not shared.as_json and (trees := results[-1].directory):
        question = Question([str(trees.parents[1].absolute())], str(trees.parent.absolute()))
        for each in compare_runs(runs_root(shared.runs), question):
            show(as_text(results_table(each)))

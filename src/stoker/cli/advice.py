"""The commands that help to judge a model: find-lr, baseline and explain."""

import shlex
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path

import click

from stoker.cli.shared import Shared, collector_paused, command, show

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
    """Try a rising learning rate for a few steps, and suggest one."""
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

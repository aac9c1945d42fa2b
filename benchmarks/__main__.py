"""The command line of the benchmarks."""

import json
from dataclasses import replace
from pathlib import Path

import click
from rich.console import Console

from benchmarks.contenders import CONTENDERS
from benchmarks.race import race
from benchmarks.report import machine, summarise, table
from benchmarks.workloads import WORKLOADS


def _contenders(context: click.Context, option: click.Parameter, names: str) -> list[str]:
    choice = click.Choice(CONTENDERS)
    return [choice.convert(name, option, context) for name in dict.fromkeys(names.split(","))]


@click.command(context_settings={"show_default": True})
@click.argument("workloads", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--only", default=",".join(CONTENDERS), callback=_contenders, help="Who takes part.")
@click.option("--repeats", default=3, type=click.IntRange(1), help="Warm fits; the best counts.")
@click.option("--epochs", type=click.IntRange(1), help="Replaces each workload's own.")
@click.option("--json", "file", type=click.Path(dir_okay=False, path_type=Path), help="Every fit.")
def main(
    workloads: tuple[str, ...], only: list[str], repeats: int, epochs: int | None, file: Path | None
) -> None:
    """Time Stoker and its peers on the CPU, on the named workloads or on all.

    Cold is a new process, its imports and its first fit. Warm is the best later fit in that
    process, the set-up of trainer and optimiser included. The exit status is 1 if a contender
    failed, made the wrong number of updates or did not reach the others' loss.
    """
    results, progress, failed = {}, Console(stderr=True), False
    for name in workloads or WORKLOADS:
        workload = replace(WORKLOADS[name], epochs=epochs or WORKLOADS[name].epochs)
        with progress.status(name) as status:
            standings = race(workload, only, repeats, tell=status.update)
        results[name] = summarise(standings)
        Console().print(table(name, results[name]))
        for standing in standings:
            for fault in standing.faults:
                click.echo(f"{name}, {standing.contender}: {fault}", err=True)
                failed = True
        if file:
            document = {"machine": machine(), "workloads": results}
            file.write_text(json.dumps(document, indent=2) + "\n")
    raise SystemExit(int(failed))


if __name__ == "__main__":
    main()

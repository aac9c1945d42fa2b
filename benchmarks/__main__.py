"""The command line of the benchmarks."""

import json
from dataclasses import replace
from pathlib import Path

import click
from rich.console import Console

from benchmarks.gpu_workloads import GPU_WORKLOADS
from benchmarks.images import IMAGE_WORKLOADS
from benchmarks.race import processes_for, race
from benchmarks.report import machine, summarise, table
from benchmarks.workloads import WORKLOADS, Workload

ON_CPU = {**WORKLOADS, **IMAGE_WORKLOADS}
ALL = {**ON_CPU, **GPU_WORKLOADS}


def _contenders(workload: Workload, only: str | None) -> list[str]:
    names = list(dict.fromkeys(only.split(","))) if only else workload.only or workload.contenders
    return [click.Choice(workload.contenders).convert(name, None, None) for name in names]


@click.command(context_settings={"show_default": True})
@click.argument("workloads", nargs=-1, type=click.Choice(list(ALL)))
@click.option("--only", metavar="NAME,NAME", help="Who takes part. [default: all]")
@click.option("--repeats", default=3, type=click.IntRange(1), help="Warm fits; the best counts.")
@click.option("--epochs", type=click.IntRange(1), help="Replaces each workload's own.")
@click.option("--json", "file", type=click.Path(dir_okay=False, path_type=Path), help="Every fit.")
def main(
    workloads: tuple[str, ...],
    only: str | None,
    repeats: int,
    epochs: int | None,
    file: Path | None,
) -> None:
    """Time Stoker and its peers on the named workloads, or on all that need no GPU.

    Cold is a new process, its imports and its first fit. Warm is the best later fit in that
    process, the set-up of trainer and optimiser included. The exit status is 1 if a contender
    failed, made the wrong number of updates or did not reach the others' loss.
    """
    results, progress, failed = {}, Console(stderr=True), False
    for name in workloads or ON_CPU:
        workload = replace(ALL[name], epochs=epochs or ALL[name].epochs)
        with processes_for(_contenders(workload, only)) as ready, progress.status(name) as status:
            standings = race(workload, ready, repeats, tell=status.update)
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

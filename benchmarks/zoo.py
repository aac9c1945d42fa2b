"""Races ordinary small models, each against the fastest peer and the tuned loop.

python -m benchmarks.zoo [MODEL…]
"""

import math
from dataclasses import replace
from statistics import median

import click
from rich.console import Console
from torch.profiler import ProfilerActivity, profile

from benchmarks.race import processes_for, race
from benchmarks.worker import time_fit
from benchmarks.workloads import Workload
from benchmarks.zoo_models import ZOO

PEERS = ("ignite", "accelerate")
_PROFILED = range(40, 60)  # steps, by which a recording is in use
_COLUMNS = ("Stoker, µs", "fastest peer", "times peer", "times tuned", "in kernels")


class KernelShare:
    """A callback. The profiler's own work counts as time outside, so the share is a lower bound."""

    def on_step(self, event) -> None:
        if event.step == _PROFILED.start:
            self.profile = profile(activities=[ProfilerActivity.CPU])
            self.profile.start()
        elif event.step == _PROFILED.stop:
            self.profile.stop()

    def share(self) -> float:
        events = self.profile.profiler.kineto_results.events()
        spans = sorted((e.start_ns(), e.end_ns()) for e in events if e.name().startswith("aten::"))
        inside, reached = 0, spans[0][0]
        for start, end in spans:  # one kernel may call others
            inside += max(end - max(start, reached), 0)
            reached = max(reached, end)
        return inside / (reached - spans[0][0])


def kernel_share(workload: Workload) -> float:
    time_fit("stoker", replace(workload, epochs=1), callbacks=[watcher := KernelShare()])
    return watcher.share()


def _row(name: str, *cells: str) -> None:
    click.echo(f"{name:<11}" + "".join(f"{cell:>14}" for cell in cells))


@click.command(context_settings={"show_default": True})
@click.argument("models", nargs=-1, type=click.Choice(list(ZOO)))
@click.option("--peer", "peers", multiple=True, default=PEERS, type=click.Choice(PEERS))
@click.option("--repeats", default=2, type=click.IntRange(1), help="Warm fits; the best counts.")
def main(models: tuple[str, ...], peers: tuple[str, ...], repeats: int) -> None:
    """A ratio is Stoker's speed over the other's, with the set-up of each fit included.

    The exit status is 1 if a contender failed, made the wrong number of updates or did not reach
    the others' loss.
    """
    ratios, failed, progress = [], False, Console(stderr=True)
    _row("", *_COLUMNS)
    with processes_for(["tuned", *peers, "stoker"]) as processes:
        for name in models or ZOO:
            with progress.status(name) as status:
                standings = race(ZOO[name], processes, repeats, tell=status.update)
            if faults := [(each.contender, x) for each in standings for x in each.faults]:
                for contender, fault in faults:
                    click.echo(f"{name}, {contender}: {fault}", err=True)
                failed = True
                continue
            times = {each.contender: each.warm_us_per_step for each in standings}
            own, fastest = times["stoker"], min(peers, key=times.__getitem__)
            share = processes["stoker"].submit(kernel_share, ZOO[name]).result()
            ratios.append(times[fastest] / own)
            tuned = times["tuned"] / own
            _row(name, f"{own:,.0f}", fastest, f"{ratios[-1]:.2f}", f"{tuned:.2f}", f"{share:.0%}")
    _row("median", "", "", f"{median(ratios or [math.nan]):.2f}")
    raise SystemExit(int(failed))


if __name__ == "__main__":
    main()

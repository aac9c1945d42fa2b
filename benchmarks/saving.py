"""What saving costs under default settings, and whether resuming slows down as a run grows.

python -m benchmarks.saving share
python -m benchmarks.saving stall
python -m benchmarks.saving resuming
python -m benchmarks.saving lora
"""

import math
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any
from unittest import mock

import click
import torch
from torch import nn

import stoker
from stoker.engine.run import Run
from stoker.experiment.run_store import FolderRunStore
from stoker.state import background

_WRITERS = ((Run, "save"), (FolderRunStore, "keep"), (FolderRunStore, "update"))
"""Checkpoints, the final weights and predictions, and the record."""


class StopAfter(stoker.Callback):
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def on_start(self, event: stoker.Event) -> None:
        self.end = perf_counter() + self.seconds

    def on_step(self, event: stoker.Event) -> None:
        if perf_counter() > self.end:
            event.stop()


class InterruptAt(stoker.Callback):
    """At the first step that is this one or later."""

    def __init__(self, step: int) -> None:
        self.step, self.reached = step, 0.0

    def on_step(self, event: stoker.Event) -> None:
        if event.step >= self.step:
            self.reached = perf_counter()
            signal.raise_signal(signal.SIGINT)


class Clock(stoker.Callback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step(self, event: stoker.Event) -> None:
        self.ends.append(perf_counter())


class NextToken(stoker.Task):
    def loss(self, model: nn.Module, batch: Any) -> stoker.Loss:
        return stoker.Loss(model(input_ids=batch, labels=batch).loss * len(batch), len(batch))


@contextmanager
def timing_writes() -> Iterator[list[float]]:
    spent: list[float] = []

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            started = perf_counter()
            result = method(*arguments, **keywords)
            spent.append(perf_counter() - started)
            return result

        return call

    with ExitStack() as patches:
        for owner, name in _WRITERS:
            patches.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        yield spent


def _data(rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(rows, 16, generator=torch.Generator().manual_seed(0))
    return inputs, inputs.sum(1).sin()


def _wide(width: int) -> nn.Module:
    first, second, last = nn.Linear(16, width), nn.Linear(width, width), nn.Linear(width, 1)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), last)


@click.group(context_settings={"show_default": True})
def main() -> None:
    pass


@main.command()
@click.option("--width", default=5000, help="Of two hidden layers. 5000 makes 100 MB of weights.")
@click.option("--seconds", default=100.0, help="How long to train.")
def share(width: int, seconds: float) -> None:
    """The share of a run that goes on saving, with AdamW's moments and the best weights."""
    model = _wide(width)
    with tempfile.TemporaryDirectory() as folder, timing_writes() as spent:
        settings: dict[str, Any] = {"epochs": 10**6, "callbacks": [StopAfter(seconds)]}
        started = perf_counter()
        stoker.Trainer(model, directory=folder, verbose=0, **settings).fit(_data(4096), 0.1)
        whole = perf_counter() - started
    size = sum(parameter.nbytes for parameter in model.parameters()) / 1e6
    click.echo(f"{size:.1f} MB: {sum(spent):.3f} s of {whole:.1f} s, {sum(spent) / whole:.2%}")


@main.command()
@click.option("--width", default=5000, help="5000 makes a checkpoint of 300 MB.")
@click.option("--every", default=25, help="Steps between checkpoints.")
@click.option("--saves", default=4)
def stall(width: int, every: int, saves: int) -> None:
    """What a checkpoint adds to training, if it is waited for and if it is written meanwhile."""
    for title, fewest in {"waited for": math.inf, "in the background": 0}.items():
        clock, patch = Clock(), mock.patch.object(background, "_FEWEST_BYTES", fewest)
        settings: dict[str, Any] = {"steps": every * (saves + 1), "batch_size": 64, "threads": 1}
        settings |= {"checkpoint": {"every": f"{every} steps"}, "callbacks": [clock], "verbose": 0}
        with tempfile.TemporaryDirectory() as folder, patch:
            stoker.Trainer(_wide(width), directory=folder, **settings).fit(_data(4096))
        steps = [later - end for end, later in pairwise(clock.ends)]
        usual, rest = median(steps[: every - 1]), steps[every - 1 :]  # before any is saved
        pause, lost = median(rest[::every]) - usual, sum(rest) / saves - every * usual
        click.echo(f"{title}: a pause of {pause:.2f} s, and {lost:.2f} s with the steps after it")


@main.command()
@click.option("--step", default=1_000_000, help="To which the long run is really trained.")
@click.option("--repeats", default=21)
def resuming(step: int, repeats: int) -> None:
    """The time from `fit` to the end of the first new step, early in a run and late."""
    data = _data(4096)

    def go_on(folder: Path, until: int) -> float:
        stopper = InterruptAt(until)
        torch.manual_seed(0)
        trainer = stoker.Trainer(
            nn.Linear(16, 1), steps=2 * step, directory=folder, callbacks=[stopper], verbose=0
        )
        started = perf_counter()
        with suppress(KeyboardInterrupt):
            trainer.fit(data)
        return stopper.reached - started

    with tempfile.TemporaryDirectory() as name:
        folders = {at: Path(name, str(at)) for at in (10, step)}
        for at, folder in folders.items():
            go_on(folder, at)
        rounds = [[go_on(folder, 0) for folder in folders.values()] for _ in range(repeats)]
    for at, times in zip(folders, zip(*rounds, strict=True), strict=True):
        click.echo(f"step {at:,}: {median(times) * 1e3:.1f} ms, at best {min(times) * 1e3:.1f} ms")


@main.command()
@click.option("--name", default="distilbert/distilgpt2", help="A language model on the hub.")
@click.option("--rank", default=8)
def lora(name: str, rank: int) -> None:
    """What six steps with an adapter leave on disk, saved and validated after every second."""
    import peft
    from transformers import AutoModelForCausalLM

    adapter = peft.LoraConfig(r=rank, task_type="CAUSAL_LM")
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(name), adapter)
    sizes = {
        "the model": sum(parameter.nbytes for parameter in model.parameters()),
        "its adapter": sum(each.nbytes for each in model.parameters() if each.requires_grad),
    }
    settings: dict[str, Any] = {"steps": 6, "batch_size": 2, "eval_every": "2 steps"}
    settings |= {"checkpoint": {"every": "2 steps"}, "task": NextToken(), "verbose": 0}
    with tempfile.TemporaryDirectory() as folder:
        trainer = stoker.Trainer(model, directory=folder, callbacks=[InterruptAt(5)], **settings)
        tokens = torch.arange(96).reshape(12, 8)
        with suppress(KeyboardInterrupt):
            trainer.fit(tokens[:10], tokens[10:])
        sizes["the folder at step 5"] = _size(Path(folder))
        trainer = stoker.Trainer(model, directory=folder, **settings)
        trainer.fit(tokens[:10], tokens[10:])
        sizes["the finished folder"] = _size(Path(folder))
        sizes["its model.safetensors"] = Path(folder, "model.safetensors").stat().st_size
        sizes["its last checkpoint"] = _size(max(Path(folder).glob("checkpoints/step-*")))
    for what, size in sizes.items():
        click.echo(f"{what}: {size / 1e6:,.1f} MB")


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


if __name__ == "__main__":
    main()

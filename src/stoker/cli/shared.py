"""What the commands share: their common options, their output, and a quick start."""

import functools
import gc
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from stoker.experiment.console import speaking
from stoker.io.spreadsheets import split_sheet
from stoker.terminal import escaped


def show(text: str, end: str = "\n") -> None:
    """Every command's result leaves here. A pipe or a file gets it as it is."""
    click.echo((escaped(text) if sys.stdout.isatty() else text) + end, nl=False, color=True)


def show_error(message: str) -> None:
    click.echo(f"Error: {escaped(message)}", err=True)


@dataclass(frozen=True)
class Shared:
    runs: str | None
    as_json: bool

    def emit(self, document: Any) -> None:
        if self.as_json:
            show(json.dumps(document, indent=2))


class DataPath(click.Path):
    """A file or folder that exists, or a sheet of a workbook that does."""

    def __init__(self) -> None:
        super().__init__(exists=True, path_type=Path)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        super().convert(split_sheet(Path(value))[0], param, ctx)
        return Path(value)


def _options() -> list[click.Option]:
    return [
        click.Option(
            ["--runs"],
            type=click.Path(),
            metavar="DIR",
            help="The root of the runs, or an s3:// address. [default: $STOKER_RUNS or runs]",
        ),
        click.Option(
            ["--json", "as_json"], is_flag=True, help="Print one JSON document on stdout."
        ),
        click.Option(["-v", "--verbose"], is_flag=True, help="Show every line of the log."),
        click.Option(["-q", "--quiet"], is_flag=True, help="Show warnings and errors alone."),
    ]


def add_to_group(group: click.Group) -> None:
    group.params += _options()


def command(function: Callable[..., None]) -> click.Command:
    """Makes a command of a function whose first argument is `Shared`."""

    @functools.wraps(function)
    def run(**given: Any) -> None:
        earlier = click.get_current_context().find_root().params
        own = {
            name: given.pop(name) or earlier.get(name)
            for name in ("runs", "as_json", "verbose", "quiet")
        }
        with speaking(1 + bool(own["verbose"]) - bool(own["quiet"])):
            function(Shared(own["runs"], bool(own["as_json"])), **given)

    made = click.command(run)
    made.params += _options()
    return made


def files_and_overrides(words: Sequence[str]) -> tuple[list[Path], list[str]]:
    overrides = [word for word in words if "=" in word and not os.path.isfile(word)]  # noqa: PTH113
    return [Path(word) for word in words if word not in overrides], overrides


def trust_option(function: Callable[..., None]) -> Callable[..., None]:
    help_text = "Run the Python code of a run that you did not train."
    return click.option("--trust-code", is_flag=True, help=help_text)(function)


@contextmanager
def collector_paused() -> Iterator[None]:
    """For imports and short work. torch and pydantic make many lasting objects, which the collector
    would walk over and over, and once more at exit: a quarter of the time of a small prediction."""
    if "torch" in sys.modules:  # called from a program, whose collector is its own affair
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()

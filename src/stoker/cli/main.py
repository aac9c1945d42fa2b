"""The `stoker` command, and how its failures end."""

import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from stoker import __version__
from stoker.cli import inference, results, shared, tooling, training
from stoker.errors import StokerError
from stoker.terminal import escaped


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in the order of use

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _telling_failures():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _telling_failures():
            return super().invoke(ctx)


@contextmanager
def _telling_failures() -> Iterator[None]:
    """Stoker's own errors are told briefly. Any other keeps its traceback."""
    try:
        yield
    except StokerError as error:
        shared.show_error(str(error))
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except click.ClickException as error:
        vars(error)["message"] = escaped(error.message)
        raise
    except (click.exceptions.Exit, click.Abort):
        raise
    except Exception:
        sys.excepthook = _show_traceback
        raise


def _show_traceback(_kind: object, error: BaseException, _frames: object) -> None:
    sys.stderr.write(escaped("".join(traceback.format_exception(error))))


main = _Commands(
    "stoker",
    commands=[
        training.init,
        training.check,
        training.train,
        training.resume,
        inference.evaluate,
        inference.predict,
        inference.extract,
        inference.export,
        results.list_runs,
        results.compare,
        results.report,
        tooling.schema,
        tooling.completion,
    ],
    help="Train PyTorch models from a YAML file, and keep the experiments in order.",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
click.version_option(__version__, prog_name="stoker")(main)
shared.add_to_group(main)

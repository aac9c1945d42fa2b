"""The `stoker` command, and how its failures end."""

import signal
import sys
from typing import Any

import click

from stoker import __version__
from stoker.cli import configs, inference, results, shared, tooling, training
from stoker.errors import StokerError


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in the order of use

    def invoke(self, ctx: click.Context) -> Any:
        """Stoker's own errors are told briefly. Any other keeps its traceback."""
        try:
            return super().invoke(ctx)
        except StokerError as error:
            click.echo(f"Error: {error}", err=True)
            sys.exit(error.exit_status)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)


main = _Commands(
    "stoker",
    commands=[
        configs.init,
        configs.check,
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

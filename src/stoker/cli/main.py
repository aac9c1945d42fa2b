"""The `stoker` command, and how its failures end."""

import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from stoker import __version__
from stoker.cli import advice, inference, results, shared, training, upkeep
from stoker.errors import StokerError
from stoker.terminal import escaped


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in the order of use

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _telling_failures():
            return super().parse_args(ctx, args)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        """While completing, nothing follows an unknown command."""
        name, found, rest = super().resolve_command(ctx, args)
        return name, found or click.Command(None), rest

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


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.option("--line", hidden=True)
@click.option("--word", hidden=True)
def completion(shell: str, line: str | None, word: str | None) -> None:
    """Print the script that lets a shell complete stoker's words.

    \b
    bash:  echo 'eval "$(stoker completion bash)"' >> ~/.bashrc
    zsh:   echo 'eval "$(stoker completion zsh)"' >> ~/.zshrc
    fish:  stoker completion fish > ~/.config/fish/completions/stoker.fish
    """
    from stoker.cli.completion import answer

    if line is None:
        click.echo((Path(__file__).parent / f"shells/stoker.{shell}").read_text(), nl=False)
    else:  # the script is asking
        for text in answer(main, shell, line, word):
            click.echo(text)


main: click.Group = _Commands(
    "stoker",
    commands=[
        training.init,
        training.check,
        advice.find_lr,
        training.train,
        training.resume,
        training.refit,
        advice.baseline,
        inference.evaluate,
        inference.predict,
        advice.explain,
        inference.extract,
        inference.export,
        results.list_runs,
        results.compare,
        results.report,
        upkeep.watch,
        upkeep.tag,
        upkeep.clean,
        training.schema,
        completion,
    ],
    help="Train PyTorch models from a YAML file, and keep the experiments in order.",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
click.version_option(__version__, prog_name="stoker")(main)
shared.add_to_group(main)

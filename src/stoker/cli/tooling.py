"""`stoker schema` and `stoker completion`, which serve editors and shells."""

import json
from importlib.resources import files
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from stoker.config.description.keys import Families


def families() -> "Families":
    from stoker.tasks.catalog import schemas

    return schemas()


def schema_text(indent: int | None) -> str:
    from stoker.config.description.json_schema import json_schema

    return json.dumps(json_schema(families()), indent=indent) + "\n"


@click.command()
@click.option("--markdown", is_flag=True, help="Print the config reference instead.")
def schema(markdown: bool) -> None:
    """Print the JSON Schema of configs, for editors."""
    from stoker.config.description.reference import reference

    click.echo((reference(families()) if markdown else schema_text(indent=1)).encode(), nl=False)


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
    from stoker.cli.completion.lines import answer

    if line is None:
        click.echo((files("stoker.cli.completion") / f"stoker.{shell}").read_text(), nl=False)
    else:  # the script is asking
        for text in answer(click.get_current_context().find_root().command, shell, line, word):
            click.echo(text)

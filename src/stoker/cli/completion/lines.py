"""What may come next on a command line. No answer leaves file names to the shell."""

import re
from collections.abc import Sequence

import click
from click.shell_completion import split_arg_string

from stoker.cli.completion.paths import paths, run_folders

Offers = dict[str, str]
"""Whole words, each with a description or none. One that ends in `/`, `=` or `.` goes on."""

_CURSOR = "\x00"
_CONFIGS = (".yaml", ".yml", ".json")


def answer(program: click.Command, shell: str, line: str, replaced: str | None) -> list[str]:
    """`line` ends at the cursor. bash breaks words at `=` too, and says what it will replace."""
    _, *words, typed = split_arg_string(line + _CURSOR)
    typed = typed.removesuffix(_CURSOR)
    found = {
        word: about
        for word, about in _offers(program, words, typed).items()
        if word.startswith(typed) and word.isprintable()
    }
    if shell != "bash":
        return [f"{word}\t{about}" for word, about in found.items()]
    before = line.removesuffix(replaced or "")
    kept = len(split_arg_string(before + _CURSOR)[-1]) - len(_CURSOR)
    if before.endswith(("'", '"')):
        return [word[kept:] for word in found]
    escaped = (re.sub(r"([^\w@%+=:,./~-])", r"\\\1", word[kept:]) for word in found)
    return [word if word.endswith(("/", "=", ".")) else f"{word} " for word in escaped]


def _offers(program: click.Command, words: Sequence[str], typed: str) -> Offers:
    command, arguments, root = program, list[str](), None
    awaiting: click.Option | None = None
    for word in words:
        if awaiting:
            root, awaiting = word if awaiting.name == "runs" else root, None
        elif option := _options(command).get(word):
            awaiting = None if option.is_flag else option
        elif word.startswith("-"):
            root = word.partition("=")[2] if word.startswith("--runs=") else root
        elif isinstance(command, click.Group):
            command = command.commands.get(word, click.Command(word))
        else:
            arguments.append(word)
    if awaiting:
        return _values(awaiting, typed, root)
    if typed.startswith("-"):
        name, equals, value = typed.partition("=")
        if equals and (option := _options(command).get(name)):
            return {f"{name}={word}": "" for word in _values(option, value, root)}
        options = _options(command).items()
        return {name: each.help or "" for name, each in options if name.startswith("--")}
    if isinstance(command, click.Group):
        return {name: each.get_short_help_str(70) for name, each in command.commands.items()}
    places = [each for each in command.params if isinstance(each, click.Argument)]
    places += places[-1:] * len(arguments) if places and places[-1].nargs == -1 else []
    if len(arguments) >= len(places):
        return {}
    if places[len(arguments)].name in ("words", "overrides"):
        return _settings(str(command.name), arguments, typed, root)
    return _values(places[len(arguments)], typed, root)


def _options(command: click.Command) -> dict[str, click.Option]:
    options = [
        each
        for each in command.get_params(click.Context(command))
        if isinstance(each, click.Option)
    ]
    return {name: option for option in options if not option.hidden for name in option.opts}


def _values(parameter: click.Parameter, typed: str, root: str | None) -> Offers:
    if isinstance(parameter.type, click.Choice):
        return dict.fromkeys(map(str, parameter.type.choices), "")
    match parameter.name:
        case "task":
            from stoker.tasks.catalog import family_names

            return dict.fromkeys(family_names(), "")
        case "statuses":
            from stoker.runs.listing import STATUSES

            return dict.fromkeys(STATUSES, "")
        case "device":
            return dict.fromkeys(("auto", "cpu", "cuda", "mps"), "")
        case "run" | "patterns" | "baseline":
            return dict.fromkeys(run_folders(typed, root), "")
        case "config":
            return dict.fromkeys(paths(typed, _CONFIGS), "")
    choices = (parameter.metavar or "").split("|")  # such as best|last|STEP
    return {choice: "" for choice in choices if len(choices) > 1 and choice.islower()}


def _settings(command: str, arguments: Sequence[str], typed: str, root: str | None) -> Offers:
    from stoker.cli.shared import files_and_overrides

    files = (
        dict.fromkeys(paths(typed, _CONFIGS), "") if command == "train" and "=" not in typed else {}
    )
    if not arguments:
        return files
    from stoker.cli.completion.settings import overrides_for, saved_config

    if command == "resume":
        return overrides_for(saved_config(arguments[0], root), arguments[1:], typed)
    configs, overrides = files_and_overrides(arguments)
    return files | overrides_for(next(iter(configs), None), overrides, typed)

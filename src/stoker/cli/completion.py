"""What may come next on a command line. No answer leaves file names to the shell.

click parses the line. Its own scripts would break a word at `=` and put a space after `data.`,
so those in `shells/` do the asking.
"""

import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.shell_completion import CompletionItem, ShellComplete, split_arg_string

from stoker.cli.shared import files_and_overrides
from stoker.errors import StokerError

if TYPE_CHECKING:
    from stoker.config.keys import Forms, Keys

Offers = dict[str, str]
"""Whole words, each with a description or none. One that ends in `/`, `=` or `.` goes on."""

_CURSOR = "\x00"
_CONFIGS = (".yaml", ".yml", ".json")


def answer(program: click.Group, shell: str, line: str, replaced: str | None) -> list[str]:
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


def _offers(program: click.Group, words: list[str], typed: str) -> Offers:
    for command in program.commands.values():
        for parameter in command.params:
            if not isinstance(parameter.type, click.Choice):  # here, as only a Tab needs them
                vars(parameter)["shell_complete"] = partial(_items, parameter)
    items = ShellComplete(program, {}, "stoker", "").get_completions(words, typed)
    option = re.sub(r"^(-[^=]*=)?.*", r"\1", typed)  # of --format=md, click answers with md
    offers = {option + item.value: item.help or "" for item in items}
    commands = (name for name in program.commands if offers.get(name))  # click cuts these short
    return offers | {name: program.commands[name].get_short_help_str(70) for name in commands}


def _items(parameter: click.Parameter, context: click.Context, typed: str) -> list[Any]:
    root = context.params.get("runs") or context.find_root().params.get("runs")
    if parameter.name in ("words", "overrides"):
        offers = _settings(context.params, typed, root)
    else:
        offers = dict.fromkeys(_values(parameter, typed, root), "")
    return [CompletionItem(word, help=about) for word, about in offers.items()]


def _values(parameter: click.Parameter, typed: str, root: str | None) -> Sequence[str]:
    match parameter.name:
        case "task":
            from stoker.tasks.catalog import family_names

            return family_names()
        case "statuses":
            from stoker.runs.listing import STATUSES

            return STATUSES
        case "device":
            return "auto", "cpu", "cuda", "mps"
        case "run" | "patterns" | "baseline":
            return _run_folders(typed, root)
        case "tags" | "added" | "removed":
            from stoker.runs.listing import find_runs
            from stoker.runs.selection import runs_root

            return sorted(
                {
                    name
                    for run in find_runs(runs_root(root, offline=True))
                    for name in run.tags.names
                }
            )
        case "config":
            return _paths(typed, _CONFIGS)
    choices = (parameter.metavar or "").split("|")  # such as best|last|STEP
    return [choice for choice in choices if len(choices) > 1 and choice.islower()]


def _settings(given: dict[str, Any], typed: str, root: str | None) -> Offers:
    """For `resume`, `check` or `train`, of which the last takes further configs too."""
    if "words" not in given:
        config = _saved_config(given["run"], root) if "run" in given else given["config"]
        return _overrides(config, given["overrides"] or (), typed)
    files = dict.fromkeys([] if "=" in typed else _paths(typed, _CONFIGS), "")
    if not given["words"]:
        return files
    configs, overrides = files_and_overrides(given["words"])
    return files | _overrides(next(iter(configs), None), overrides, typed)


def _saved_config(run: str, root: str | None) -> Path | None:
    from stoker.runs.names import find_run
    from stoker.runs.selection import runs_root

    try:
        return find_run(run, runs_root(root, offline=True), to_resume=True).config
    except StokerError:
        return None


def _overrides(config: Path | None, earlier: Sequence[str], typed: str) -> Offers:
    """The keys of the config's task, or the values of one."""
    from stoker.config.keys import bare_forms

    keys, values = _read(config, earlier)
    dotted, equals, value = typed.partition("=")
    *parents, last = dotted.split(".")
    holder: Forms = ()
    for parent in parents[1:] if parents[:1] == ["sweep"] else parents:
        values = values.get(parent) if isinstance(values, dict) else None
        holder = keys[parent].forms if parent in keys else ()
        keys = _inner_keys(holder, values)
    if equals:
        forms = holder if last == "type" else keys[last].forms if last in keys else ()
        return {f"{dotted}={word}": "" for word in _words(forms, value)}
    offers, prefix = {}, dotted.removesuffix(last)
    for name in (name for name in keys if name.startswith(last)):
        about = re.split(r"(?<=[.;]) ", keys[name].meaning.replace("`", ""))[0].rstrip(".;")
        sections = [form["section"] for form in keys[name].forms if "section" in form]
        if len(sections) != 1 or bare_forms(sections[0]):
            offers[f"{prefix}{name}="] = about
        if sections:
            offers[f"{prefix}{name}."] = about
    return offers


def _read(config: Path | None, overrides: Sequence[str]) -> "tuple[Keys, Any]":
    """Neither validated nor looking at the data, so that it is quick and serves a draft."""
    from stoker.config.compose import compose, with_defaults
    from stoker.config.keys import keys_of
    from stoker.config.schema import ExperimentConfig
    from stoker.tasks.catalog import schema_for

    try:
        document = compose(config or {}, overrides)
        schema = schema_for(document)
    except StokerError:
        return keys_of(ExperimentConfig), {}
    return keys_of(schema), with_defaults(document, schema.defaults).plain()


def _inner_keys(forms: "Forms", value: Any) -> "Keys":
    from stoker.config.components import Component
    from stoker.config.keys import keys_of, named_options

    keys: Keys = {}
    for section in (form["section"] for form in forms if "section" in form):
        keys |= keys_of(section)
        if issubclass(section, Component) and isinstance(value, dict):
            options = named_options(section).get(str(value.get("type")).lower())
            keys |= keys_of(options) if options else {}
    return keys


def _words(forms: "Forms", typed: str) -> Iterator[str]:
    from stoker.config.components import Component
    from stoker.config.keys import bare_forms, named_options

    for form in forms:
        match form:
            case {"const": value} if value is not None:
                yield str(value).lower()
            case {"type": "boolean"} if "title" not in form:
                yield from ("true", "false")
            case {"title": "path"}:
                yield from _paths(typed)
            case {"section": section} if issubclass(section, Component):
                yield from named_options(section)
            case {"section": section}:
                yield from _words(bare_forms(section), typed)


def _paths(typed: str, endings: tuple[str, ...] = ("",)) -> list[str]:
    """Folders, and the files with these endings."""
    return [
        word + "/" * path.is_dir()
        for word, path in _entries(Path(), typed)
        if path.is_dir() or word.endswith(endings)
    ]


def _run_folders(typed: str, given_root: str | None) -> list[str]:
    """By their names below the root, or by their paths. Nothing inside a run is offered."""
    from stoker.runs.selection import runs_root

    root = runs_root(given_root, offline=True)
    by_path = [pair for pair in _entries(Path(), typed) if "/" in typed or pair[1] == root]
    return [
        word + "/" * (not _is_run(path))
        for word, path in (*_names(root, typed), *by_path)
        if path.is_dir() and not _is_run(path.parent)
    ]


def _names(root: Path, typed: str) -> Iterator[tuple[str, Path]]:
    """Each once, as it means its newest version. The versions come once an @ has been typed."""
    from stoker.runs.versions import split_version, versions_of

    folder, slash, start = typed.rpartition("/")
    if typed.startswith(("/", "~", "./", "../")):
        return
    homes = versions_of(root / folder) or [root / folder.removesuffix("@1")]
    for each in homes if folder else [root]:
        for name, path in _entries(each, start.partition("@")[0]):
            stem, number = split_version(name)
            yield folder + slash + (f"{stem}@{number}" if "@" in start else stem), path


def _is_run(folder: Path) -> bool:
    return (folder / "run.json").exists()


def _entries(start: Path, typed: str) -> Iterator[tuple[str, Path]]:
    folder, slash, name = typed.rpartition("/")
    place = start / os.path.expanduser(folder + slash)  # noqa: PTH111 (Path's raises on ~nobody)
    for path in sorted(place.iterdir()) if place.is_dir() else ():
        if path.name.startswith(name) and (name or not path.name.startswith(".")):
            yield folder + slash + path.name, path

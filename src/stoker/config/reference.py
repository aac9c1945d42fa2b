"""The config reference, as a page of Markdown."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from stoker.config.components import Component
from stoker.config.keys import (
    COMPOSING,
    NULL,
    Families,
    Forms,
    Key,
    Keys,
    Schema,
    bare_forms,
    keys_of,
    own_keys,
    sections_in,
    shared_keys,
    summary,
)
from stoker.config.optimization import OptimizerSpec
from stoker.config.section import Section
from stoker.config.writing import to_yaml

_OPENING = """\
# Config reference

<!-- Do not edit. Written by: stoker schema --markdown > docs/reference.md -->

[Commands and configs](config.md) explains durations, paths, overrides and composition. A key
marked † is no part of a run's identity, so changing it continues the same run. `null` clears an
optional key."""

_NOUNS = {
    "string": "text",
    "integer": "whole number",
    "number": "number",
    "boolean": "`true`, `false`",
}
_SIGNS = {"exclusiveMinimum": ">", "minimum": "≥", "exclusiveMaximum": "<", "maximum": "≤"}
_COLUMNS = ("Takes", "Default", "Meaning")


def reference(families: Families) -> str:
    shared = shared_keys(families)
    own = {name: own_keys(family) for name, family in families.items()}
    page = _Page({"": shared, **own})
    contents = ", ".join(f"[{name}](#{name})" for name in families)
    blocks = [_OPENING, f"The keys of each task follow those of all: {contents}.", "## Every task"]
    blocks += [page.table(shared | COMPOSING), *page.sections("")]
    for name, keys in own.items():
        defaults = to_yaml(dict(families[name].defaults))
        blocks += [
            f"## {name}",
            "These lie beneath your settings. Some follow the data, as `stoker check` shows.",
        ]
        blocks += [f"```yaml\n{defaults}```"]
        others = {key: keys[key] for key in keys if key not in shared}
        blocks += [*([page.table(others)] if others else []), *page.sections(name)]
    return "\n\n".join(blocks) + "\n"


class _Page:
    """Gives each section one heading, to which its other uses link."""

    def __init__(self, parts: Mapping[str, Keys]) -> None:
        uses: dict[type[Section], list[tuple[str, str]]] = {}
        for part, keys in parts.items():
            for dotted, section in _walk(keys):
                uses.setdefault(section, []).append((part, dotted))
        self._homes: dict[type[Section], tuple[str, str]] = {}
        self._paths = {section: places[0][1] for section, places in uses.items()}
        for section, places in uses.items():
            (first, path), *_ = places
            part = first if {each for each, _ in places} == {first} else ""
            twins = {dotted for _, dotted in places if dotted.count(".") == path.count(".")}
            title = path if len(twins) == 1 else _in_words(section)
            if _has_heading(section):
                self._homes[section] = part, f"{part}: {title}" if part else title

    def sections(self, part: str) -> Iterator[str]:
        for section, (home, title) in self._homes.items():
            if home != part:
                continue
            yield f"### {title}"
            if issubclass(section, Component):
                yield from self._component(section)
                continue
            if section.bare_key:
                yield f"A value in place of the mapping stands for `{section.bare_key}`."
            yield self.table(keys_of(section))

    def table(self, keys: Mapping[str, Key]) -> str:
        return _table(("Key", *_COLUMNS), [self._row(*pair) for pair in keys.items()])

    def _component(self, component: type[Component]) -> Iterator[str]:
        if issubclass(component, OptimizerSpec):
            yield "`type` is any class of `torch.optim`, with that class's arguments and defaults."
        options, rows = {**component.built_in, **component.open_names}, []
        for section in dict.fromkeys(options.values()):
            title = ", ".join(f"`{name}`" for name in options if options[name] is section)
            own = keys_of(section)
            lines = [self._row(*pair) for pair in own.items()]
            about = summary(section) if own else ""
            lines = [["", "", "", about], *lines] if about or not own else lines
            rows += [[title if n == 0 else "", *line] for n, line in enumerate(lines)]
        if rows:
            yield _table(("`type`", "Key", *_COLUMNS), rows)
        if further := {name: key for name, key in keys_of(component).items() if name != "type"}:
            yield "With any `type`:"
            yield self.table(further)

    def _row(self, name: str, key: Key) -> list[str]:
        default = "" if key.default in (None, [], {}) else _literal(key.default)
        default = (
            "those of its keys" if type(key.default) is dict and len(key.default) > 1 else default
        )
        title = f"`{name}`" + " †" * key.is_incidental
        is_required = key.is_required and name != "model"  # every task but `custom` has one
        return [title, self._takes(key.forms), "required" if is_required else default, key.meaning]

    def _takes(self, forms: Forms) -> str:
        words: list[str] = []
        for form in forms:
            inner = form.get("items") or form.get("additionalProperties")
            if inner and all(each in forms for each in inner["anyOf"]):
                words.append("or a list" if "items" in form else "or a mapping")
            elif form != NULL:
                words.append(self._word(form))
        return ", ".join(dict.fromkeys(words))

    def _word(self, form: Schema) -> str:
        match form:
            case {"const": value}:
                return _literal(value)
            case {"items": {"anyOf": items}}:
                return f"[{self._takes(items)}, …]"
            case {"additionalProperties": {"anyOf": values}}:
                return f"{{name: {self._takes(values)}}}"
            case {"type": kind}:
                bounds = [
                    f"{sign} {form[name]:.15g}" for name, sign in _SIGNS.items() if name in form
                ]
                return f"{form.get('title', _NOUNS[kind])} {' and '.join(bounds)}".strip()
            case {"section": section} if section in self._homes:
                title = self._homes[section][1]
                anchor = re.sub(r"[^\w -]", "", title).replace(" ", "-")
                if issubclass(section, Component):
                    return f"[{section.noun}](#{anchor})"
                noun = "mapping" if title.endswith(self._paths[section]) else _in_words(section)
                bare = [each for each in bare_forms(section) if "section" not in each]
                return ", ".join(filter(None, [self._takes(bare), f"[{noun}](#{anchor})"]))
            case {"section": section} if issubclass(section, Component):
                return ", ".join([*(f"`{name}`" for name in section.built_in), "`file.py:Name`"])
        return "any value"


def _in_words(section: type[Section]) -> str:
    """The title of a section that several keys take."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", section.__name__).lower()


def _has_heading(section: type[Section]) -> bool:
    """A component with nothing but names to tell is told in place."""
    if not issubclass(section, Component):
        return True
    options = [*section.built_in.values(), *section.open_names.values()]
    return len(section.model_fields) > 1 or any(each.model_fields for each in options)


def _walk(keys: Keys, prefix: str = "") -> Iterator[tuple[str, type[Section]]]:
    for name, key in keys.items():
        for section in sections_in(key.forms):
            yield prefix + name, section
            options = section.built_in.values() if issubclass(section, Component) else ()
            for each in (section, *options):
                yield from _walk(keys_of(each), f"{prefix}{name}.")


def _literal(value: Any) -> str:
    return "`" + json.dumps(value, ensure_ascii=False).replace('"', "") + "`"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [[cell.replace("|", r"\|") for cell in row] for row in (header, *rows)]
    head, *body = (f"| {' | '.join(cells)} |".replace("  ", " ") for cells in lines)
    return "\n".join([head, "|---" * len(header) + "|", *body])

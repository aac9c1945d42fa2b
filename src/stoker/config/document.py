"""A config before validation: a tree of values that remember where they were written."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml import nodes as yaml_nodes
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from stoker.errors import ConfigError, DataError
from stoker.io.text import read_text

MOST_BYTES = 1_000_000
MOST_VALUES = 100_000
DEEPEST = 50
_OF_LABELS = ("where", "positive", "labels")
_CODE = re.compile(r"0[0-9]+|[0-9]+\.[0-9]+0")
_TAG = "tag:yaml.org,2002:"
_REMEDIES = {
    "alias": " Quote text that starts with *.",
    r"'\t'": " Indent with spaces.",
    "double-quoted scalar": " A backslash needs single quotes, or none.",
}
_TOO_DEEP = re.compile(rf"(?:[\[{{][^][{{}}]*+){{{DEEPEST + 1}}}")
_PASTED = {
    r" *```": "this is a Markdown fence. Remove it.",
    r"[ -]*([\w.]+: *|[\w.]+(?=\xa0+:))?\xa0": "there is a no-break space here. Type a plain one.",
    r"[ -]*[\w.]+: +\[?[“„‘][^“”’]*[”“’] *([],#\r]|$)": "type straight quotes, not curly ones.",
}


@dataclass(frozen=True)
class Origin:
    label: str
    """`housing.yaml:12`, or whatever else the user would recognise."""
    folder: Path = field(default_factory=Path.cwd)
    """Where relative paths start."""

    @property
    def position(self) -> tuple[str, int]:
        """The file and the line, to sort by."""
        file, _, line = self.label.rpartition(":")
        return (file, int(line)) if line.isdecimal() else (self.label, 0)

    def error(self, message: str) -> ConfigError:
        return ConfigError(f"{self.label}: {message}" if self.label else message)


class Text(str):
    """A string that knows the folder of the file that it came from, in case it is a path."""

    folder: Path


@dataclass(eq=False)
class Node:
    """A leaf, or a `list` or `dict` of nodes. Aliases and templates share their nodes."""

    value: Any
    origin: Origin
    code: str | None = None
    """A number as it was written, if that had zeros to spare, as 0117 and 345.10 have."""
    size: int = field(init=False)
    depth: int = field(init=False)

    def __post_init__(self) -> None:
        # Shared nodes count once per use, so a bomb is refused before anything expands it.
        items = self.value.values() if self.is_mapping else self.value if self.is_list else ()
        self.size = 1 + sum(item.size for item in items)
        self.depth = 1 + max((item.depth for item in items), default=0)
        if self.size > MOST_VALUES:
            raise self.origin.error(
                f"this expands to more than {MOST_VALUES:,} values. Use fewer aliases or templates."
            )
        if self.depth > DEEPEST:
            raise self.origin.error(f"this is nested more than {DEEPEST} levels deep")

    @property
    def is_mapping(self) -> bool:
        return type(self.value) is dict

    @property
    def is_list(self) -> bool:
        return type(self.value) is list

    def child(self, key: str | int) -> Node | None:
        if self.is_list and str(key).isdecimal() and int(key) < len(self.value):
            found: Node | None = self.value[int(key)]
            return found
        return self.value.get(key) if self.is_mapping else None

    def without(self, *keys: str) -> Node:
        return Node({key: item for key, item in self.value.items() if key not in keys}, self.origin)

    def origin_of(self, location: tuple[str | int, ...]) -> Origin:
        """Where the value at this location, or else its nearest parent, was written."""
        child = self.child(location[0]) if location else None
        return child.origin_of(location[1:]) if child else self.origin

    def plain(self, *, are_labels: bool = False) -> Any:
        if self.is_mapping:
            return {
                key: item.plain(are_labels=are_labels or key in _OF_LABELS)
                for key, item in self.value.items()
            }
        if self.is_list:
            return [item.plain(are_labels=are_labels) for item in self.value]
        if are_labels and self.code:
            return self.code
        if isinstance(self.value, str):
            text = Text(self.value)
            text.folder = self.origin.folder
            return text
        return self.value


def from_python(value: Any, origin: Origin, depth: int = 0) -> Node:
    if depth > DEEPEST:
        raise origin.error(f"this contains itself, or is nested more than {DEEPEST} levels deep")
    if isinstance(value, Text):
        return Node(value, Origin(origin.label, value.folder))
    if isinstance(value, Mapping):
        items = {str(key): from_python(item, origin, depth + 1) for key, item in value.items()}
        return Node(items, origin)
    if type(value) in (list, tuple, range):
        if value[MOST_VALUES:]:  # a range may stand for more than memory holds
            raise origin.error(f"{reprlib.repr(value)} has more than {MOST_VALUES:,} values")
        return Node([from_python(item, origin, depth + 1) for item in value], origin)
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        return Node(value.item(), origin)
    return Node(str(value) if isinstance(value, Path) else value, origin)


def read_file(path: Path, named_at: Origin) -> Node:
    try:
        text = read_text(path, MOST_BYTES, "config")
    except DataError as error:
        raise named_at.error(str(error)) from None
    origin = Origin(str(path), path.absolute().parent)
    document = _Parser(origin, numbered=True).parse(text)
    if not document.is_mapping:
        raise origin.error("a config is a mapping of keys to values, such as `task: tabular`")
    return document


def read_value(text: str, origin: Origin) -> Node:
    return _Parser(origin, numbered=False).parse(text)


class _Parser:
    """YAML 1.2 to nodes. Nothing but plain values is ever constructed."""

    def __init__(self, origin: Origin, *, numbered: bool) -> None:
        self._origin = origin
        self._numbered = numbered
        self._yaml = YAML(typ="safe", pure=True)
        self._converted: dict[int, Node | None] = {}  # None while a node is still open

    def parse(self, content: str) -> Node:
        self._refuse_pasted(content)
        if _TOO_DEEP.search(content):  # the parser would take seconds to find that out
            raise self._origin.error(f"this is nested more than {DEEPEST} levels deep")
        try:
            root = self._yaml.compose(content)
            return Node(None, self._origin) if root is None else self._convert(root)
        except MarkedYAMLError as error:
            cause = ", ".join(filter(None, (error.context, error.problem)))
            remedy = next((text for sign, text in _REMEDIES.items() if sign in cause), "")
            raise self._at(error.problem_mark).error(f"not valid YAML: {cause}.{remedy}") from None
        except AssertionError:  # how ruamel refuses a version that it does not know
            raise self._origin.error("a config is YAML 1.2. Remove the %YAML line.") from None
        except YAMLError as error:
            cause = str(error).splitlines()[0]
            raise self._origin.error(f"not valid YAML text: {cause}. Save it as UTF-8.") from None
        except RecursionError:
            raise self._origin.error(f"this is nested more than {DEEPEST} levels deep") from None

    def _refuse_pasted(self, content: str) -> None:
        """What a web page or a word processor leaves may be valid YAML, with another meaning."""
        for number, line in enumerate(content.split("\n") if self._numbered else (), 1):
            for pattern, problem in _PASTED.items():
                if re.match(pattern, line):
                    raise Origin(f"{self._origin.label}:{number}").error(problem)

    def _at(self, mark: Any) -> Origin:
        if not self._numbered or mark is None:
            return self._origin
        return Origin(f"{self._origin.label}:{mark.line + 1}", self._origin.folder)

    def _convert(self, source: yaml_nodes.Node) -> Node:
        origin = self._at(source.start_mark)
        if id(source) in self._converted:
            if node := self._converted[id(source)]:
                return node
            raise origin.error("an alias refers to a section that contains it, which is a cycle")
        self._converted[id(source)] = None
        is_code = isinstance(source.value, str) and _CODE.fullmatch(source.value)
        node = Node(self._value(source, origin), origin, source.value if is_code else None)
        self._converted[id(source)] = node
        return node

    def _value(self, source: yaml_nodes.Node, origin: Origin) -> Any:
        tag = str(source.tag).removeprefix(_TAG)
        match source, tag:
            case yaml_nodes.MappingNode(), "map":
                return self._mapping(source)
            case yaml_nodes.SequenceNode(), "seq":
                return [self._convert(item) for item in source.value]
            case yaml_nodes.ScalarNode(), "str" | "timestamp" | "value":
                return source.value
            case yaml_nodes.ScalarNode(), "int" | "float" | "bool" | "null":
                try:
                    return self._yaml.constructor.construct_object(source)
                except (ValueError, KeyError, IndexError):
                    raise origin.error(f"{source.value[:40]!r} is not a valid {tag}") from None
        raise origin.error(f"the tag {tag!r} is not allowed. Quote text that starts with !.")

    def _mapping(self, source: yaml_nodes.Node) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, value in source.value:
            origin, node = self._at(key.start_mark), self._convert(value)
            if not isinstance(key, yaml_nodes.ScalarNode):
                raise origin.error("a key must be a plain name")
            if key.value in own:
                first = own[key.value].origin.label
                raise origin.error(f"duplicate key {key.value!r}, first set at {first}. Keep one.")
            if str(key.tag) != f"{_TAG}merge":
                own[key.value] = replace(node, origin=origin)  # messages point at the key's line
                continue
            for part in node.value if node.is_list else [node]:
                if not part.is_mapping:
                    raise origin.error("`<<` takes a mapping, or a list of them")
                merged = part.value | merged
        return merged | own

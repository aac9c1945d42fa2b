"""Joins files, overrides and templates into one document: `extends`, `same_as` and `ref`."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from stoker.config.document import DEEPEST, Node, Origin, from_python, read_file, read_value
from stoker.config.problems import unknown
from stoker.config.values import locate

ConfigSource = str | Path | Mapping[str, Any]
Overrides = Mapping[str, Any] | Sequence[str]

_COMPONENTS = ("task", "model", "loss", "optimizer", "schedule")
# A bare value stands for the first of these keys. The others are alternatives to it.
_MAIN_KEYS = {
    "monitor": ("metric",),
    "early_stopping": ("patience",),
    "freeze": ("params",),
    "eval_every": ("every",),
    "folds": ("count", "column"),
    "data.valid": ("share", "path", "where"),
    "data.test": ("share", "path", "where"),
}
_PRESETS = ("none", "light", "strong")
_RIVALS = {"epochs": "steps", "steps": "epochs", "optimizers": "optimizer"}
_RIVALS |= {"ema": "swa", "swa": "ema"}


def compose(source: ConfigSource, *overrides: Overrides) -> Node:
    """The document that a file or a dict stands for."""
    return overridden(read_source(source), *overrides)


def read_source(source: ConfigSource) -> Node:
    """With all that it `extends`."""
    here = Origin("")
    if isinstance(source, Mapping):
        return _Files().extend(from_python(source, here), ())
    if isinstance(source, str | PathLike):
        return _Files().read(Path(source), here, ())
    raise here.error(f"a config is one file or a dict, not a {type(source).__name__}")


def overridden(document: Node, *overrides: Overrides) -> Node:
    """Templates are filled last, so that they see the overrides."""
    for each in overrides:
        document = layer(document, read_overrides(each))
    return _spell_out(_Templates(document).fill(document).without("ref"))


def with_defaults(document: Node, defaults: Mapping[str, Any]) -> Node:
    """A section that names its `type` takes nothing from the defaults: it means what it says."""
    typed = [
        key for key in _COMPONENTS if _is_set(document, key) and document.value[key].child("type")
    ]
    cleared = [key for key in ("model", "optimizer") if not _is_set(document, key)]
    return layer(from_python(defaults, document.origin).without(*typed), document.without(*cleared))


def read_overrides(overrides: Overrides) -> Node:
    """`["optimizer.lr=1e-3"]` or `{"optimizer.lr": 1e-3}`, as a document."""
    here = Origin("")
    if isinstance(overrides, Mapping):
        values = [(key, from_python(value, here)) for key, value in overrides.items()]
    else:
        texts = [overrides] if isinstance(overrides, str) else overrides
        values = [_read_override(text) for text in texts]
    document = Node({}, here)
    for dotted, node in values:
        if dotted == "extends":
            raise node.origin.error("`extends` belongs in a file, and cannot be overridden")
        for key in reversed(dotted.split(".")):
            node = Node({key: node}, node.origin)
        document = merge(document, _spell_out(node))
    return document


def overrules(overrides: Node, dotted: str) -> bool:
    """Whether they leave nothing of a lower layer's value for this key."""
    keys = dotted.split(".")
    if keys[0] in _beaten_by(overrides):
        return True
    node = overrides
    for key in keys:
        if (child := node.child(key)) is None:
            return False
        if not (node := child).is_mapping:
            return True
    return node.child("type") is not None


def _read_override(text: str) -> tuple[str, Node]:
    origin = Origin(f"override {text!r}")
    dotted, equals, value = text.partition("=")
    if not (equals and all(dotted.strip().split("."))):
        raise origin.error("write it as key=value, such as optimizer.lr=1e-3")
    return dotted.strip(), read_value(value, origin)


def layer(base: Node, over: Node) -> Node:
    """One whole config on top of another. Setting `steps` drops the base's `epochs`, and so on."""
    data = base.child("data")
    test = data.child("test") if data else None
    if _is_set(over, "folds") and data and test and isinstance(test.value, float):
        base = Node(base.value | {"data": data.without("test")}, base.origin)  # folds displace it
    beaten = _beaten_by(over)
    if _is_set(over, "seed") and _lists_seeds(base):
        beaten.append("seeds")
    merged = merge(_spell_out(base.without(*beaten)), _spell_out(over))
    return Node(merged.value, over.origin if over.origin.label else base.origin)


def _beaten_by(over: Node) -> list[str]:
    rivals = [rival for key, rival in _RIVALS.items() if _is_set(over, key)]
    return [*rivals, "seed"] if _lists_seeds(over) else rivals


def _lists_seeds(document: Node) -> bool:
    seeds = document.child("seeds")
    return seeds is not None and seeds.is_list


def merge(base: Node, over: Node, path: str = "") -> Node:
    """Mappings merge, lists replace, and a new `type` replaces its section."""
    if not over.is_mapping:
        return over
    if path == "data.augment" and base.value in _PRESETS and not over.child("type"):
        base = Node({"preset": base}, base.origin)
    if path in _MAIN_KEYS and base.value is not None and not base.is_mapping:
        if path.startswith("data.") and not isinstance(base.value, float):
            return over  # data of its own, and not a share
        base = Node({_MAIN_KEYS[path][0]: base}, base.origin)
    if base.is_list and over.value and all(map(str.isdecimal, over.value)):
        return _merge_items(base, over, path)
    if not base.is_mapping or _is_another_kind(base, over, path):
        return over
    keys = dict(base.value)
    for key, item in over.value.items():
        keys[key] = merge(keys[key], item, f"{path}.{key}".lstrip(".")) if key in keys else item
    return Node(keys, over.origin)


def _merge_items(base: Node, over: Node, path: str) -> Node:
    """For an override such as `model.hidden.0=64`."""
    items = list(base.value)
    for index, item in over.value.items():
        if int(index) >= len(items):
            raise item.origin.error(f"{path} has no item {index}: it has {len(items)}, from 0")
        items[int(index)] = merge(items[int(index)], item, f"{path}.{index}")
    return Node(items, over.origin)


def _is_another_kind(base: Node, over: Node, path: str) -> bool:
    """The old keys, such as the `mode` of another metric, would not apply."""
    name = "metric" if path == "monitor" else "type"
    if (old := base.child(name)) and (new := over.child(name)):
        return _name_of(old) != _name_of(new)
    main_keys = (*_MAIN_KEYS[path], "type") if path in _MAIN_KEYS else ()
    before, after = ({key for key in main_keys if _is_set(each, key)} for each in (base, over))
    return bool(before and after and before != after)


def _name_of(node: Node) -> object:
    """A live object is the same only as itself, whatever it prints as."""
    return node.value.lower() if isinstance(node.value, str) else id(node.value)


def _is_set(document: Node, key: str) -> bool:
    node = document.child(key)
    return node is not None and node.value is not None


def _spell_out(document: Node) -> Node:
    """`model: mlp` as `model: {type: mlp}`, so that `model.dropout=0.1` adds to it."""
    keys = dict(document.value)
    for key in _COMPONENTS:
        if _is_set(document, key) and not keys[key].is_mapping:
            keys[key] = Node({"type": keys[key]}, keys[key].origin)
    return Node(keys, document.origin)


class _Files:
    """Follows `extends`, reading each file once."""

    def __init__(self) -> None:
        self._read: dict[Path, Node] = {}

    def read(self, path: Path, named_at: Origin, chain: tuple[Path, ...]) -> Node:
        real = path.resolve()
        if real in chain:
            cycle = " -> ".join(file.name for file in (*chain[chain.index(real) :], real))
            raise named_at.error(f"`extends` forms a cycle: {cycle}")
        if len(chain) > DEEPEST:
            raise named_at.error(f"`extends` goes more than {DEEPEST} files deep")
        if real not in self._read:
            self._read[real] = self.extend(read_file(path, named_at), (*chain, real))
        return self._read[real]

    def extend(self, document: Node, chain: tuple[Path, ...]) -> Node:
        parents = document.child("extends")
        if parents is None:
            return document
        base = Node({}, document.origin)
        for parent in parents.value if parents.is_list else [parents]:
            if not isinstance(parent.value, str):
                raise parent.origin.error("`extends` takes a file name, or a list of them")
            path = locate(parent.value, parent.origin.folder)
            base = layer(base, self.read(path, parent.origin, chain))
        return layer(base, document.without("extends"))


class _Templates:
    """Follows `same_as`, in whatever order the sections were written."""

    def __init__(self, document: Node) -> None:
        self._document = document
        self._filled: dict[Node, Node] = {}
        self._following: list[Node] = []

    def fill(self, node: Node) -> Node:
        if node not in self._filled:
            self._filled[node] = self._fill(node)
        return self._filled[node]

    def _fill(self, node: Node) -> Node:
        if node.is_list:
            return Node([self.fill(item) for item in node.value], node.origin)
        if not node.is_mapping:
            return node
        keys = {key: self.fill(item) for key, item in node.value.items()}
        return self._inherit(Node(keys, node.origin))

    def _inherit(self, section: Node) -> Node:
        link = section.child("same_as")
        if link is None:
            return section
        template, own = self._follow(link), section.without("same_as")
        if own.value and not template.is_mapping:
            raise link.origin.error(f"{link.value!r} is not a section, so it has no keys to give")
        return merge(template, own, f"same_as {link.value}") if own.value else template

    def _follow(self, link: Node) -> Node:
        if not isinstance(link.value, str):
            raise link.origin.error("`same_as` takes a dotted path, such as ref.small_model")
        if link in self._following or len(self._following) > DEEPEST:
            cycle = " -> ".join(step.value for step in (*self._following, link))
            raise link.origin.error(f"`same_as` forms a cycle, or too long a chain: {cycle}")
        self._following.append(link)
        node = self._document
        for key in link.value.split("."):
            section = node if node is self._document else self._inherit(node)
            child = section.child(key)
            if child is None:
                known = section.value if section.is_mapping else ()
                raise link.origin.error(f"same_as {link.value}: {unknown('key', key, known)}")
            node = child
        template = self.fill(node)
        self._following.pop()
        return template

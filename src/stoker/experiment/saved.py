"""A run folder's config, read back to predict with or to resume. No torch."""

import os
from pathlib import Path
from typing import Any

from stoker.config.components import leaves
from stoker.config.compose import Overrides, layer, read_overrides
from stoker.config.document import Node, Origin, read_file
from stoker.config.references import is_reference
from stoker.config.schema import ExperimentConfig
from stoker.errors import ConfigError
from stoker.experiment.plan import find_sources, resolve_document
from stoker.runs.folder import RunFolder
from stoker.runs.sources import Sources
from stoker.runs.trust import is_trusted

_OBSERVERS = ("callbacks", "trackers")


def config_to_predict(
    folder: RunFolder, overrides: Overrides, *, trust_code: bool
) -> tuple[ExperimentConfig, Sources]:
    """It names the run's own copy of the user's code."""
    document = _read(folder, trust_code, ignoring=_OBSERVERS)
    code = folder.read()["code"]
    copies = Sources.from_json(code, folder.code.absolute())
    document = _moved(document, Sources.from_json(code), copies)
    return resolve_document(layer(document, read_overrides(overrides)), saved=True), copies


def config_to_resume(
    folder: RunFolder, overrides: Overrides, *, trust_code: bool
) -> tuple[ExperimentConfig, Sources]:
    """It names the user's code where it was, with any fixes; or the copy, if that is gone."""
    document, code = _read(folder, trust_code), folder.read()["code"]
    sources = Sources.from_json(code)
    if not all(path.exists() for path in (*sources.paths, *_entry_files(document))):
        copies = Sources.from_json(code, folder.code.absolute())
        document, sources = _moved(document, sources, copies), copies
    config = resolve_document(layer(document, read_overrides(overrides)), saved=True)
    return config, find_sources(config, sources.paths)


def _read(folder: RunFolder, trust_code: bool, ignoring: tuple[str, ...] = ()) -> Node:
    document = read_file(folder.config, Origin("")).without(*ignoring)
    named = [value for _, value in leaves(document.plain()) if is_reference(value)]
    if named and not trust_code and not is_trusted(folder, folder.read()):
        raise ConfigError(
            f"{folder.path} would run Python code ({Path(named[0]).name}) that you did not train "
            "it with. Read its config.yaml and code/, then pass --trust-code (trust_code=True)."
        )
    return document


def _entry_files(document: Node) -> list[Path]:
    places = (
        value.rpartition(":")[0] for _, value in leaves(document.plain()) if is_reference(value)
    )
    return [Path(place) for place in places if place.endswith(".py")]


def _moved(document: Node, originals: Sources, copies: Sources) -> Node:
    olds, news = ([*each.modules.values(), *each.assets] for each in (originals, copies))
    moves = {os.fspath(old): os.fspath(new) for old, new in zip(olds, news, strict=True)}

    def move(node: Node) -> Node:
        value: Any = node.value
        if node.is_mapping:
            value = {key: move(item) for key, item in value.items()}
        elif node.is_list:
            value = [move(item) for item in value]
        elif is_reference(value):
            place, _, name = value.rpartition(":")
            value = f"{moves.get(place, place)}:{name}"
        elif isinstance(value, str):
            value = moves.get(value, value)
        return Node(value, node.origin)

    return move(document)

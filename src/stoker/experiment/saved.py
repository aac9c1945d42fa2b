"""A run folder's config, read back to predict with or to resume. No torch."""

import os
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from stoker.config.components import Reference, is_reference, leaves
from stoker.config.compose import Overrides, layer, overrules, read_overrides
from stoker.config.document import Node, Origin, read_file
from stoker.config.schema import ExperimentConfig
from stoker.config.values import is_placeholder
from stoker.errors import ConfigError
from stoker.experiment.plan import find_sources, resolve_document
from stoker.identity.identify import code_named_by
from stoker.identity.job import references
from stoker.identity.sources import Sources
from stoker.identity.trust import Permit, is_trusted
from stoker.runs.folder import Record, RunFolder

_OBSERVERS = ("callbacks", "trackers")


def config_to_predict(
    folder: RunFolder, overrides: Overrides, *, trust_code: bool
) -> tuple[ExperimentConfig, Sources]:
    """It names the run's own copy of the user's code."""
    _check_has_model(folder)
    folder.verify_setup(is_vouched_for=trust_code)
    record, document = folder.read(), read_file(folder.config, Origin("")).without(*_OBSERVERS)
    copies = Sources.from_json(record["code"], folder.code.absolute())
    config = _resolved(folder, record, document, overrides, copies)
    sources = copies if _references(config, overrides)[0] else Sources()
    return config, sources if trust_code else _limited(sources, folder, record, config, overrides)


def config_to_resume(
    folder: RunFolder, overrides: Overrides, *, trust_code: bool, under: Overrides = ()
) -> tuple[ExperimentConfig, Sources]:
    """It names the user's code in its project, with any fixes; or the copy, if that is gone.

    `under` holds changes of Stoker's own, which the user's `overrides` are laid over.
    """
    _check_has_model(folder)
    folder.verify_setup(is_vouched_for=trust_code)
    record, document = folder.read(), read_file(folder.config, Origin(""))
    code, entries = record["code"], _entry_modules(record, document)
    project = Sources.from_json(code, folder.code.absolute())
    for root in (code["root"], _followed(folder, record, code["root"])) if code else ():
        found = Sources.from_json(code, Path(root))
        needed = [file for name, file in found.modules.items() if name in entries]
        if all(file.exists() for file in needed or found.files):
            project = found
    config = _resolved(folder, record, layer(document, read_overrides(under)), overrides, project)
    _check_nothing_is_live(folder, config)
    sources = find_sources(config, project.paths if _references(config, overrides)[0] else [])
    return config, sources if trust_code else _limited(sources, folder, record, config, overrides)


def _check_has_model(folder: RunFolder) -> None:
    if folder.read().get("baseline"):
        raise ConfigError(f"{folder.path} is a baseline, which keeps its scores but no model")


def _entry_modules(record: Record, document: Node) -> set[str]:
    """The modules that the config names."""
    named = code_named_by(resolve_document(document, saved=True))
    # The name of a file's module depends on the packages around it, which may be gone.
    files = {reference.file for reference in named}
    modules = Sources.from_json(record["code"]).modules
    return {ref.module for ref in named} | {name for name in modules if modules[name] in files}


def _references(
    config: ExperimentConfig, overrides: Overrides
) -> tuple[list[Reference], list[Reference]]:
    """Those that come from the folder, and those that the caller has given."""
    given, values = read_overrides(overrides), dict(leaves(config.written()))
    own = {key: values.pop(key) for key in list(values) if overrules(given, key)}
    return references(values), references(own)


def _limited(
    sources: Sources,
    folder: RunFolder,
    record: Record,
    config: ExperimentConfig,
    overrides: Overrides,
) -> Sources:
    """With the permit that `UserCode` holds every import to."""
    named, own = _references(config, overrides)
    is_mine = bool(named) and is_trusted(folder, record)
    code = record["code"] if is_mine else None  # the mark vouches for this entry, and the copies
    copies = Sources.from_json(code, folder.code.absolute())
    moved = Sources.from_json(code, code and Path(_followed(folder, record, code["root"])))
    around = {*map(Path, map(os.path.abspath, sys.path)), *Sources.find(own).paths}
    at_home = {*copies.paths, *Sources.from_json(code).paths, *(around - {*moved.paths})}
    permit = Permit(
        folder,
        is_mine,
        named,
        own,
        has_own_task=overrules(read_overrides(overrides), "task.type"),
        carried=[path for path in sources.paths if path not in at_home],
        copies={name: file.read_bytes() for name, file in copies.modules.items()},
    )
    return replace(sources, permit=permit)


def _check_nothing_is_live(folder: RunFolder, config: ExperimentConfig) -> None:
    keys = [
        key.removesuffix(".type")
        for key, value in leaves(config.written())
        if is_placeholder(value) and re.fullmatch(r".*\.type|data\.(train|valid|test)", key)
    ]
    if keys:
        raise ConfigError(
            f"{folder.path} was given {', '.join(keys)} from Python, which a folder cannot hold. "
            "Run its script again, or call trainer.resume."
        )


def _resolved(
    folder: RunFolder, record: Record, saved: Node, overrides: Overrides, now: Sources
) -> ExperimentConfig:
    """With its code where `now` has it, and its other files wherever the run has taken them."""
    before = Sources.from_json(record["code"])
    moves = dict(zip(map(str, before.files), map(str, now.files), strict=True))
    follow = partial(_followed, folder, record)
    document = _moved(saved, lambda path: moves.get(path, path), follow)
    return resolve_document(layer(document, read_overrides(overrides)), saved=True)


def _followed(folder: RunFolder, record: Record, path: str) -> str:
    """Where a file is if its project was moved or copied as a whole, run folders and all."""
    was = record.get("directory")
    if not was or not Path(path).is_absolute() or not Path(path).name:
        return path
    moved = os.path.normpath(folder.path.resolve() / os.path.relpath(path, was))
    return moved if os.path.exists(moved) else path  # noqa: PTH110 (Path.exists can raise)


def _moved(node: Node, of_code: Callable[[str], str], of_data: Callable[[str], str]) -> Node:
    value: Any = node.value
    if node.is_mapping:
        value = {key: _moved(item, of_code, of_data) for key, item in value.items()}
    elif node.is_list:
        value = [_moved(item, of_code, of_data) for item in value]
    elif is_reference(value):
        place, _, name = value.rpartition(":")
        value = f"{of_code(place)}:{name}"
    elif isinstance(value, str):
        value = of_code(value) if of_code(value) != value else of_data(value)
    return Node(value, node.origin)

"""A run folder's config, read back to predict with or to resume. No torch."""

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from stoker.config.components import leaves
from stoker.config.compose import Overrides, layer, read_overrides
from stoker.config.document import Node, Origin, read_file
from stoker.config.references import is_reference
from stoker.config.schema import ExperimentConfig
from stoker.config.values import is_placeholder
from stoker.errors import ConfigError
from stoker.experiment.identity.identify import code_named_by
from stoker.experiment.plan import find_sources, resolve_document
from stoker.runs.folder import Record, RunFolder
from stoker.runs.sources import Sources
from stoker.runs.trust import is_trusted

_OBSERVERS = ("callbacks", "trackers")


def config_to_predict(
    folder: RunFolder, overrides: Overrides, *, trust_code: bool
) -> tuple[ExperimentConfig, Sources]:
    """It names the run's own copy of the user's code."""
    folder.verify_setup(is_vouched_for=trust_code)
    record, document = folder.read(), read_file(folder.config, Origin("")).without(*_OBSERVERS)
    code = record["code"] if _entry_modules(folder, record, document, trust_code) else None
    copies = Sources.from_json(code, folder.code.absolute())
    return _resolved(folder, record, document, overrides, code, copies), copies


def config_to_resume(
    folder: RunFolder, overrides: Overrides, *, trust_code: bool
) -> tuple[ExperimentConfig, Sources]:
    """It names the user's code in its project, with any fixes; or the copy, if that is gone."""
    folder.verify_setup(is_vouched_for=trust_code)
    record, document = folder.read(), read_file(folder.config, Origin(""))
    entries = _entry_modules(folder, record, document, trust_code)
    code = record["code"] if entries else None
    sources = copies = Sources.from_json(code, folder.code.absolute())
    for root in (code["root"], _followed(folder, record, code["root"])) if code else ():
        found = Sources.from_json(code, Path(root))
        if all(file.exists() for name, file in found.modules.items() if name in entries):
            sources = found
    config = _resolved(folder, record, document, overrides, code, sources)
    _check_nothing_is_live(folder, config)
    found = find_sources(config, sources.paths)
    if not trust_code and sources not in (copies, Sources.from_json(code)):
        _check_same_code(folder, found, copies)
    return config, found


def _entry_modules(folder: RunFolder, record: Record, document: Node, trusted: bool) -> set[str]:
    """The modules that the config names, once it is clear that they may be run."""
    named = code_named_by(resolve_document(document, saved=True))
    if named and not trusted and not is_trusted(folder, record):
        raise _untrusted(folder, Path(str(named[0])).name, "its config.yaml and code/")
    # The name of a file's module depends on the packages around it, which may be gone.
    files = {reference.file for reference in named}
    modules = Sources.from_json(record["code"]).modules
    return {ref.module for ref in named} | {name for name in modules if modules[name] in files}


def _check_same_code(folder: RunFolder, found: Sources, copies: Sources) -> None:
    """Code that came along with a run may have passed through other hands."""
    for name, file in found.modules.items():
        if name not in copies.modules or copies.modules[name].read_bytes() != file.read_bytes():
            raise _untrusted(folder, str(file), "that file")


def _untrusted(folder: RunFolder, code: str, reading: str) -> ConfigError:
    return ConfigError(
        f"{folder.path} would run Python code ({code}) that you did not train it with. "
        f"Read {reading}, then pass --trust-code (trust_code=True)."
    )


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
    folder: RunFolder, record: Record, saved: Node, overrides: Overrides, code: Any, now: Sources
) -> ExperimentConfig:
    """With its code where `now` has it, and its other files wherever the run has taken them."""
    before = Sources.from_json(code)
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

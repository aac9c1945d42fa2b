"""Works out a run's identity."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stoker.config.components import PathArgument, Reference, leaves
from stoker.config.schema import ExperimentConfig
from stoker.config.section import written
from stoker.config.writing import is_live, plain
from stoker.errors import ConfigError, DataError
from stoker.identity.job import Job, references
from stoker.identity.sources import Sources
from stoker.identity.weight_files import digest_weight_files
from stoker.io.files import digest_file
from stoker.io.spreadsheets import split_sheet
from stoker.runs.identity import BUILT_DATA, DIGEST, Identity, digest_of
from stoker.tasks.discovery import Installed

if TYPE_CHECKING:
    from stoker.tasks.prepare import OpenData

_OF_DATA = ("data.", "valid_sets.")

Digests = dict[int, tuple[str, str | None]]
"""Of live objects, by their ids, with any doubt."""


def identify(job: Job, data: Identity | None = None, known: Digests | None = None) -> Identity:
    """Runs may share `data`, which is from `identify_data`, and what is `known`."""
    config, paths = job.config, job.sources.paths
    data = data or identify_data(config)
    settings = {k: v for k, v in deciding(config).items() if k not in data.parts}
    saved = [config.model.type, config.task.type]
    parts, doubt = describe_all(settings, paths, saved, known)
    observers, _ = describe_all(dict(leaves(written(config.callbacks))), paths, saved, known)
    identity = Identity(parts, doubt, digest_of(observers), may_stack=config.stack is not False)
    return identity.with_parts(data.parts, data.doubt)


def deciding(config: ExperimentConfig) -> dict[str, Any]:
    settings = leaves(config.written(deciding_only=True))
    if not config.builds_data:
        return dict(settings)
    # What was handed over is identified by `with_built_data`.
    return {
        k: v for k, v in settings if not (k.startswith(("data.", "valid_sets.")) and is_live(v))
    }


def identify_data(config: ExperimentConfig, opened: "OpenData | None" = None) -> Identity:
    """The parts that take a pass over the data: its files, frames and arrays."""
    from stoker.tasks.prepare import OpenData  # torch

    opened = opened or OpenData(config)
    known = {key: DIGEST + digest for key, digest in opened.digests().items()}
    contents = {
        key: value
        for key, value in leaves(opened.data.written(deciding_only=True), "data")
        if isinstance(value, Path | PathArgument) or (is_live(value) and not config.builds_data)
        if key not in known
    }
    parts, doubt = describe_all(contents, [], [])
    return Identity(parts | known, doubt)


def with_built_data(identity: Identity, prepared: Any) -> Identity:
    from stoker.identity.fingerprint import fingerprint_data

    for name, data in prepared.built.items():
        found = fingerprint_data(data)
        identity = identity.with_parts({BUILT_DATA + name: DIGEST + found.digest}, found.doubt)
    return identity


def is_data_part(key: str) -> bool:
    return key.startswith((*_OF_DATA, BUILT_DATA)) and not key.endswith(".py")


def data_fingerprint(identity: Identity) -> str:
    return digest_of({key: value for key, value in identity.parts.items() if is_data_part(key)})


def code_named_by(config: ExperimentConfig) -> list[Reference]:
    return references(dict(leaves(config.written())))


def check_unedited(sources: Sources, identity: Identity) -> None:
    """Loading data can take minutes, and the code that then runs must be what was identified."""
    for name, digest in _source_parts(sources).items():
        if identity.parts.get(name, digest) != digest:
            raise ConfigError(f"{name} was edited while the run was starting. Start it again.")


def describe_all(
    settings: dict[str, Any],
    paths: list[Path],
    saved: list[Any],
    known: Digests | None = None,
    **how: Any,
) -> tuple[dict[str, str], str | None]:
    """`how` is for `fingerprint`."""
    described, known = {}, {} if known is None else known
    for key, value in settings.items():
        described[key] = known.get(id(value)) or _describe(key, value, saved, how)
        if is_live(value):
            known[id(value)] = described[key]
    sources = Sources.find(references(settings), paths)
    parts = {key: text for key, (text, _) in described.items()} | _source_parts(sources)
    return parts, next((doubt for _, doubt in described.values() if doubt), sources.doubt)


def _source_parts(sources: Sources) -> dict[str, str]:
    files = sources.modules.items()
    return {sources.relative_name(module): DIGEST + digest_file(file) for module, file in files}


def _describe(key: str, value: Any, saved: list[Any], how: Any) -> tuple[str, str | None]:
    """Paths count by their content, so a project can move."""
    if key == "weights":
        return DIGEST + digest_weight_files(value), None
    if isinstance(value, Installed):  # its code is a library's, and so is not read
        return f"{value} {value.version}", None
    if isinstance(value, Reference):
        return f"{value.module}:{value.name}", None
    if isinstance(value, PathArgument) and Path(value).is_dir():
        return Path(value).name, f"what is read from the folder {key} cannot be known"
    if isinstance(value, Path | PathArgument):
        return DIGEST + digest_content(Path(value)), None
    if is_live(value):
        from stoker.identity.fingerprint import fingerprint

        found = fingerprint(value, saved, **how)
        return DIGEST + found.digest, found.doubt and f"{key}: {found.doubt}"
    value = plain(value)
    return value if isinstance(value, str) else json.dumps(value), None


def digest_content(path: Path) -> str:
    file, sheet = split_sheet(path)
    try:
        if not path.is_dir():
            return digest_file(file) if sheet is None else digest_of({sheet: digest_file(file)})
        return digest_of({f.relative_to(path).as_posix(): digest_file(f) for f in _files(path)})
    except OSError as error:
        raise DataError(f"cannot read {error.filename or path}: {error.strerror}") from None


def _files(root: Path) -> Iterator[Path]:
    """Links are followed. Hidden files and run folders are not data."""
    seen = set()
    for folder, folders, names in os.walk(root, followlinks=True):
        is_data = "run.json" not in names and (real := Path(folder).resolve()) not in seen
        folders[:] = sorted(name for name in folders if is_data and not name.startswith("."))
        if is_data:
            seen.add(real)
            files = (Path(folder, name) for name in names if not name.startswith("."))
            yield from filter(Path.is_file, files)

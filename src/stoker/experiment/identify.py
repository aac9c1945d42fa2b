"""Works out a run's identity. No torch, unless the config holds live objects."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from stoker.config.components import PathArgument, leaves
from stoker.config.references import Reference
from stoker.config.section import written
from stoker.config.writing import is_live, plain
from stoker.errors import DataError
from stoker.experiment.plan import Job, references
from stoker.files import digest_file
from stoker.runs.folder import RunFolder
from stoker.runs.identity import DIGEST, Identity, digest_of
from stoker.runs.sources import Sources

BUILT_DATA = "the data of "
"""Begins the part for a split that was identified once built, rather than by its files."""


def identify(job: Job) -> Identity:
    config, paths = job.config, job.sources.paths
    settings = dict(leaves(config.written(deciding_only=True)))
    if config.builds_data:  # what was handed over is identified by `with_built_data`
        settings = {k: v for k, v in settings.items() if not (k.startswith("data.") and is_live(v))}
    parts, doubt = _describe_all(settings, paths)
    observers, _ = _describe_all(dict(leaves(written(config.callbacks))), paths)
    return Identity(parts, doubt, digest_of(observers))


def with_built_data(identity: Identity, prepared: Any) -> Identity:
    from stoker.experiment.fingerprint import fingerprint_data

    for name, data in prepared.built.items():
        found = fingerprint_data(data)
        identity = identity.with_parts({BUILT_DATA + name: DIGEST + found.digest}, found.doubt)
    return identity


def is_data_part(key: str) -> bool:
    return key.startswith(("data.", BUILT_DATA)) and not key.endswith(".py")


def data_fingerprint(identity: Identity) -> str:
    return digest_of({key: value for key, value in identity.parts.items() if is_data_part(key)})


def _describe_all(settings: dict[str, Any], paths: list[Path]) -> tuple[dict[str, str], str | None]:
    parts, doubts = {}, []
    for key, value in settings.items():
        parts[key], doubt = _describe(key, value)
        doubts += [doubt] if doubt else []
    sources = Sources.find(references(settings), paths)
    for module, file in sources.modules.items():
        parts[sources.relative_name(module)] = DIGEST + digest_file(file)
    return parts, doubts[0] if doubts else None


def _describe(key: str, value: Any) -> tuple[str, str | None]:
    """Paths count by their content, so a project can move."""
    if isinstance(value, Reference):
        return f"{value.module}:{value.name}", None
    if isinstance(value, PathArgument) and Path(value).is_dir():
        return Path(value).name, f"what is read from the folder {key} cannot be known"
    if isinstance(value, Path | PathArgument):
        return DIGEST + _content(Path(value), is_weights=key == "weights"), None
    if is_live(value):
        from stoker.experiment.fingerprint import fingerprint

        found = fingerprint(value)
        return DIGEST + found.digest, found.doubt and f"{key}: {found.doubt}"
    if key == "weights":
        from stoker.experiment.start_weights import locate_weights

        return DIGEST + digest_file(locate_weights(value)), None
    value = plain(value)
    return value if isinstance(value, str) else json.dumps(value), None


def _content(path: Path, *, is_weights: bool) -> str:
    try:
        if not path.is_dir():
            return digest_file(path)
        if is_weights:
            return digest_file(weights_in(path))
        return _folder_content(path, sorted(file for file in path.rglob("*") if file.is_file()))
    except OSError as error:
        raise DataError(f"cannot read {error.filename or path}: {error.strerror}") from None


def _folder_content(root: Path, files: Iterable[Path]) -> str:
    return digest_of({file.relative_to(root).as_posix(): digest_file(file) for file in files})


def weights_in(folder: Path) -> Path:
    """Of a run, an experiment of one run, or a model saved for the hub."""
    own = RunFolder(folder).weights
    return own if own.exists() else RunFolder.find(folder, Path()).weights

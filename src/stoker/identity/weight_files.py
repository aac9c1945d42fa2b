"""The files that the `weights` setting stands for, here or on the hub. No torch."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stoker.errors import ConfigError, needs_extra
from stoker.identity.job import Job
from stoker.io.files import digest_file
from stoker.runs.folder import Record
from stoker.runs.identity import digest_of
from stoker.runs.names import find_run
from stoker.runs.remote.mirror import fetch

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def weight_files(source: Path | str) -> list[Path]:
    """One file, or the shards of one."""
    if isinstance(source, str):
        first = _first_on_hub(source)
        if first.name != _INDEX:
            return [first]
        return [_download(_at_commit_of(source, first), name) for name in _shard_names(first)]
    first = _first_in(source) if source.is_dir() else source
    is_index = first.name.endswith(".index.json")
    return [first.parent / name for name in _shard_names(first)] if is_index else [first]


def digest_weight_files(source: Path | str) -> str:
    try:
        digests = {file.name: digest_file(file) for file in weight_files(source)}
    except OSError as error:
        raise ConfigError(f"weights: cannot read {error.filename}: {error.strerror}") from None
    return digest_of(digests) if len(digests) > 1 else digests.popitem()[1]


def at_one_commit(job: Job) -> Path | str | None:
    """A name on the hub keeps the commit that it had when the run, or its experiment, began."""
    source = job.config.weights
    if not isinstance(source, str):
        return source
    for record in () if job.restart else _earlier_records(job):
        if pinned := record.get("hub", {}).get(source):
            return f"{source.partition('@')[0]}@{pinned.rpartition('@')[2]}"
    return _at_commit_of(source, _first_on_hub(source))


def _earlier_records(job: Job) -> Iterator[Record]:
    if job.parent:
        yield job.parent.read()
    elif job.place:
        yield from job.place.records()


def _first_in(folder: Path) -> Path:
    """Of a run, an experiment of one run, or a model saved for the hub."""
    own = (path for path in (folder / _WHOLE, folder / _INDEX) if path.exists())
    if first := next(own, None):
        return first
    fetch((run := find_run(folder, Path())).path)
    return run.weights


def _first_on_hub(source: str) -> Path:
    try:
        return _download(source, _WHOLE)
    except ConfigError:
        with suppress(ConfigError):
            return _download(source, _INDEX)
        raise


def _download(source: str, file: str) -> Path:
    with needs_extra("hub", f"weights: {source}"):
        from huggingface_hub import hf_hub_download
    name, _, revision = source.removeprefix("hf:").partition("@")
    try:
        return Path(hf_hub_download(name, file, **{"revision": revision} if revision else {}))
    except Exception as error:  # the hub's client has errors of many unrelated classes
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"weights: {source} is not a file here, nor on the hub: {reason}"
        ) from None


def _at_commit_of(source: str, downloaded: Path) -> str:
    """The hub's cache keeps each commit's files in a folder of that name."""
    commit = downloaded.parent.name
    return (
        f"{source.partition('@')[0]}@{commit}" if re.fullmatch("[0-9a-f]{40}", commit) else source
    )


def _shard_names(index: Path) -> list[str]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if names and all(Path(name).name == name for name in names):
            return names
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        pass
    raise ConfigError(f"weights: {index} must have a `weight_map` that names files beside it")

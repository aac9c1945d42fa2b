"""What the rest of Stoker calls. For a path that is in no mirror, each of these does nothing."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path

from stoker.errors import StorageError
from stoker.io.files import replacing, writing
from stoker.runs.folder import Busy, holding
from stoker.runs.remote.bucket import Bucket, Missing, Object, Unreachable, is_plain, mirror_of
from stoker.runs.remote.lease import Changed, Lease, Lost
from stoker.runs.remote.manifest import OBJECTS, newest_in
from stoker.runs.remote.run_copy import LOOSE, STATE, Depth, RunCopy, version_of
from stoker.runs.versions import split_version

_DOWNLOADERS = 8

log = logging.getLogger(__name__)


def local_folder(given: str | Path) -> Path:
    """The path itself, or the folder that mirrors a URL. This asks nothing of the network."""
    return mirror_of(given) or Path(given).expanduser()


def is_mirrored(path: Path) -> bool:
    return Bucket.behind(path) is not None


def refresh(folder: Path) -> None:
    """The records and results of all the runs below it, without weights or checkpoints."""
    if bucket := Bucket.behind(folder):
        _refresh(bucket, folder, bucket.in_haste().objects(bucket.key(folder)))


def refresh_versions(base: Path) -> None:
    """The same for `base`, `base@2` and so on."""
    if bucket := Bucket.behind(base.parent):
        asked = bucket if bucket.mirror.exists() else bucket.in_haste()
        there = (key.rpartition("/")[2] for key in asked.folders(bucket.key(base.parent)))
        for name in {*there, *next(os.walk(base.parent), ("", []))[1]}:
            if base.name in (name, split_version(name)[0]):
                folder = base.with_name(name)
                _refresh(bucket, folder, bucket.objects(bucket.key(folder)))


def fetch(run: Path, *, checkpoints: bool = False) -> None:
    """A run's weights, and its checkpoints if they are asked for."""
    depth = Depth.CHECKPOINTS if checkpoints else Depth.WEIGHTS
    if (bucket := Bucket.behind(run)) and (copy := RunCopy(bucket, run)).state().depth < depth:
        copy.pull(depth)


def fetch_checkpoint(checkpoint: Path) -> None:
    if bucket := Bucket.behind(checkpoint):
        RunCopy(bucket, checkpoint.parents[1]).pull(Depth.RESULTS, also=checkpoint)


def files_of(run: Path) -> dict[Path, int]:
    """With their sizes, whether or not they have been downloaded."""
    bucket = Bucket.behind(run)
    files = RunCopy(bucket, run).newest()[1].files if bucket else {}
    return {run / name: entry.size for name, entry in files.items()}


def withdraw(run: Path, files: Iterable[Path]) -> bool:
    """From the bucket, by whoever holds the run's lock. False if another machine has it now."""
    if bucket := Bucket.behind(run):
        try:
            Lease(RunCopy(bucket, run)).withdraw({f.relative_to(run).as_posix() for f in files})
        except (Changed, Lost):
            return False
    return True


def unpublish(files: Iterable[Path]) -> None:
    """Those of them that are `LOOSE`."""
    for file in (each for each in files if each.name in LOOSE):
        if bucket := Bucket.behind(file):
            bucket.delete([bucket.key(file)])


def publish(file: Path) -> None:
    """One of the `LOOSE` files, which has just been written. The last writer's stays."""
    if bucket := Bucket.behind(file):
        key = bucket.key(file)
        with writing(file), bucket.turn(key):
            bucket.note(key, "etag").write_text("")  # if this fails, the bucket's comes back
            etag = bucket.write(key, file)
            bucket.note(key, "etag").write_text(etag)


def leasing(run: Path) -> AbstractContextManager[Lease | None]:
    bucket = Bucket.behind(run)
    return Lease(RunCopy(bucket, run)) if bucket else nullcontext()


def _refresh(bucket: Bucket, folder: Path, objects: list[Object]) -> None:
    runs: dict[Path, list[Object]] = defaultdict(list)
    loose: dict[Path, Object | None] = {}
    for here, _, names in os.walk(bucket.mirror / bucket.key(folder)):  # these may be deleted there
        runs |= {Path(here): []} if STATE in names else {}
        loose |= {Path(here, name): None for name in names if name in LOOSE}
    for each in (each for each in objects if is_plain(each.key)):
        path = bucket.mirror / each.key
        if path.parent.name == OBJECTS:
            runs[path.parent.parent].append(each)
        elif path.name in LOOSE:
            loose[path] = each
    copies = {RunCopy(bucket, path): newest_in(own) for path, own in runs.items()}
    stale = [
        copy
        for copy, head in copies.items()
        if head is None or copy.state().version != version_of(head)
    ]
    with ThreadPoolExecutor(_DOWNLOADERS) as threads:
        try:
            list(threads.map(_catch_up, stale))
            list(threads.map(partial(_copy_loose, bucket), loose, loose.values()))
        finally:
            threads.shutdown(cancel_futures=True)


def _catch_up(copy: RunCopy) -> None:
    try:
        if copy.state().token:
            _recover(copy)
        copy.pull(Depth.RESULTS)
    except Busy:
        pass  # it is training on this machine
    except Unreachable:
        raise
    except StorageError as error:  # the other runs can still be used
        log.warning("Passing over a run: %s", error)


def _recover(copy: RunCopy) -> None:
    """Uploads a run that a kill or an outage has left ahead of the bucket."""
    # The turn keeps another command from taking this for a run in training.
    with writing(copy.path), copy.bucket.turn(copy.url), holding(copy.path, patience=0):
        last = copy.newest()[1]
        if last.seconds and last.token == copy.state().token:
            with Lease(copy):
                log.info("Uploading what an earlier command left in %s", copy.path)


def _copy_loose(bucket: Bucket, file: Path, there: Object | None) -> None:
    key = bucket.key(file)
    with writing(file), bucket.turn(key), suppress(Missing):
        note = bucket.note(key, "etag")
        etag = note.read_text() if note.exists() else None
        if there is None and etag and not _is_there(bucket, key):
            file.unlink(missing_ok=True)
        elif there and not (there.etag == etag and file.exists()):
            file.parent.mkdir(parents=True, exist_ok=True)
            with replacing(file) as draft:
                draft.write_bytes(bucket.read(key))
            note.write_text(there.etag)


def _is_there(bucket: Bucket, key: str) -> bool:
    """Another process may have published it since the bucket was listed."""
    with suppress(Missing):
        bucket.read(key)
        return True
    return False

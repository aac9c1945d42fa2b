"""The one writer of a run in a bucket.

Whoever creates the next manifest owns the run, and a writer that finds another's there has lost
it. Clocks only decide when to try for a run, so a wrong one cannot let two writers commit.
"""

import logging
import math
import os
import shutil
import socket
import threading
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from secrets import token_hex
from typing import Self

from stoker.errors import StorageError
from stoker.io.files import digest_file, writing
from stoker.runs.folder import ELSEWHERE
from stoker.runs.remote.bucket import Missing, Object, Unreachable, seconds_from
from stoker.runs.remote.manifest import (
    Entry,
    Manifest,
    lease_of,
    manifest_name,
    newest_in,
    number_of,
)
from stoker.runs.remote.run_copy import LARGE, Depth, RunCopy, State, stamp_of, version_of
from stoker.state.checkpoints import DRAFT

_OUTBOX = ".outbox"
_BEATS = 4  # in the length of a lease
_CHECKS = 10

Snapshot = Mapping[str, str]
"""The stamp of each file. The outbox holds the content of those that the bucket lacks."""

log = logging.getLogger(__name__)


class Changed(StorageError):
    """Another machine has written to the run since this one chose it."""


class Lost(StorageError):
    """This writer can commit no more."""


class Lease:
    """For whoever holds the folder's own lock. One thread uploads, and one renews the lease."""

    def __init__(self, copy: RunCopy) -> None:
        self._copy, self._bucket, self._outbox = copy, copy.bucket, copy.path / _OUTBOX
        owner = f"process {os.getpid()} on {socket.gethostname()}"
        self._manifest = Manifest({}, token_hex(16), owner, seconds_from("STOKER_LEASE", 60))
        self._first = self._number = 0
        self._uploads: dict[tuple[str, str], Entry] = {}  # by name and stamp
        self._waiting: Snapshot | None = None
        self._error: Exception | None = None
        self._committing, self._packing = threading.Lock(), threading.Condition()
        self._is_closing, self._ended = False, threading.Event()
        self._uploader = threading.Thread(target=self._keep_uploading, daemon=True)

    def __enter__(self) -> Self:
        with writing(self._copy.path):
            self._acquire()
        self._uploader.start()
        threading.Thread(target=self._keep_renewing, daemon=True).start()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _frames: object) -> None:
        try:
            self._close()
        except StorageError as fault:
            with suppress(StorageError):
                self._note()
            if error is fault:
                return
            if not isinstance(fault, Lost):
                fault = StorageError(
                    f"{fault} All that was saved is in {self._copy.path}. The next command with "
                    "this address on this machine uploads it."
                )
            if not isinstance(error, Exception):  # a run that was stopped must not seem to be saved
                raise fault from None
            log.warning("%s", fault)
        finally:
            self._ended.set()

    def push(self) -> None:
        """The folder goes to the bucket as it is now. This does not wait for that."""
        if self._error:
            raise self._error
        with writing(self._outbox), self._packing:
            stamps = ((name, self._pack(name)) for name in self._copy.files())
            self._waiting = {name: stamp for name, stamp in stamps if stamp}
            self._packing.notify()

    def withdraw(self, names: Collection[str]) -> None:
        """In place of entering: one manifest without these files, so nothing is downloaded.

        It stays even if it is empty, to shut out an owner that was only thought to be dead.
        """
        head, last = self._copy.newest()
        if version_of(head) != self._copy.state().version:
            raise Changed(f"another machine has just written to {self._copy.url}")
        if head and last.seconds:
            self._outwait(head, last)
        self._number = number_of(head)
        self._first = self._number + 1
        files = {name: entry for name, entry in last.files.items() if name not in names}
        self._sweep_uploads(self._commit(files, after=last, is_last=True), files)

    def _acquire(self) -> None:
        copy, seen = self._copy, self._copy.state()
        head, last = copy.newest()
        if last.seconds and last.token == seen.token:  # this folder's own, as its lock is free
            self._manifest = replace(self._manifest, token=last.token)
        else:
            if head and last.seconds:
                self._outwait(head, last)
            copy.pull(Depth.CHECKPOINTS)
            if (now := copy.state()).version != seen.version or now.version != version_of(head):
                raise Changed(f"another machine has just written to {copy.url}. Try again.")
            seen = now
        with self._bucket.turn(copy.prefix):
            copy.note(State(None, self._manifest.token, seen.stamps))
            (copy.path / ELSEWHERE).unlink(missing_ok=True)
            self._number = number_of(head)
            try:
                keys = {each.key for each in self._commit(last.files, after=last)}
            except Lost:
                copy.note(State(stamps=seen.stamps))
                raise Changed(f"another machine has just taken {copy.url}") from None
        self._first = self._number
        if self._bucket.create(self._key(manifest_name(self._number)), self._manifest.to_bytes()):
            raise StorageError(
                f"the store of {copy.url} ignores If-None-Match, so it could not keep two writers "
                "apart. Use a newer version of it, or another."
            )
        for name, entry in last.files.items():
            if entry.upload in seen.stamps and self._key(entry.upload) in keys:
                self._uploads[name, seen.stamps[entry.upload]] = entry
        shutil.rmtree(self._outbox, ignore_errors=True)

    def _outwait(self, head: Object, last: Manifest) -> None:
        """Until the lease has run out, or the manifest is no longer the newest."""
        deadline = time.monotonic() + last.seconds - max(self._store_time() - head.written - 1, 0)
        if (left := deadline - time.monotonic()) > 0:
            text = "%s is held by %s. Waiting up to %d s to see whether that is still alive."
            log.warning(text, self._copy.url, last.owner, math.ceil(left))
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, last.seconds / _CHECKS, 2))
            newest, now = self._copy.newest()
            if newest != head:
                if now.seconds and "run.json" in last.files:
                    raise StorageError(
                        f"{self._copy.url} is locked: {now.owner} is training it. Wait for it to "
                        "end, or stop it."
                    )
                return
        log.info("Taking over %s from %s, which has gone silent.", self._copy.url, last.owner)

    def _store_time(self) -> float:
        """This machine's clock may be wrong."""
        self._bucket.create(key := self._key(f"clock-{token_hex(8)}"), b"now")
        listed = self._bucket.objects(self._copy.prefix)
        self._bucket.delete([key])
        return next((each.written for each in listed if each.key == key), 0)

    def _commit(
        self,
        files: Mapping[str, Entry] | None = None,
        *,
        after: Manifest | None = None,
        is_last: bool = False,
    ) -> list[Object]:
        """Gives what the run's prefix then holds. A lease's first comes `after` another's."""
        with self._committing:
            manifest = self._manifest if files is None else replace(self._manifest, files=files)
            manifest = replace(manifest, seconds=0) if is_last else manifest
            for _ in range(_CHECKS):
                if self._ended.is_set():
                    break
                key = self._key(manifest_name(self._number + 1))
                is_created = self._bucket.create(key, manifest.to_bytes())
                # Old manifests are deleted, so a number that was free may still be out of date.
                head = newest_in(objects := self._bucket.objects(self._copy.prefix))
                if head is None:
                    break
                try:
                    found = manifest if is_created and head.key == key else self._copy.read(head)
                except Missing:
                    continue
                if found.token != manifest.token and found != after:
                    break
                self._number = number_of(head)
                if found == manifest and head.key == key:
                    self._manifest = manifest
                    if is_last:
                        self._ended.set()
                    return objects
        raise Lost(
            f"{self._copy.url} was taken over by another machine, or deleted, so this one stops. "
            "Nothing that it has done since is kept."
        )

    def _pack(self, name: str) -> str | None:
        """Tensors are never changed in place, so a link keeps them. A log is, and is copied."""
        file = self._copy.path / name
        try:
            if (name, stamp := stamp_of(file)) in self._uploads:
                return stamp
            self._outbox.mkdir(exist_ok=True)
            if not (packed := self._packed(stamp)).exists():
                with suppress(OSError):  # not every file system has links
                    if file.suffix == ".safetensors":
                        packed.hardlink_to(file)
                if not packed.exists():
                    shutil.copyfile(file, self._outbox / DRAFT).replace(packed)
        except FileNotFoundError:
            return None
        return stamp

    def _keep_uploading(self) -> None:
        """Of the snapshots that come during an upload or an outage, only the newest is sent."""
        while True:
            with self._packing:
                self._packing.wait_for(lambda: self._waiting is not None or self._is_closing)
                if (snapshot := self._waiting) is None or self._ended.is_set():
                    return
            try:
                self._send(snapshot)
            except Exception as error:
                if self._is_closing or not isinstance(error, Unreachable):
                    self._error = error
                    return
                text = "%s is still out of reach. Training goes on, and is saved on this machine."
                log.warning(text, self._copy.url)

    def _send(self, snapshot: Snapshot) -> None:
        for name, stamp in snapshot.items():
            if (name, stamp) not in self._uploads:
                upload, file = f"{self._first}-{token_hex(12)}", self._packed(stamp)
                entry = Entry(upload, file.stat().st_size, digest_file(file))
                self._bucket.write(self._key(upload), file)
                self._uploads[name, stamp] = entry
        files = {name: self._uploads[name, stamp] for name, stamp in snapshot.items()}
        objects = self._commit(files)
        keys = {each.key for each in objects}
        if not keys.issuperset(self._key(each.upload) for each in files.values()):
            raise StorageError(f"files of {self._copy.url} were deleted while it was in use.")
        with self._packing:
            if self._waiting is snapshot:
                self._waiting = None
            self._uploads = {each: self._uploads[each] for each in snapshot.items()}
            needed = set(map(self._packed, (self._waiting or {}).values()))
            for file in set(self._outbox.glob("*")) - needed:
                file.unlink()
        self._sweep_uploads(objects, files)
        self._note()

    def _note(self, head: Object | None = None) -> None:
        """Only with the lease's last manifest, its `head`, does the folder match the bucket."""
        stamps = {entry.upload: stamp for (_, stamp), entry in self._uploads.items()}
        token = None if head else self._manifest.token
        with writing(self._copy.path), self._bucket.turn(self._copy.prefix):
            self._copy.note(State(version_of(head), token, stamps, Depth.CHECKPOINTS))

    def _sweep_uploads(self, objects: list[Object], files: Mapping[str, Entry]) -> None:
        """No later manifest can name an upload of this lease, or an earlier, that `files` lacks."""
        named = {self._key(each.upload) for each in files.values()}
        unnamed = (each for each in objects if each.key not in named)
        self._sweep(objects, [each for each in unnamed if 0 < lease_of(each) <= self._first])

    def _sweep(self, objects: list[Object], uploads: list[Object]) -> None:
        newest = number_of(newest_in(objects))
        manifests = [each for each in objects if 0 < number_of(each) < newest]
        with suppress(StorageError):  # the next commit tries again, and it only costs space
            self._bucket.delete([each.key for each in (*manifests, *uploads)])

    def _keep_renewing(self) -> None:
        while not (self._ended.wait(self._manifest.seconds / _BEATS) or self._error):
            try:
                self._sweep(self._commit(), [])
            except Unreachable:
                continue
            except StorageError as error:
                self._error = error

    def _close(self) -> None:
        try:
            self.push()
        finally:
            with self._packing:
                packed = sum(file.stat().st_size for file in self._outbox.glob("*"))
                self._is_closing = True
                self._packing.notify()
        if self._bucket.is_missed:
            log.warning("The run has ended, and waits for %s to answer.", self._copy.url)
        elif packed > LARGE:
            log.info("Uploading %s MB to %s", f"{packed / 1e6:,.0f}", self._copy.url)
        self._uploader.join()
        if self._error:
            raise self._error
        self._sweep(objects := self._commit(is_last=True), [])
        self._note(newest_in(objects))
        shutil.rmtree(self._outbox, ignore_errors=True)
        log.info("Saved to %s", self._copy.url)

    def _key(self, name: str) -> str:
        return f"{self._copy.prefix}/{name}"

    def _packed(self, stamp: str) -> Path:
        return self._outbox / stamp

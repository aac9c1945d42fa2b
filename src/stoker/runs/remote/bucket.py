"""An S3 bucket: which folder mirrors it, and requests that are tried again and tell of delays."""

import logging
import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

from filelock import FileLock

from stoker.errors import ConfigError, StorageError, needs_extra
from stoker.io.files import cache_folder, digest_text

if TYPE_CHECKING:
    from obstore.store import S3Store

T = TypeVar("T")

# Two letters or more, as one is a drive. A Path has lost the second slash.
_URL = re.compile(r"\s*([A-Za-z][A-Za-z0-9+.:-]+):[/\\]+(.*)", re.DOTALL)
_UNFIT = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_ADDRESS = r"https?://([^/@]*@)?([\w.-]+|\[[\w:.]+\])(:[0-9]+)?(/[\w./~%-]*)?"
_IN_HEADERS = ("AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION")
_SETTINGS = "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL"
_PASSING = ("408", "409", "429", "RequestTimeout", "IncompleteBody", "NoSuchUpload")
_PIECE = 32 << 20
_SLOW_SECONDS = 10.0
_FIRST_PATIENCE = 10.0
_MOST_DELETED = 1000

log = logging.getLogger(__name__)


class Unreachable(StorageError):
    """The store gives no answer, or says that the fault is its own."""


class Missing(StorageError):
    """There is no such object."""


@dataclass(frozen=True)
class Object:
    key: str
    size: int
    etag: str
    written: float
    """By the store's clock."""


def is_plain(name: str) -> bool:
    """Whether it stays below the folder that it is joined to, and means one file there."""
    return not _UNFIT.search(name) and all(
        part not in ("", "..") and Path(part).name == part for part in name.split("/")
    )


def mirror_of(given: str | Path) -> Path | None:
    """The folder that stands for a URL, or None for a path. No error quotes the URL."""
    if not (url := _URL.fullmatch(str(given))):
        return None
    if url[1].lower() != "s3":
        raise ConfigError(
            f"runs cannot be kept at a {url[1]}:// address. Name a folder, or s3://BUCKET/PREFIX."
        )
    name = (url[2].replace("\\", "/") if isinstance(given, Path) else url[2]).rstrip("/")
    if not (re.fullmatch(r"[A-Za-z0-9][\w.-]*(/[^?#]*)?", name, re.ASCII) and is_plain(name)):
        raise ConfigError(
            "runs cannot be kept at this address. Write it as s3://BUCKET/PREFIX, with no user, "
            f"password, port or query. The rest comes from {_SETTINGS}."
        )
    return _mirrors() / _store_name() / name


def seconds_from(variable: str, default: float) -> float:
    with suppress(ValueError):
        if 0 < (seconds := float(os.environ.get(variable) or default)) < math.inf:
            return seconds
    raise ConfigError(f"${variable} should be a number of seconds above 0")


class Bucket:
    """A key is the path of its file below `mirror`."""

    def __init__(self, mirror: Path) -> None:
        self.mirror = mirror
        self.patience = seconds_from("STOKER_PATIENCE", 300)
        """For how long a request is tried again."""
        self.is_missed = False
        """Whether the last request went unanswered."""

    @classmethod
    def behind(cls, path: Path) -> Self | None:
        """None for a path that is in no mirror."""
        try:
            path, mirrors = Path(os.path.realpath(path)), _mirrors()
        except (RuntimeError, ValueError):  # the user has no home, or no file has such a name
            return None
        parts = path.relative_to(mirrors).parts if path.is_relative_to(mirrors) else ()
        if len(parts) < 2:
            return None
        if parts[0] != _store_name():
            raise ConfigError(f"{path} mirrors another store than AWS_ENDPOINT_URL now names")
        return cls(mirrors.joinpath(*parts[:2]))

    def in_haste(self) -> Self:
        """For a first request, which more likely fails for a wrong address than for an outage."""
        hasty = type(self)(self.mirror)
        hasty.patience = min(self.patience, _FIRST_PATIENCE)
        return hasty

    def key(self, path: Path) -> str:
        return "/".join(Path(os.path.realpath(path)).relative_to(self.mirror).parts)

    def url(self, path: Path) -> str:
        return f"s3://{self.mirror.name}/{self.key(path)}".rstrip("/")

    def note(self, key: str, kind: str) -> Path:
        """A file about a key, where no run is looked for."""
        (notes := self.mirror.with_name(f".{self.mirror.name}")).mkdir(parents=True, exist_ok=True)
        return notes / f"{digest_text(key)}.{kind}"

    def turn(self, key: str) -> FileLock:
        """For the processes of this machine that would change a key's copy."""
        return FileLock(self.note(key, "lock"))

    def objects(self, folder: str) -> list[Object]:
        """At any depth."""
        listed = self._ask(lambda: self._store.list(folder or None, chunk_size=1000).collect())
        return [
            Object(m["path"], m["size"], m["e_tag"] or "", m["last_modified"].timestamp())
            for m in listed
        ]

    def folders(self, folder: str) -> Sequence[str]:
        return self._ask(lambda: self._store.list_with_delimiter(folder or None))["common_prefixes"]

    def read(self, key: str) -> bytes:
        return bytes(self._ask(lambda: self._store.get(key).bytes()))

    def pieces(self, key: str, size: int) -> Iterator[memoryview]:
        """Each is a request, so a dropped connection costs one piece."""
        for start in range(0, size, _PIECE):
            piece = partial(self._store.get_range, key, start=start, end=min(start + _PIECE, size))
            yield memoryview(self._ask(piece))

    def write(self, key: str, file: Path) -> str:
        """Gives the new ETag."""
        size = file.stat().st_size
        part = max(8 << 20, size // 9000)  # S3 takes 10,000 at most
        put = partial(self._store.put, key, file, chunk_size=part, max_concurrency=4)
        return self._ask(put, may_be_slow=size > part)["e_tag"] or ""

    def create(self, key: str, content: bytes) -> bool:
        """False if it is there already, if only by an earlier try whose answer was lost."""
        from obstore.exceptions import AlreadyExistsError, PreconditionError

        def put() -> bool:
            try:
                self._store.put(key, content, mode="create")
            except (AlreadyExistsError, PreconditionError):
                return False
            return True

        return self._ask(put)

    def delete(self, keys: Sequence[str]) -> None:
        for start in range(0, len(keys), _MOST_DELETED):
            with suppress(Missing):
                self._ask(partial(self._store.delete, keys[start : start + _MOST_DELETED]))

    @cached_property
    def _store(self) -> "S3Store":
        with needs_extra("remote", "keeping runs at s3://"):
            from obstore.store import S3Store
        _check_settings()
        return S3Store(
            self.mirror.name,
            client_options={
                "allow_http": _endpoint().startswith("http://"),
                "connect_timeout": "5s",
                "timeout": "120s",
            },
            retry_config={"max_retries": 3},  # in silence, and then `_ask` goes on aloud
        )

    def _ask(self, request: Callable[[], T], *, may_be_slow: bool = False) -> T:
        with needs_extra("remote", "keeping runs at s3://"):
            from obstore.exceptions import BaseError
        url, deadline, pause = self.url(self.mirror), time.monotonic() + self.patience, 0.1
        while True:
            slow = threading.Timer(_SLOW_SECONDS, log.warning, ["Still waiting for %s.", url])
            slow.daemon = True
            if not (may_be_slow or self.is_missed):
                slow.start()
            try:
                answer = request()
            except (BaseError, OSError) as error:
                # Never the library's own words, which may quote a key, a token or a password.
                fault = self._fault(error)
            else:
                if self.is_missed:
                    log.warning("%s answers again.", url)
                self.is_missed = False
                return answer
            finally:
                slow.cancel()
            if not isinstance(fault, Unreachable) or time.monotonic() > deadline:
                raise fault
            if not self.is_missed:
                log.warning("%s. Trying again.", str(fault).partition(". ")[0])
            self.is_missed = True
            time.sleep(pause := min(2 * pause, self.patience / 20, 5))

    def _fault(self, error: Exception) -> StorageError:
        url, text = self.url(self.mirror), str(error)
        status = re.search(r"status code: ([0-9]{3})", text)
        code = re.search(r"<Code>([A-Za-z]{1,60})</Code>", text)
        said = [match[1] for match in (status, code) if match]
        if "NoSuchBucket" in said:
            return StorageError(f"there is no bucket {url}. Create it, or check {_SETTINGS}.")
        if isinstance(error, FileNotFoundError) and "NoSuchUpload" not in said:
            return Missing(f"an object is missing from {url}")
        is_refused = status and (status[1] < "500" or status[1] == "501")
        if (is_refused and set(said).isdisjoint(_PASSING)) or "redirect" in text.lower():
            why = " ".join(said) or "it is in another region"
            return StorageError(f"{url} refuses a request ({why}). Check {_SETTINGS}.")
        why = " ".join(said) or "no answer"
        return Unreachable(f"{url} cannot be reached ({why}). Check the network, and {_SETTINGS}.")


def _check_settings() -> None:
    """The library would crash on these. No error quotes a value."""
    for name in (*_ENDPOINTS, *_IN_HEADERS):
        if re.search(r"[^!-~]", os.environ.get(name, "")):
            raise ConfigError(f"${name} has a space, a line end or another stray character in it")
    if _endpoint() and not re.fullmatch(_ADDRESS, _endpoint()):
        raise ConfigError("$AWS_ENDPOINT_URL should be an address, such as http://127.0.0.1:9000")


def _mirrors() -> Path:
    return Path(os.path.realpath(cache_folder() / "s3-mirror"))


def _endpoint() -> str:
    return next(filter(None, map(os.environ.get, _ENDPOINTS)), "")


def _store_name() -> str:
    """Two stores may each have a bucket of one name."""
    return digest_text(_endpoint().rstrip("/"))[:8] if _endpoint() else "s3"

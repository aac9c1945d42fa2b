"""The content of users' files: its encoding, its size, and how far a packed file may unpack."""

import gzip
import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stoker.errors import DataError

if TYPE_CHECKING:
    from zipfile import ZipFile

# A table's few accents cannot tell one legacy code page from the next, so only the commonest runs.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
SAMPLE_BYTES = 4 << 20
NOT_TEXT = "is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8."

# Sparse tables pack about 100 to 1, and a bomb over 1,000 to 1.
_MOST_GROWTH = 500
_ANY_GROWTH_BYTES = 64 << 20
_MOST_JSON_BYTES = 8 << 30


def encoding_of(content: bytes) -> str:
    """The codec for a file that starts so. What starts as ASCII is taken to go on as UTF-8."""
    if content.isascii() and b"\0" not in content:  # most files, and chardet is slow to start
        return "utf-8"
    import chardet

    found = chardet.detect(
        content,
        max_bytes=SAMPLE_BYTES,
        include_encodings=_ENCODINGS,
        no_match_encoding=None,
        compat_names=False,
    )["encoding"]
    return "utf-8" if found is None or found == "ascii" else found


def read_bytes(path: Path, most_bytes: int, what: str) -> bytearray:
    """A whole file, unpacked if its name ends in .gz."""
    content = bytearray()
    for piece in pieces_of(path, what):
        content += piece
        if max(len(content), path.stat().st_size) > most_bytes:
            raise DataError(f"{path} is too large: a {what} may hold at most {most_bytes:,} bytes.")
    return content


def read_text(path: Path, most_bytes: int, what: str) -> str:
    content = read_bytes(path, most_bytes, what)
    try:
        return content.decode(encoding_of(bytes(content[:SAMPLE_BYTES])))
    except UnicodeError:
        raise DataError(f"{path} {NOT_TEXT}") from None


def read_json(path: Path, what: str, each_object: Callable[[Any], Any] | None = None) -> Any:
    text = read_text(path, _MOST_JSON_BYTES, what)
    try:
        return json.loads(text, object_hook=each_object)
    except ValueError as error:
        raise DataError(f"cannot read {path} as JSON: {error}") from None
    except RecursionError:
        raise DataError(f"{path} is nested hundreds of levels deep, as no {what} is.") from None


def pieces_of(path: Path, what: str) -> Iterator[bytes]:
    """A file's content, for as long as it does not unpack as a bomb does."""
    size = 0
    try:
        with path.open("rb") as packed:
            file = gzip.GzipFile(fileobj=packed) if is_packed(path) else packed
            while piece := file.read(SAMPLE_BYTES):
                if file is not packed:
                    check_growth(path, packed.tell(), size := size + len(piece))
                yield piece
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"cannot read the {what} {path}: {cause}") from None


def is_packed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def check_archive(path: Path, archive: "ZipFile") -> int:
    """Returns its unpacked size. Python reads no more of a deflated part than the size stated."""
    parts = archive.infolist()
    if any(part.compress_type not in (0, zlib.DEFLATED) or part.flag_bits & 1 for part in parts):
        raise DataError(f"{path} has a password, or is packed in an unusual way. Save it again.")
    check_growth(path, path.stat().st_size, size := sum(part.file_size for part in parts))
    return size


def check_if_archive(path: Path) -> None:
    """For a file that a library is to read, and to name if it is damaged."""
    import zipfile

    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        check_archive(path, archive)


def most_unpacked(packed: int) -> int:
    return max(_ANY_GROWTH_BYTES, _MOST_GROWTH * packed)


def check_growth(path: Path | str, packed: int, unpacked: int) -> None:
    """Every reader of a packed format calls this, before it unpacks what it has been promised."""
    if unpacked > most_unpacked(packed):
        raise DataError(
            f"{path} unpacks to over {_MOST_GROWTH} times its size, as a decompression bomb does. "
            "If it is real data, save it as a plain file, without compression."
        )

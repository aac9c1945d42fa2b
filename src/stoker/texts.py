"""The text of users' files: its encoding, and how far a packed file may unpack."""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path

from stoker.errors import DataError

# A table's few accents cannot tell one legacy code page from the next, so only the commonest runs.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
SAMPLE_BYTES = 4 << 20
NOT_TEXT = "is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8."

# Sparse tables pack about 100 to 1, and a bomb over 1,000 to 1.
_MOST_GROWTH = 500
_ANY_GROWTH_BYTES = 64 << 20


def encoding_of(content: bytes) -> str:
    """The codec for a file that starts so. What starts as ASCII is taken to go on as UTF-8."""
    import chardet

    found = chardet.detect(
        content,
        max_bytes=SAMPLE_BYTES,
        include_encodings=_ENCODINGS,
        no_match_encoding=None,
        compat_names=False,
    )["encoding"]
    return "utf-8" if found is None or found == "ascii" else found


def read_text(path: Path, most_bytes: int, what: str) -> str:
    """A whole file, unpacked if its name ends in .gz."""
    content = bytearray()
    for piece in pieces_of(path, what):
        content += piece
        if max(len(content), path.stat().st_size) > most_bytes:
            raise DataError(f"{path} is too large: a {what} may hold at most {most_bytes:,} bytes.")
    try:
        return content.decode(encoding_of(bytes(content[:SAMPLE_BYTES])))
    except UnicodeError:
        raise DataError(f"{path} {NOT_TEXT}") from None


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


def check_growth(path: Path, packed: int, unpacked: int) -> None:
    if unpacked > max(_ANY_GROWTH_BYTES, _MOST_GROWTH * packed):
        raise DataError(
            f"{path} unpacks to over {_MOST_GROWTH} times its size, as a decompression bomb does. "
            "If it is real data, save it as a plain file."
        )

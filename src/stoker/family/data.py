"""For opening a family's data, and for the cache of decoded samples. No torch."""

from stoker.data.cache import (
    Earlier,
    Layout,
    Rows,
    cached_files,
    cached_rows,
    decoded_blocks,
    file_digests,
    passing_rows,
)
from stoker.data.classes import ClassMap
from stoker.data.opened import Decodable, Files, Part, Source

__all__ = [
    "ClassMap",
    "Decodable",
    "Earlier",
    "Files",
    "Layout",
    "Part",
    "Rows",
    "Source",
    "cached_files",
    "cached_rows",
    "decoded_blocks",
    "file_digests",
    "passing_rows",
]

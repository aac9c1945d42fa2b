"""For opening a family's data, and for the cache of decoded samples. No torch."""

from stoker.data.cache import (
    Earlier,
    Layout,
    Rows,
    UnreadableSamples,
    cached_arrays,
    cached_files,
    cached_rows,
    decoded_blocks,
    file_digests,
    passing_rows,
)
from stoker.data.classes import ClassMap, lookalike_notes
from stoker.data.hashing import Hashes, cell_hashes, singles_out, value_bits
from stoker.data.kinds import (
    TwoReadings,
    are_class_numbers,
    is_even_run,
    kind_of,
    kind_of_labels,
    kind_of_numbers,
    mean_and_scale,
    two_readings,
)
from stoker.data.opened import Decodable, Files, Index, Part, Source
from stoker.data.positive import positive_class
from stoker.state.seeds import derive_seed

__all__ = [
    "ClassMap",
    "Decodable",
    "Earlier",
    "Files",
    "Hashes",
    "Index",
    "Layout",
    "Part",
    "Rows",
    "Source",
    "TwoReadings",
    "UnreadableSamples",
    "are_class_numbers",
    "cached_arrays",
    "cached_files",
    "cached_rows",
    "cell_hashes",
    "decoded_blocks",
    "derive_seed",
    "file_digests",
    "is_even_run",
    "kind_of",
    "kind_of_labels",
    "kind_of_numbers",
    "lookalike_notes",
    "mean_and_scale",
    "passing_rows",
    "positive_class",
    "singles_out",
    "two_readings",
    "value_bits",
]

"""What identifies the data sets of `datasets` and the tokenizers of `transformers`."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_128

from stoker.data.huggingface import RowStream, is_a, is_arrow

_MOST_BYTES = 1 << 31  # that are hashed at every start
_OF_A_PROCESS = ("deprecation_warnings", "init_kwargs", "name_or_path", "_tokenizer")


def contents(value: Any) -> tuple[list[Any], str | None] | None:
    """What stands for one of these in a digest, with any doubt. None for other objects."""
    if is_arrow(value):
        return _of_rows(value)
    if isinstance(value, RowStream):
        return [value.rows], None
    if is_a(value, "datasets.iterable_dataset", "IterableDataset"):
        parts = [value._ex_iterable, value._formatting, value._distributed]
        return parts, "what a stream reads cannot be known"
    if is_a(value, "datasets.iterable_dataset", "_BaseExamplesIterable"):
        settings = {k: v for k, v in vars(value).items() if k != "_state_dict"}
        seeds = {
            k: v.bit_generator.state for k, v in settings.items() if hasattr(v, "bit_generator")
        }
        return [type(value), settings | seeds], None
    if is_a(value, "transformers.tokenization_utils_base", "PreTrainedTokenizerBase"):
        settings = {k: v for k, v in vars(value).items() if k not in _OF_A_PROCESS}
        if backend := vars(value).get("_tokenizer"):  # each call sets these two anew
            settings["backend"] = json.loads(backend.to_str()) | {"padding": 0, "truncation": 0}
            settings["backend"] = json.dumps(settings["backend"])
        return [type(value), settings], None
    return None


def _of_rows(data: Any) -> tuple[list[Any], str | None]:
    """Its own fingerprint is random after a `map` that cannot be pickled, and leaves out a
    transform. So the rows are hashed, unless they lie in files that are too large for that."""
    form, doubt = data.format, None
    if form["type"] == "custom":
        doubt = "what the data set's transform reads cannot be known"
    files = [Path(each["filename"]).stat() for each in data.cache_files]
    is_large = bool(files) and data.data.nbytes > _MOST_BYTES
    digest = xxh3_128()
    for rows in data.with_format("arrow").iter(batch_size=1024):
        if any(_names_files(part) for column in rows.columns for part in column.chunks):
            doubt = "the files that the data set names cannot be known"
        if is_large:
            digest.update(
                repr([data._fingerprint, [(f.st_size, f.st_mtime) for f in files]]).encode()
            )
            break
        for batch in rows.take(np.arange(len(rows))).to_batches():  # laid out afresh
            digest.update(batch.serialize())
    return [digest.hexdigest(), repr(data.features), form], doubt


def _names_files(array: Any) -> bool:
    """Pictures and sounds are `{bytes, path}`, and are read from the path if they have no bytes."""
    if hasattr(array.type, "value_type"):
        return hasattr(array, "values") and _names_files(array.values)
    names = [array.type.field(n).name for n in range(array.type.num_fields)]
    if names == ["bytes", "path"]:
        return bool(array.field("bytes").null_count > array.null_count)
    return any(_names_files(array.field(name)) for name in names)

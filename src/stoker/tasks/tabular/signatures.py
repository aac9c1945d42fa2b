"""Hashes that know a row again, in another split or another table, whatever its format."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from stoker.errors import DataError
from stoker.family.data import Hashes, Index, cell_hashes, singles_out, value_bits
from stoker.io.tables import Table
from stoker.io.tables.cells import Cells, Column, Conventions
from stoker.io.tables.dates import read_seconds
from stoker.io.tables.times import duration_unit, read_durations, read_times, time_unit

Roles = Mapping[str, str]
"""The columns that a hash covers, each with how it is read. As JSON, it is a signature's kind."""

_PLACE = {"": "place"}
_SAMPLE = 2048


@dataclass(frozen=True)
class InputHashes:
    """Of all the rows of a table."""

    roles: Roles
    sums: Hashes  # (rows,)
    samples: Mapping[str, Hashes]  # some of each column's


def read_and_hash(
    table: Table, conventions: Conventions, names: Sequence[str], roles: Roles
) -> tuple[list[Cells], InputHashes]:
    """Whole columns, and in the same pass the hashes of those in `roles`."""
    table.check_summaries(names)
    columns = [Column(table, name, conventions) for name in roles]
    chunks, sums = [], bytearray()  # which grows in place
    samples: dict[str, list[Hashes]] = {name: [] for name in roles}
    for start, block in table.blocks([*names, *roles]):
        rows = np.arange(start, start + len(block[0]))
        picks = np.flatnonzero(rows % (rows // _SAMPLE + 1) == 0)  # as the length is not yet known
        chunks.append(block[: len(names)])
        total = np.zeros(len(rows), np.uint64)
        for column, values in zip(columns, block[len(names) :], strict=True):
            total += (hashes := _hashes(Cells(column, values, rows), roles))
            samples[column.name].append(hashes[picks])
        sums += total.data
    joined = {name: np.concatenate(parts) for name, parts in samples.items()}
    inputs = InputHashes(roles, np.frombuffer(sums, np.uint64), joined)
    return [
        Cells(Column(table, name, conventions), pa.chunked_array(parts), range(len(inputs.sums)))
        for name, *parts in zip(names, *chunks, strict=True)
    ], inputs


@dataclass(frozen=True)
class RowHasher:
    table: Table
    conventions: Conventions
    places: Index  # (rows,) in the table, sorted

    def choose(
        self, inputs: InputHashes, counters: Collection[str], targets: Roles, id: Roles
    ) -> tuple[str, Hashes, bool]:
        """The kind, the hashes, and whether rows with the same are the same sample.

        The inputs alone serve where they tell samples apart, and then find replicates too. Where
        even the targets leave many rows alike, a row is known by its id or its place.
        """
        count, roles = len(self.places), dict(inputs.roles)
        sums = inputs.sums if len(inputs.sums) == count else inputs.sums[self.places]
        if counted := {name: roles.pop(name) for name in counters if roles.get(name) == "number"}:
            sums = sums - self.hashes(counted)
        samples = [inputs.samples[name] for name in roles]
        if singles_out(samples, count):
            return _kind(roles), sums, True
        roles, of_targets = {**roles, **targets}, self.hashes(targets)
        sums = sums + of_targets
        is_telling = singles_out([*samples, of_targets[:: count // (4 * _SAMPLE) + 1]], count)
        # A designed experiment has few levels, and yet each row once.
        if is_telling or len(np.unique(sums)) == count:
            return _kind(roles), sums, is_telling
        return _kind({**roles, **(id or _PLACE)}), sums + self.hashes(id or _PLACE), False

    def signatures(self, kinds: Collection[str]) -> dict[str, Hashes]:
        """Those whose columns the table has."""
        wanted = {kind: json.loads(kind) for kind in kinds if kind.startswith("{")}
        return {
            kind: self.hashes(roles)
            for kind, roles in wanted.items()
            if all(self.table.find(name) for name in roles.keys() - _PLACE.keys())
        }

    def hashes(self, roles: Roles) -> Hashes:
        sums = np.zeros(len(self.places), np.uint64)
        if _PLACE.keys() <= roles.keys():
            sums += cell_hashes(self.places.astype(np.uint64), "")
        names = [name for name in roles if name not in _PLACE]
        columns = [Column(self.table, name, self.conventions) for name in names]
        for start, block in self.table.blocks(names) if names else ():
            whole = range(start, start + len(block[0]))
            rows = slice(*np.searchsorted(self.places, [whole.start, whole.stop]))
            picks = self.places[rows] - start
            for column, values in zip(columns, block, strict=True):
                hashes = _hashes(Cells(column, values, whole), roles)
                sums[rows] += hashes if len(picks) == len(hashes) else hashes[picks]
        return sums


def _hashes(cells: Cells, roles: Roles) -> Hashes:
    return cell_hashes(_bits(cells, roles[cells.name]), cells.name)


def _kind(roles: Roles) -> str:
    return json.dumps(roles, sort_keys=True)


def _bits(cells: Cells, role: str) -> NDArray[np.unsignedinteger[Any]]:
    """Never an error: a cell that cannot be read is for the encoder to name."""
    if role == "number":
        return value_bits(cells.parsed[0])
    if role == "date":
        with suppress(DataError):
            return np.nan_to_num(read_seconds(cells, None)).view(np.uint64)
    if role == "time":
        with suppress(DataError):
            return value_bits(read_times(cells, time_unit(cells)))
    if role == "duration":
        with suppress(DataError):
            return value_bits(read_durations(cells, duration_unit(cells)))
    levels = cells.levels()
    digests = [xxh3_64_intdigest(key.encode()) for key in levels.keys]
    return np.array([*digests, 0], np.uint64)[levels.codes]

"""Hashes that know a row again, in another split or another table, whatever its format."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from stoker.errors import DataError
from stoker.family.data import Hashes, Index, cell_hashes, singles_out, value_bits
from stoker.io.tables import Table
from stoker.io.tables.cells import Cells, Column, Conventions
from stoker.io.tables.dates import read_seconds

Roles = Mapping[str, str]
"""The columns that a hash covers, each with how it is read. As JSON, it is a signature's kind."""

_PLACE = {"": "place"}
_SAMPLE = 8192


@dataclass(frozen=True)
class RowHasher:
    table: Table
    conventions: Conventions
    places: Index  # (rows,) in the table, sorted

    def choose(self, inputs: Roles, targets: Roles, id: Roles) -> tuple[str, Hashes, bool]:
        """The kind, the hashes, and whether rows with the same are the same sample.

        The inputs alone serve where they tell samples apart, and then find replicates too. Where
        even the targets do not help, a row is known by its id or its place.
        """
        roles, stride = {**inputs, **targets}, max(len(self.places) // _SAMPLE, 1)
        sums = np.zeros((2, len(self.places)), np.uint64)
        samples: dict[str, list[Hashes]] = {name: [] for name in roles}
        for rows, name, hashes in self._cells(roles):
            sums[int(name in targets), rows] += hashes
            samples[name].append(hashes[::stride].copy())

        def suffice(names: Roles) -> bool:
            return singles_out((np.concatenate(samples[name]) for name in names), len(self.places))

        if suffice(inputs):
            return _kind(inputs), sums[0].copy(), True
        if suffice(roles):
            return _kind(roles), sums.sum(0), True
        return _kind({**roles, **(id or _PLACE)}), sums.sum(0) + self.hashes(id or _PLACE), False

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
        for rows, _, hashes in self._cells({k: v for k, v in roles.items() if k not in _PLACE}):
            sums[rows] += hashes
        return sums

    def _cells(self, roles: Roles) -> Iterator[tuple[slice, str, Hashes]]:
        columns = [Column(self.table, name, self.conventions) for name in roles]
        for start, block in self.table.blocks([*roles]) if roles else ():
            whole = range(start, start + len(block[0]))
            rows = slice(*np.searchsorted(self.places, [whole.start, whole.stop]))
            picks = self.places[rows] - start
            for column, values in zip(columns, block, strict=True):
                bits = _bits(Cells(column, values, whole), roles[column.name])
                bits = bits if len(picks) == len(bits) else bits[picks]
                yield rows, column.name, cell_hashes(bits, column.name)


def _kind(roles: Roles) -> str:
    return json.dumps(roles, sort_keys=True)


def _bits(cells: Cells, role: str) -> NDArray[np.unsignedinteger[Any]]:
    """Never an error: a cell that cannot be read is for the encoder to name."""
    if role == "number":
        return value_bits(cells.parsed[0])
    if role == "date":
        with suppress(DataError):
            return np.nan_to_num(read_seconds(cells, None)).view(np.uint64)
    levels = cells.levels()
    digests = [xxh3_64_intdigest(key.encode()) for key in levels.keys]
    return np.array([*digests, 0], np.uint64)[levels.codes]

"""The same clips with an amount each, from a table with the columns file, hertz and room."""

import csv
from pathlib import Path

from sounds import Sounds

from stoker.family.data import Files
from stoker.family.training import Amounts


class Pitch(Sounds):
    Target = Amounts

    @classmethod
    def open(cls, data, source, split, labelled):
        table = Path(source)
        with table.open(newline="") as file:
            rows = list(csv.DictReader(file))
        return Files(
            title=str(table),
            paths=[table.parent / row["file"] for row in rows],
            names=[row["file"] for row in rows],
            labels=[row["hertz"] for row in rows] if labelled else None,
            columns={"room": [row["room"] for row in rows]} if labelled else {},
        )

"""One structure from a file or from Python, checked to be an ordered crystal. No torch."""

import io
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
from ase import Atoms

from stoker.errors import DataError, Unreadable
from stoker.io.spreadsheets import table_suffix
from stoker.io.text import read_text

XYZ = (".xyz", ".extxyz")

_MOST_BYTES = 4 << 30
_LEAST_VOLUME = 1.0  # Å³ an atom. Diamond has 5.7, and a cell in nanometres far less.
_NAMES = re.compile(r"\.(cif|vasp|(ext)?xyz)(\.gz)?$|(pos|cont)car[^/\\]*$", re.I)


def is_structure(value: Any) -> bool:
    """Of ASE or of pymatgen, whose dicts count too, or the name of a file that holds one."""
    if isinstance(value, str | Path):
        return bool(_NAMES.search(str(value).strip()))
    if isinstance(value, dict):
        return "sites" in value
    return isinstance(value, Atoms) or hasattr(type(value), "sites")


@contextmanager
def explaining() -> Iterator[None]:
    """The parsers raise whatever a damaged file leads them to."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (Unreadable, ImportError):
        raise
    except DataError as error:
        raise Unreadable(str(error)) from None
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
        raise Unreadable(f"it is damaged, or is no structure ({cause})") from None


def frames_in(path: Path) -> list[Atoms]:
    text = read_text(path, _MOST_BYTES, "XYZ file")
    lines = text.strip().splitlines()
    frames: list[Atoms] = ase.io.read(io.StringIO("\n".join(lines) + "\n"), ":", "extxyz")
    if (read := sum(len(each) + 2 for each in frames)) < len(lines):  # ASE stops at a blank line
        raise Unreadable(f"line {read + 1} is blank. Remove it")
    return frames


def crystal_of(item: Any) -> Atoms:
    if item is None:
        raise Unreadable("its cell in the table is empty")
    if not (isinstance(item, str) or is_structure(item)):
        raise Unreadable(f"expected a path, Atoms or a Structure, not {item!r:.60}")
    with explaining():
        atoms = _atoms_of(_read(Path(item)) if isinstance(item, str) else item)
    if not (len(atoms) and atoms.numbers.all()):
        raise Unreadable("it has no atoms, or some are of no element")
    if not (np.isfinite(atoms.positions).all() and np.isfinite(atoms.cell.array).all()):
        raise Unreadable("some of its coordinates are not numbers")
    if np.linalg.matrix_rank(atoms.cell.array[atoms.pbc]) < max(atoms.pbc.sum(), 1):
        raise Unreadable("it has no periodic cell. Give it a lattice and, in ASE, pbc=True")
    if atoms.pbc.all() and (volume := atoms.cell.volume / len(atoms)) < _LEAST_VOLUME:
        raise Unreadable(f"its cell has {volume:.2g} Å³ for each atom. Give lengths in ångströms")
    return atoms


def _read(path: Path) -> Any:
    if not path.is_file():
        raise Unreadable("there is no such file")
    if table_suffix(path) in XYZ:
        return _only(frames_in(path))
    text = "\n".join(read_text(path, _MOST_BYTES, "structure").splitlines()) + "\n"
    if not text.strip():
        raise Unreadable("it is empty")
    if text.lstrip().startswith("{"):
        return json.loads(text)
    if re.search(r"^\s*(data_|loop_|_cell_)", text.partition("\n")[2], re.M):
        return _cif(text)
    return _poscar(text)


def _poscar(text: str) -> Any:
    """VASP 4 has no line of elements, and ASE would find some in any comment."""
    comment, *lines = text.splitlines()
    if len(lines) > 4 and (counts := lines[4].split()) and counts[0].isdigit():
        symbols = rf"(\s*[A-Z][a-z]?\d*){{{len(counts)}}}\s*"
        if not re.fullmatch(symbols, comment):
            raise Unreadable("it names no elements. Add them in a line above their counts")
    return ase.io.read(io.StringIO(text), format="vasp")


def _cif(text: str) -> Any:
    from pymatgen.io.cif import CifParser  # slow to import

    if "_cell_length_a" not in text:
        raise Unreadable("it has no periodic cell (_cell_length_a and the like)")
    # The images of a site that is given to three decimals must still fall together.
    parser = CifParser.from_str(
        text, site_tolerance=2e-3, occupancy_tolerance=np.inf, check_cif=False
    )
    structure = _only(parser.parse_structures(primitive=False, on_error="raise"))
    names_a_group = re.search(r"space_?group\S*(name_H|number)\S*\s+['\"]?(?!P ?1\b|1\b)\w", text)
    if names_a_group and any("Defaulting to P1" in each for each in parser.warnings):
        raise Unreadable("its space group is not known. List its symmetry operations")
    if structure.is_ordered and (fault := parser.check(structure)) and "Cannot" not in fault:
        raise Unreadable(
            f"its atoms, {structure.formula}, do not add up to its _chemical_formula. Complete "
            "them, or correct the formula"
        )
    return structure


def _only(structures: list[Any]) -> Any:
    if len(structures) != 1:
        raise Unreadable(f"it holds {len(structures)} structures. Give each a file of its own")
    return structures[0]


def _atoms_of(item: Any) -> Atoms:
    if isinstance(item, Atoms):
        _require_order(list(item.info.get("occupancy", {}).values()))
        return item
    item = item if isinstance(item, dict) else item.as_dict()
    sites = [{s["element"]: s.get("occu", 1) for s in site["species"]} for site in item["sites"]]
    _require_order(sites)
    symbols = ["H" if symbol in ("D", "T") else symbol for (symbol,) in sites]
    if "lattice" not in item:
        return Atoms(symbols)
    cell, pbc = item["lattice"]["matrix"], item["lattice"].get("pbc", True)
    return Atoms(symbols, scaled_positions=[s["abc"] for s in item["sites"]], cell=cell, pbc=pbc)


def _require_order(sites: list[dict[str, float]]) -> None:
    for site in sites:
        if len(site) != 1 or abs(sum(site.values()) - 1) > 1e-3:
            shares = ", ".join(f"{element} {share:g}" for element, share in site.items())
            raise Unreadable(f"a site has partial occupancy ({shares}). Give an ordered supercell")

"""Chemical formulas: each element's share of the atoms, and what the elements are like."""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from stoker.errors import needs_extra
from stoker.io.tables.cells import Cells, Floats

_PERIODIC_TABLE = """
    H He Li Be B C N O F Ne Na Mg Al Si P S Cl Ar K Ca Sc Ti V Cr Mn Fe Co Ni Cu Zn Ga Ge As Se Br
    Kr Rb Sr Y Zr Nb Mo Tc Ru Rh Pd Ag Cd In Sn Sb Te I Xe Cs Ba La Ce Pr Nd Pm Sm Eu Gd Tb Dy Ho Er
    Tm Yb Lu Hf Ta W Re Os Ir Pt Au Hg Tl Pb Bi Po At Rn Fr Ra Ac Th Pa U Np Pu Am Cm Bk Cf Es Fm Md
    No Lr Rf Db Sg Bh Hs Mt Ds Rg Cn Nh Fl Mc Lv Ts Og
"""
SYMBOLS = _PERIODIC_TABLE.split()
ELEMENTS = frozenset(SYMBOLS)

_MEASURED = 103  # of the elements beyond lawrencium, next to nothing is known
_PROPERTIES = """
    Z row group mendeleev_no X ionization_energy electron_affinity atomic_radius molar_volume
    average_ionic_radius melting_point thermal_conductivity min_oxidation_state max_oxidation_state
    is_metal
""".split()  # noqa: SIM905

_AMOUNT = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e-[0-9]{1,2})?"
_TOKEN = re.compile(rf"\s*(?:([(\[{{])|([A-Z][a-z]?|[)\]}}])({_AMOUNT})?)")
_LEADING_AMOUNT = re.compile(rf"\s*({_AMOUNT})?")
# A full stop is a decimal point, except before water that follows no digit: "Ca(OH)Cl.2H2O".
_ADDUCT = re.compile(r"[·•⋅∙*]|(?<![0-9(])\.(?=[0-9]*H2O$)")
_DOUBTFUL_HYDRATE = re.compile(r"[0-9]\.[0-9]*H2O$")
_SUBSCRIPTS = str.maketrans("₀₁₂₃₄₅₆₇₈₉", "0123456789")
_CLOSER = {"(": ")", "[": "]", "{": "}"}


def parse_formula(text: str) -> dict[str, float] | None:
    """Element fractions that sum to 1, or None if the text is not clearly a formula.

    Brackets nest, and hydrates follow a raised dot or a star, as in `CuSO4·5H2O`. `CuSO4.5H2O`
    is refused, since it may as well hold 4.5 oxygen atoms.
    """
    text = text.translate(_SUBSCRIPTS)
    atoms: defaultdict[str, float] = defaultdict(float)
    for place, part in enumerate(_ADDUCT.split(text)):
        lead = _LEADING_AMOUNT.match(part)
        assert lead is not None  # the pattern matches the empty text
        body = part[lead.end() :].strip()
        counts = _count_atoms(body)
        if not counts or (lead[1] and place == 0) or _DOUBTFUL_HYDRATE.search(body):
            return None
        for element, count in counts.items():
            atoms[element] += count * float(lead[1] or 1)
    total = sum(atoms.values())
    return {element: n / total for element, n in atoms.items()} if 0 < total < np.inf else None


def look_like_formulas(texts: Sequence[str]) -> bool:
    """Whether distinct texts are formulas beyond doubt. "NO", "CO" and "B52" alone are not."""
    formulas = [formula for text in texts if (formula := parse_formula(text))]
    return (
        len(formulas) >= max(5, 0.9 * len(texts))
        and sum(len(formula) > 1 for formula in formulas) > len(texts) / 2
        and len(set().union(*formulas)) >= 3
        and any(not (text.isalpha() and text.isupper()) for text in texts)
    )


def element_fractions(cells: Cells) -> dict[str, Floats]:
    """For each element that occurs, its fraction in each cell; NaN for gaps."""
    levels = cells.levels()  # without the gap words, since "Na" is sodium
    gaps = cells.levels(gap_words=True).codes < 0
    fractions: defaultdict[str, Floats] = defaultdict(lambda: np.zeros(len(levels.keys) + 1))
    for level, text in enumerate(levels.spellings):
        if formula := parse_formula(text):
            for element, fraction in formula.items():
                fractions[element][level] = fraction
        elif not gaps[cell := levels.first(level)]:
            raise cells.not_a(cell, "a chemical formula such as Fe0.9Ni0.1, Ca(OH)2 or CuSO4·5H2O")
    totals = sum(fractions.values(), np.zeros(len(levels.keys) + 1))
    return {
        element: np.where(totals > 0, fractions[element], np.nan)[levels.codes]
        for element in sorted(fractions)
    }


def element_properties() -> dict[str, list[float]]:
    """Each of pymatgen's, in the order of `SYMBOLS`. An unknown one is that of the nearest kin."""
    with needs_extra("materials", "the column type `composition`"):
        from pymatgen.core import Element

    with warnings.catch_warnings(action="ignore"):  # of each value that it lacks
        elements = [Element(symbol) for symbol in SYMBOLS[:_MEASURED]]
        rows = [_properties(element) for element in elements]
    table = np.array([[*row.values()] for row in rows], float)  # (elements, properties)
    kinship = np.array([element.mendeleev_no for element in elements])
    for values in table.T:
        known = np.flatnonzero(np.isfinite(values))
        values[:] = values[known[abs(kinship[:, None] - kinship[known]).argmin(axis=1)]]
    table = np.vstack([table, table[_MEASURED - 32 : len(SYMBOLS) - 32]])  # from the row above
    return dict(zip(rows[0], table.T.round(4).tolist(), strict=True))


def descriptors(
    fractions: Mapping[str, Floats], properties: Mapping[str, list[float]], rows: int
) -> dict[str, Floats]:
    """Statistics of each property over the atoms, after Ward et al. (2016). NaN for gaps."""
    shares = np.stack([*fractions.values()] or [np.full(rows, np.nan)], 1)  # (rows, elements)
    table = np.array([*properties.values()]).T[[*map(SYMBOLS.index, fractions or "H")]]
    # Summed element by element, so that a row's bits do not depend on the rest of its file.
    mean, deviation = np.zeros((2, rows, len(properties)))
    low, high = np.full((2, rows, len(properties)), np.nan)
    holders = [np.flatnonzero(share > 0) for share in shares.T]
    for share, values, has in zip(shares.T, table, holders, strict=True):
        mean[has] += share[has, None] * values
        low[has], high[has] = np.fmin(low[has], values), np.fmax(high[has], values)
    for share, values, has in zip(shares.T, table, holders, strict=True):
        deviation[has] += share[has, None] * abs(values - mean[has])
    statistics = {"mean": mean, "deviation": deviation, "lowest": low, "highest": high}
    parts = {
        "element count": (shares > 0).sum(axis=1),
        "entropy": -(shares * np.log(np.where(shares > 0, shares, 1))).sum(axis=1),
    } | {
        f"{statistic} {name}": values[:, place]
        for statistic, values in statistics.items()
        for place, name in enumerate(properties)
    }
    # Rounding keeps a property that all the elements share from seeming to vary.
    gaps = np.isnan(shares[:, 0])
    return {part: np.where(gaps, np.nan, values.round(9)) for part, values in parts.items()}


def are_one_system(fractions: Mapping[str, Floats]) -> bool:
    """Whether a formula has most of the elements, as in a family of alloys.

    Descriptors then only repeat the largest fractions, and drown out the traces that matter.
    """
    return len(fractions) > 4 and bool(np.mean([share > 0 for share in fractions.values()]) > 0.5)


def with_stand_ins(
    parts: Mapping[str, Floats], known: Collection[str], properties: Mapping[str, list[float]]
) -> dict[str, Floats]:
    """The share of each element that is not `known` is added to that of the one most like it."""
    values = np.array([*properties.values()]).T
    table = dict(zip(SYMBOLS, values / values.std(axis=0), strict=True))
    kin, merged = [symbol for symbol in SYMBOLS if symbol in known], dict(parts)
    for new in sorted(ELEMENTS & parts.keys() - {*kin}) if kin else ():
        nearest = min(kin, key=lambda symbol: np.abs(table[symbol] - table[new]).sum())
        merged[nearest] = merged.get(nearest, 0) + parts[new]
    return merged


def _properties(element: Any) -> dict[str, Any]:
    shells = element.full_electronic_structure  # of (number, letter, electrons)
    behind = {"s": 0, "p": 0, "d": 1, "f": 2}  # by how many rows a shell is filled late
    outer = dict.fromkeys(behind, 0) | {
        letter: count for number, letter, count in shells if number == element.row - behind[letter]
    }
    room = {"s": 2, "p": 6, "d": 10, "f": 14}
    unfilled = {letter: -count % room[letter] for letter, count in outer.items()}
    return {
        **{name: getattr(element, name) for name in _PROPERTIES},
        **{f"{letter} electrons": count for letter, count in outer.items()},
        **{f"{letter} vacancies": count for letter, count in unfilled.items()},
        "outer electrons": sum(outer.values()),
        "vacancies": sum(unfilled.values()),
        "odd electron": element.Z % 2,
        "usual charge": (element.common_oxidation_states or (0,))[0],
    }


def _count_atoms(text: str) -> dict[str, float] | None:
    groups: list[defaultdict[str, float]] = [defaultdict(float)]  # one for each open bracket
    closers = []
    position = 0
    while position < len(text):
        if not (token := _TOKEN.match(text, position)):
            return None
        position = token.end()
        opener, symbol, amount = token.groups()
        if opener:
            groups.append(defaultdict(float))
            closers.append(_CLOSER[opener])
        elif symbol in ELEMENTS:
            groups[-1][symbol] += float(amount or 1)
        elif closers and symbol == closers.pop():
            for element, count in groups.pop().items():
                groups[-1][element] += count * float(amount or 1)
        else:
            return None
    return None if closers else groups[0]

"""Chemical formulas as the fraction of atoms that each element supplies."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from stoker.io.tables.cells import Cells, Floats

_PERIODIC_TABLE = """
    H He Li Be B C N O F Ne Na Mg Al Si P S Cl Ar K Ca Sc Ti V Cr Mn Fe Co Ni Cu Zn Ga Ge As Se Br
    Kr Rb Sr Y Zr Nb Mo Tc Ru Rh Pd Ag Cd In Sn Sb Te I Xe Cs Ba La Ce Pr Nd Pm Sm Eu Gd Tb Dy Ho Er
    Tm Yb Lu Hf Ta W Re Os Ir Pt Au Hg Tl Pb Bi Po At Rn Fr Ra Ac Th Pa U Np Pu Am Cm Bk Cf Es Fm Md
    No Lr Rf Db Sg Bh Hs Mt Ds Rg Cn Nh Fl Mc Lv Ts Og
"""
ELEMENTS = frozenset(_PERIODIC_TABLE.split())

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

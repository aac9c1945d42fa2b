import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.tasks.tabular.formulas import ELEMENTS, look_like_formulas, parse_formula

quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)


def fractions(atoms):
    return pytest.approx({element: n / sum(atoms.values()) for element, n in atoms.items()})


@pytest.mark.parametrize(
    ("text", "atoms"),
    [
        ("H₂O", {"H": 2, "O": 1}),
        ("Co", {"Co": 1}),
        ("CO", {"C": 1, "O": 1}),
        ("Fe0.62 C.38", {"Fe": 0.62, "C": 0.38}),
        ("FeB1e-05", {"Fe": 1, "B": 1e-5}),
        ("K4[Fe(CN)6]", {"K": 4, "Fe": 1, "C": 6, "N": 6}),
        ("CuSO4·5H2O", {"Cu": 1, "S": 1, "O": 9, "H": 10}),
        ("CaSO4*0.5H2O", {"Ca": 1, "S": 1, "O": 4.5, "H": 1}),
        ("NaCl.2H2O", {"Na": 1, "Cl": 1, "O": 2, "H": 4}),
    ],
)
def test_known_formulas(text, atoms):
    assert parse_formula(text) == fractions(atoms)


@pytest.mark.parametrize("text", ["", "Xx2", "Fe(O", "FeO)", "(Fe]", "2Fe", "Fe0", "CuSO4.5H2O"])
def test_what_is_not_clearly_a_formula(text):
    assert parse_formula(text) is None


@quick
@given(st.dictionaries(st.sampled_from(sorted(ELEMENTS)), st.integers(1, 99), min_size=1))
def test_written_compositions_are_read_back(atoms):
    text = "".join(f"{element}{count}" for element, count in atoms.items())
    assert parse_formula(text) == fractions(atoms)
    assert parse_formula(f"[({text})2]3") == fractions(atoms)


@quick
@given(st.text("FeOH2.0()[]· ", max_size=12))
def test_any_text_gives_fractions_or_nothing(text):
    parsed = parse_formula(text)
    assert parsed is None or sum(parsed.values()) == pytest.approx(1)


def test_codes_are_not_taken_for_formulas():
    assert len(ELEMENTS) == 118
    assert look_like_formulas(["NaCl", "Fe2O3", "SiO2", "GaAs", "Si"])
    assert not look_like_formulas(["US", "NO", "CO", "CH", "CN", "IN"])
    assert not look_like_formulas(["C85", "B42", "F33", "C123", "B5"])

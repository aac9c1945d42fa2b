import csv
import io
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from support import cli

from stoker.report.formats import Column, Digits, Table, as_latex, as_markdown, as_text
from stoker.report.statistics import Spread

NAMES = ["a|b", "<b>x</b>", "*a* _b_ `c` ~~d~~", "[a](b) ![c](d)", "a\\|b&amp;", "a_b_c", "$1$"]


def test_markdown_renders_names_as_they_are():
    text = as_markdown(Table([Column("name", NAMES), Column("n", ["1"] * len(NAMES), True)]))
    page = ElementTree.fromstring(MarkdownIt("js-default", {"html": True}).render(text))
    assert [row[0].text for row in page.find("tbody")] == NAMES


def test_latex_escapes_its_own_signs():
    cells = ["[1] 5% & a_b#", r"\input{x}~^$", "a--b <c>", "1.0 ± 0.1"]
    lines = as_latex(Table([Column("name", cells)], "a\nb")).splitlines()
    assert lines[0] == r"% a\textbackslash{}nb"
    assert lines[5:9] == [
        r"{[}1{]} 5\% \& a\_b\# \\",
        r"\textbackslash{}input\{x\}\textasciitilde{}\textasciicircum{}\$ \\",
        r"a-{}-b \textless{}c\textgreater{} \\",
        r"1.0 $\pm$ 0.1 \\",
    ]


def test_text_is_aligned_and_holds_no_terminal_codes():
    table = Table([Column("a", ["名前", "\x1b[2J"]), Column("n", ["1", "10"], True)])
    assert as_text(table).splitlines()[2:] == ["名前      1", r"\x1b[2J  10"]


@pytest.mark.parametrize("command", ["list", "compare"])
def test_csv_keeps_names_as_text_and_numbers_as_numbers(write_run, command):
    write_run('=SUM(1,"2")', 1.0, 2.125, member=None)
    write_run("@b", 2.0, member=None, setting={"ema": "0.9"})
    rows = list(csv.DictReader(io.StringIO(cli(command, "--format", "csv").stdout)))
    assert [row["name"] for row in rows] == ['\'=SUM(1,"2")', "'@b"]
    assert float(rows[0]["test_r2"]) == -1.125


@pytest.mark.parametrize("form", ["text", "md", "latex", "csv"])
def test_a_name_that_is_not_utf8_is_spelled_out(write_run, form):
    write_run("g/caf\udce9")
    assert "udce9" in cli("compare", "--format", form).stdout


@pytest.mark.parametrize(
    ("mean", "std", "text"),
    [
        (43941.048, 312.5, "43,941 ± 312"),
        (0.871015, 0.00213, "0.8710 ± 0.0021"),
        (0.999912, 0.000021, "0.999912 ± 0.000021"),
        (3.2e-9, 1e-10, "3.200e-09 ± 1.000e-10"),
        (0.0, None, "0.000"),
    ],
)
def test_digits(mean, std, text):
    assert Digits.for_spreads([Spread(mean, std)]).spread(Spread(mean, std)) == text

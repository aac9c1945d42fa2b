"""Files that are too large or too deep are refused before they are expanded."""

import gzip
import zipfile
from pathlib import Path

import openpyxl
import pytest

from stoker.config.compose import compose
from stoker.data.tables import open_table
from stoker.errors import ConfigError, DataError
from stoker.tasks.detection.sources import read_annotations

LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))


@pytest.fixture
def small_allowance(monkeypatch):
    monkeypatch.setattr("stoker.texts._ANY_GROWTH_BYTES", 1 << 20)


def read(path):
    table = open_table(path)
    return table.read(table.names)


@pytest.mark.parametrize("filler", [b"0,0\n", b"\n"])
def test_a_gzip_bomb_of_a_table(saved, small_allowance, filler):
    with pytest.raises(DataError, match="500 times its size"):
        read(saved(gzip.compress(b"a,b\n1,2\n" + filler * (20_000_000 // len(filler))), "t.csv.gz"))


def test_a_line_without_end(saved):
    with pytest.raises(DataError, match="a line of over 16 MB"):
        read(saved(b"a" * (17 << 20)))


@pytest.mark.parametrize("name", ["t.csv.gz", "c.json.gz"])
def test_a_packed_file_that_was_cut_short(saved, name):
    path = saved(gzip.compress(b"a,b\n" + b"1,2\n" * 999)[:-20], name)
    with pytest.raises(DataError, match=name):
        read(path) if "csv" in name else read_annotations(path, "coco", None)


def test_a_zip_bomb_of_a_workbook_even_if_it_understates_its_size(workbook, small_allowance):
    path = workbook(data=[["a", "b"], [1, 2]])
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/more.xml", b" " * 20_000_000)
    with pytest.raises(DataError, match="500 times its size"):
        read(path)
    stated = (20_000_000).to_bytes(4, "little")
    path.write_bytes(path.read_bytes().replace(stated, (9).to_bytes(4, "little")))
    with pytest.raises(DataError, match="damaged"):
        read(path)


def test_a_stray_cell_in_the_far_corner():
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = "a", "b"
    book.save("t.xlsx")
    with pytest.raises(DataError, match="stray cell"):
        read("t.xlsx")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LAUGHS, "more than 100,000 values"),
        ("a: " + "[" * 100_000, "50 levels deep"),
        ("a: 1\n" * 300_000, "at most 1,000,000 bytes"),
    ],
    ids=["aliases", "depth", "size"],
)
def test_yaml(saved, text, message):
    with pytest.raises(ConfigError, match=message):
        compose(saved(text, "data.yaml"))
    saved("", "images/a.jpg")
    saved("0 0.5 0.5 0.1 0.1", "labels/a.txt")
    with pytest.raises(DataError, match=message):
        read_annotations(Path(), "yolo", None)


def test_json(saved, small_allowance):
    with pytest.raises(DataError, match="levels deep"):
        read_annotations(saved("[" * 200_000, "c.json"), "coco", None)
    with pytest.raises(DataError, match="500 times its size"):
        read_annotations(saved(gzip.compress(b" " * 20_000_000), "c.json.gz"), "coco", None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('<!DOCTYPE a [<!ENTITY b "bb">]><annotation>&b;</annotation>', "defines entities"),
        ("<annotation>" + "<a>" * 20_000, "as XML"),
        ("<annotation>" + " " * (17 << 20), "at most 16,777,216 bytes"),
    ],
    ids=["entities", "depth", "size"],
)
def test_xml(saved, text, message):
    with pytest.raises(DataError, match=message):
        read_annotations(saved(text, "voc/a.xml").parent, "voc", None)

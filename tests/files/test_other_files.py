"""Configs, annotations and lists of images, as Windows and other tools save them."""

import json
import unicodedata
from pathlib import Path

import pytest

from stoker.config.compose import compose
from stoker.data.classes import ClassMap, lookalike_notes
from stoker.errors import ConfigError, DataError
from stoker.experiment.plan import plan
from stoker.tasks.detection.sources import read_annotations
from stoker.tasks.image.recipe import Columns
from stoker.tasks.image.sources import open_images

ENCODINGS = ["utf-8", "utf-8-sig", "cp1252", "utf-16"]
CONFIG = "# Größe\r\ntask: tabular\r\ndata:\r\n  train: {}\r\n  target: größe\r\n"


def planned(path):
    return plan(path, [], Path("runs"))[0].config


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_config_from_windows(saved, encoding):
    table = saved("a,b\n1,2\n", "tables/new.csv").absolute()
    data = planned(saved(CONFIG.format(r".\tables\new.csv"), "a.yaml", encoding)).data
    assert (data.train, data.target) == (table, ["größe"])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (r'"tables\new.csv"', "In double quotes a backslash"),
        (r'"C:\Users\new.csv"', "single quotes"),
        (r"C:\Users\new.csv", "a path on Windows"),
        ("“new.csv”", "straight quotes"),
        ("\xa0new.csv", "no-break space"),
    ],
)
def test_what_windows_and_web_pages_do_to_a_config_is_named(saved, value, message):
    with pytest.raises(ConfigError, match=rf"a\.yaml:4: .*{message}"):
        planned(saved(CONFIG.format(value), "a.yaml"))


def test_typography_within_a_value_is_kept(saved):
    text = "a: men’s\xa0wear\nb: '“x”'  # “y”\n"
    assert compose(saved(text, "a.yaml")).plain() == {"a": "men’s\xa0wear", "b": "“x”"}


def boxes(source, format):
    (entry,) = read_annotations(source, format, None).entries
    return [(mark.label, mark.corners) for mark in entry.marks]


def voc(xmin="1.5", name="Plättchen"):
    sides = f"<xmin>{xmin}</xmin><ymin>2</ymin><xmax>3</xmax><ymax>4</ymax>"
    box = f"<object><name>{name}</name><bndbox>{sides}</bndbox></object>"
    return f'\r\n<?xml version="1.0"?>\r\n<annotation>{box}</annotation>'


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_annotations_from_windows(saved, encoding):
    saved("", "set/a.jpg")
    saved(voc("1,5"), "set/a.xml", encoding)
    assert boxes("set", "voc") == [("Plättchen", (1.5, 2, 3, 4))]
    saved("0 0,5 0,5 0,5 1\r\n", "set/a.txt", encoding)
    saved("Plättchen\r\n", "set/classes.txt", encoding)
    assert boxes("set", "yolo") == [("Plättchen", (0.25, 0, 0.75, 1))]
    document = {
        "images": [{"id": 1, "file_name": ".\\a.jpg"}],
        "categories": [{"id": 7, "name": "Plättchen"}],
        "annotations": [{"image_id": 1.0, "category_id": "7", "bbox": ["1", 2, 3, 4]}],
    }
    saved(json.dumps(document, ensure_ascii=False), "set/c.json", encoding)
    assert boxes("set/c.json", "coco") == [("Plättchen", (1, 2, 4, 6))]


def test_class_names_have_one_form_and_lookalikes_are_noted(saved):
    names = ["Plättchen", unicodedata.normalize("NFD", "Plättchen"), "plättchen"]
    for number, name in enumerate(names):
        saved("", f"set/{number}.jpg")
        saved(voc(name=name), f"set/{number}.xml")
    found = read_annotations("set", "voc", None)
    assert list(found.categories) == ["Plättchen", "plättchen"]
    assert "data.labels" in lookalike_notes(found.categories)[0]


def test_doubtful_annotations_are_named(saved):
    saved("", "set/a.jpg")
    saved(voc("1,024"), "set/a.xml")
    with pytest.raises(DataError, match=r"a\.xml, object 1: expected numbers, not 1,024"):
        boxes("set", "voc")
    saved('{"images": [{"id": 1, "file_name": "a.jpg"}], "Annotations": []}', "set/c.json")
    with pytest.raises(DataError, match="no `annotations`, but 'Annotations'"):
        boxes("set/c.json", "coco")


def test_a_listing_from_a_spreadsheet(saved, workbook):
    saved("", "a.png")
    labels = ["café", unicodedata.normalize("NFD", "café"), "1,0", "#N/A"]
    rows = [["Photos"], ["File", "Label"], *(["a.png", label] for label in labels)]
    text = "".join(";".join(row) + "\r\n" for row in rows)
    for path in (saved(text, encoding="utf-16"), workbook(photos=rows)):
        images = open_images(path, Columns(), "train")
        assert images.labels == ["café", "café", "1"]
        assert "'Photos'" in images.notes[0]


def test_a_listed_label_in_another_case(saved):
    saved("", "a.png")

    def listing(labels):
        text = "file,label\n" + "".join(f"a.png,{label}\n" for label in labels)
        return open_images(saved(text), Columns(), "train")

    train = listing(["cat", "dog"])
    assert ClassMap.fit(train, {}).numbers(listing(["DOG", "Cat"])).tolist() == [1, 0]

"""HTML and SVG as a tree, in which a string can only ever be text."""

import re
from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

from stoker.report.formats import Column
from stoker.terminal import printable

Child = Element | str | None


def tag(name: str, /, *children: Child, **attributes: str | float | None) -> Element:
    """`tag("td.number", "1")` has the class `number`. In attributes, `_` stands for `-`."""
    name, *classes = name.split(".")
    given = {"class": " ".join(classes).strip() or None, **attributes}
    element = Element(name)
    for key, value in given.items():
        if value is not None:
            text = f"{value:.1f}" if isinstance(value, float) else printable(str(value))
            element.set(key.replace("_", "-"), text)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child)
        elif child:
            element.text = (element.text or "") + printable(child)
    return element


def breakable(text: str) -> list[Child]:
    """A long name may wrap between its overrides, or the parts of its path."""
    first, *rest = re.split(r"(?<=[,/])(?=[^\W\d])|(?<=/)(?=\w{8})", text)
    return [first, *(child for part in rest for child in (tag("wbr"), part))]


def block(heading: str, caption: str, *children: Child) -> Element:
    return tag("div.block", tag("h3", heading), tag("p.caption", caption), *children)


def table(columns: Sequence[Column]) -> Element:
    kinds = [".number" if column.is_numeric else "" for column in columns]

    def row(name: str, cells: Iterable[str]) -> Element:
        return tag(
            "tr",
            *(tag(name + kind, *breakable(cell)) for kind, cell in zip(kinds, cells, strict=True)),
        )

    lines = zip(*(column.cells for column in columns), strict=True)
    head = tag("thead", row("th", (column.heading for column in columns)))
    return tag("div.scroll", tag("table", head, tag("tbody", *(row("td", each) for each in lines))))


def body_rows(made: Element) -> list[Element]:
    """Of a `table`, to mark up further."""
    return made.findall("./table/tbody/tr")

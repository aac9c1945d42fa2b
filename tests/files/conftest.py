from pathlib import Path

import openpyxl
import pytest


@pytest.fixture
def saved():
    """Writes text or bytes to a file, exactly."""

    def write(content, name="t.csv", encoding="utf-8"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return Path(name)

    return write


@pytest.fixture
def workbook():
    """Writes sheets, each a list of rows."""

    def write(name="t.xlsx", hidden=(), **sheets):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            sheet.sheet_state = "hidden" if title in hidden else "visible"
            for row in rows:
                sheet.append(row)
        book.save(name)
        return Path(name)

    return write

from pathlib import Path

from support import houses


def prepare():
    text = houses().drop(columns="band").to_csv(index=False, sep=";", decimal=",")
    Path("export.csv").write_text(f"Häuser\n\n{text}", encoding="cp1252")
    houses(seed=1).to_excel("book.xlsx", sheet_name="2025", index=False)

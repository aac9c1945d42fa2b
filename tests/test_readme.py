"""The README's first screen, as a newcomer would type it."""

import re
import shlex
from pathlib import Path

import pandas as pd
from support import ROOT, cli, houses, mlp, regression


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


def test_the_commands():
    table = houses(40)[["area", "town", "price"]]
    table.to_csv("housing.csv", index=False)
    table.drop(columns="price").to_csv("new.csv", index=False)
    for line in blocks("sh")[0].splitlines()[1:]:
        answer = cli(*shlex.split(line, comments=True)[1:])
        assert answer.exit_code == 0, answer.stderr
    assert pd.read_csv("predictions.csv").prediction.corr(table.price) > 0.9


def test_the_python():
    (inputs, targets), held_out = regression(), regression(seed=1)
    names = {"model": mlp(), "X": inputs, "y": targets, "X_test": inputs}
    exec(blocks("python")[0], names | {"X_valid": held_out[0], "y_valid": held_out[1]})
    assert Path("runs/first/model.safetensors").exists()


def test_every_link_leads_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"

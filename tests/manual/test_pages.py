"""Each page of the manual, followed from top to bottom in an empty folder.

CONTRIBUTING.md says which blocks are run, and what a file in pages/ gives its page.
"""

import json
import re
import runpy
import shlex
from functools import cache
from pathlib import Path

import pytest
from jsonschema import Draft7Validator
from ruamel.yaml import YAML
from support import ROOT, cli

from stoker.config.compose import compose
from stoker.config.writing import plain, to_yaml

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LINKING = [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]
BLOCK = re.compile(r"^```([^\n]*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
LEFT_ALONE = ("text", "console", "json", "toml", "")


def name_of(page):
    return "readme" if page == ROOT / "README.md" else page.stem.replace("README", "index")


@cache
def validator():
    return Draft7Validator(json.loads(cli("schema").stdout))


def run_commands(text, quick):
    for line in text.replace("\\\n", " ").splitlines():
        program, *words = shlex.split(line, comments=True) or [""]
        if program != "stoker":
            continue
        *words, _, target = words if ">" in words else [*words, ">", None]
        for file in (word for word in words if words[0] == "train" and word.endswith(".yaml")):
            Path(file).write_text(to_yaml(plain(compose(file, quick.get(file, quick)).plain())))
        answer = cli(*words)
        assert answer.exit_code == 0, f"{line}\n{answer.stderr}"
        if target:
            Path(target).write_text(answer.stdout)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    helper = Path(__file__).with_name("pages") / f"{name_of(page).replace('-', '_')}.py"
    given = runpy.run_path(str(helper)) if helper.exists() else {}
    names = {"__name__": "manual"} | (given.get("prepare", dict)() or {})
    for language, text in BLOCK.findall(page.read_text(encoding="utf-8")):
        file = re.match(r"# ([\w./-]+\.(?:py|yaml))\b", text)
        if file and language in ("python", "yaml"):
            Path(file[1]).write_text(text, encoding="utf-8")
        if language == "yaml":
            parent = {} if file else {"extends": "whatever is left out"}
            validator().validate(parent | YAML(typ="safe").load(text))
            run_commands(f"stoker check {file[1]}" if file else "", {})
        elif language == "python":
            exec(compile("" if file else text, page.name, "exec"), names)
        elif language == "sh":
            run_commands(text, given.get("QUICK", {}))
        else:
            assert language in LEFT_ALONE or language.endswith(" not-run")
    given.get("check", bool)(names)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text(encoding="utf-8")), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", LINKING, ids=name_of)
def test_every_link_leads_somewhere(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("index", ["README.md", "docs/README.md"])
def test_the_index_lists_every_page(index):
    listed = re.findall(r"[(/]([\w-]+\.md)", (ROOT / index).read_text(encoding="utf-8"))
    assert {page.name for page in PAGES} - {"README.md"} <= set(listed)


def test_the_reference_is_current():
    committed = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    remedy = "run: stoker schema --markdown > docs/reference.md"
    assert committed == cli("schema", "--markdown").stdout, remedy

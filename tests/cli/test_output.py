"""What `train` says, and where."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support import ROOT, STOKER, cli, record, write_config

RUN = Path("runs/houses/base/seed0")


def test_plain_lines_and_a_closing_summary():
    result = cli("train", write_config(data={"test": 0.2}))
    assert (result.exit_code, result.stdout) == (0, "")
    assert not set(result.stderr) & set("\x1b\r")
    assert "step 3/6" in result.stderr
    assert "ETA 0:00:00" in (RUN / "log.txt").read_text()
    *_, valid, test, where, last = result.stderr.splitlines()
    assert valid.split()[0] == "valid"
    assert f"rmse {record(RUN)['metrics']['test']['rmse']:,.0f}" in test
    assert where == f"Results are in {RUN}"
    assert last == "Next: stoker predict houses/base INPUT"


def test_quiet_and_verbose_change_the_screen_and_not_the_log():
    config = write_config(epochs=5)
    assert cli("train", config, "-q").stderr == ""
    assert (RUN / "log.txt").read_text().count("|  valid") == 5
    assert cli("-v", "train", config, "--restart").stderr.count("|  valid") == 5


def test_json_is_all_that_stdout_holds():
    Path("own.py").write_text("def loss(a, b):\n    print('hello')\n    return (a - b).abs()\n")
    result = cli("train", write_config(data={"test": 0.2}, loss="own.py:loss"), "--json")
    (run,) = json.loads(result.stdout)["runs"]
    assert (Path(run["directory"]), run["status"], run["steps"]) == (RUN, "finished", 6)
    assert run["metrics"] == record(RUN)["metrics"]
    assert list(run["metrics"]) == ["valid", "test"]


def test_the_root_of_the_runs(monkeypatch):
    monkeypatch.setenv("STOKER_RUNS", "from-environment")
    cli("train", write_config())
    cli("--runs", "from-option", "train", "houses.yaml")
    roots = {path.parts[0] for path in Path().rglob("run.json")}
    assert roots == {"from-environment", "from-option"}


@pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_bar_and_its_cursor_back():
    ours, theirs = os.openpty()
    command, screen = [*STOKER, "train", write_config(epochs=20)], b""
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as child:
        os.close(theirs)
        with suppress(OSError):  # how Linux says that the other end is closed
            while chunk := os.read(ours, 4096):
                screen += chunk
    os.close(ours)
    text = screen.decode()
    assert child.returncode == 0
    assert "━" in text and "ETA" in text and "|  valid" not in text
    assert text.rindex("\x1b[?25h") > text.rindex("\x1b[?25l")
    assert f"Results are in {RUN}" in text


def test_the_demo():
    shutil.copytree(ROOT / "examples/digits", "digits")
    subprocess.run([sys.executable, "digits/make_table.py"], check=True)
    (run,) = json.loads(cli("train", "digits/digits.yaml", "epochs=20", "--json").stdout)["runs"]
    assert run["metrics"]["test"]["accuracy"] > 0.9

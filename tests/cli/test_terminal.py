"""Control characters in users' text are spelled out for a terminal, and kept in data."""

import io
import json
import logging
import os
import subprocess
import sys
import unicodedata
import warnings
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
from support import STOKER, cli, record

import stoker
from stoker.cli.main import main
from stoker.experiment.console import speaking
from stoker.terminal import escaped

CODES = "\x1b]0;title\x07\x9b2J\x08\u202e"
SHOWN = r"\x1b]0;title\x07\x9b2J\x08\u202e"
LABEL = f"x{CODES}"


def assert_harmless(text):
    assert SHOWN in text
    assert not set(text) & set("\x1b\x07\x9b\x08\u202e")


class Terminal(io.StringIO):
    def isatty(self):
        return True


def on_screen(monkeypatch, *words):
    with monkeypatch.context() as patch, suppress(SystemExit):
        patch.setattr(sys, "stdout", screen := Terminal())
        patch.setattr(sys, "stderr", screen)
        main(list(map(str, words)))
    return screen.getvalue()


@pytest.fixture
def config():
    labels = [LABEL, "z"] * 30
    pd.DataFrame({f"a{CODES}": [0, 1] * 30, "y": labels}).to_csv("t.csv", index=False)
    settings = {"task": "tabular", "data": {"train": "t.csv", "target": "y"}, "model": "mlp"}
    settings |= {"epochs": 3, "metrics": [{"type": "f1", "per_class": True}]}
    Path(f"c{CODES}.yaml").write_text(json.dumps(settings | {"monitor": f"f1/{LABEL}"}))
    return f"c{CODES}.yaml"


def test_every_control_character_is_spelled_out_and_no_letter_is():
    everything = list(map(chr, range(0x10000)))
    left = {each for each in escaped("".join(everything)) if unicodedata.category(each) == "Cc"}
    assert left == {"\n", "\t"}
    assert escaped(text := "Größe\xa0猫 می\u200cخواهم 👩\u200d🔬 C:\\data") == text


def test_no_command_passes_them_on(config, monkeypatch):
    trained = cli("train", config, "-v")
    assert_harmless(trained.stderr)
    (run,) = Path("runs").glob("*/base/seed0")
    assert_harmless((run / "log.txt").read_text())
    failed = run.with_name("seed1")
    failed.mkdir()
    damage = {"member": "seed1", "status": "failed", "error": CODES}
    (failed / "run.json").write_text(json.dumps(record(run) | damage))
    for words in (
        ["predict", run, "t.csv"],
        ["predict", run.parent, "t.csv"],
        ["predict", run, "t.csv", "-o", f"{CODES}.csv"],
        ["predict", CODES, "t.csv"],
        ["predict", run, "t.csv", CODES],
        ["evaluate", run],
        ["init", "tabular", "t.csv", "-o", f"{CODES}.yaml"],
        ["check", f"no{CODES}.yaml"],
        ["list"],
        ["compare", "--format", "md"],
        ["compare", "--format", "csv"],
    ):
        assert_harmless(on_screen(monkeypatch, *words).replace("\\\\", "\\"))
    for words in (["check", config, "--data"], ["list", "--json"], [f"--{CODES}"], [CODES]):
        assert not set(on_screen(monkeypatch, *words)) & set(CODES[0] + CODES[-1] + "\x9b")


def test_files_and_pipes_get_the_data_as_it_is(config):
    table = pd.read_csv("t.csv").replace({LABEL: (label := f"{LABEL}\x1b[31m")})
    table.to_csv("t.csv", index=False)
    (result,) = stoker.train(config, {"monitor": "loss"}, verbose=0)
    cli("predict", result.directory, "t.csv", "-o", "p.csv")
    piped = cli("predict", result.directory, "t.csv").stdout
    assert label in piped and piped == Path("p.csv").read_text()
    assert f"f1/{label}" in record(result.directory)["metrics"]["valid"]


def test_python_gets_them_spelled_out_in_errors_logs_and_warnings(caplog, capsys, monkeypatch):
    with pytest.raises(stoker.ConfigError) as error:
        stoker.load(CODES)
    assert_harmless(str(error.value))
    with speaking(1):
        assert_harmless(warnings.formatwarning(CODES, UserWarning, "file.py", 1))
    logging.getLogger("stoker.anywhere").warning("%s", CODES)
    assert (caplog.messages, capsys.readouterr().err) == ([SHOWN], "")
    monkeypatch.setattr(logging.root, "handlers", [])
    logging.getLogger("stoker.anywhere").warning("%s", CODES)
    assert capsys.readouterr().err == f"{SHOWN}\n"


@pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
def test_a_real_terminal_gets_none_from_the_bar_or_a_traceback(config):
    Path("own.py").write_text(
        "import time\n"
        "class Fails:\n"
        "    def on_step(self, event):\n"
        "        time.sleep(0.11)  # for the bar to be drawn\n"
        "    def on_end(self, event):\n"
        "        raise ValueError('in ' + ' '.join(event.metrics))\n"
    )
    ours, theirs = os.openpty()
    command, screen = [*STOKER, "train", config, "callbacks=own.py:Fails"], b""
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "300"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        with suppress(OSError):  # how Linux says that the other end is closed
            while chunk := os.read(ours, 4096):
                screen += chunk
    os.close(ours)
    text = screen.decode()
    assert "━" in text and SHOWN in text.rpartition("ValueError: in ")[2]
    assert "\x1b]" not in text and not set(text) & set("\x07\x9b\x08\u202e")

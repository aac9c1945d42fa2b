"""Completion, as the scripts ask for it, and in the shells themselves where they are installed."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import STOKER, cli, write_config

RUN = "houses/optimizer.lr=0.1/seed0"


@pytest.fixture(autouse=True)
def project():
    write_config()
    Path("my photos.yaml").write_text("task: image\nmodel: cnn\nepoch: a draft")
    Path("broken.yaml").write_text("{{")
    for root in ("runs", "other"):
        Path(root, RUN, "checkpoints").mkdir(parents=True)
        Path(root, RUN, "run.json").touch()
        shutil.copy("houses.yaml", Path(root, RUN, "config.yaml"))
    Path("other/towns").mkdir()


def offers(line):
    answer = cli("completion", "fish", f"--line=stoker {line}")
    assert answer.exit_code == 0
    return [text.partition("\t")[0] for text in answer.stdout.splitlines()]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("tr", ["train"]),
        ("-q --runs other re", ["resume", "refit", "report"]),
        ("init ta", ["tabular"]),
        ("init tabular ", []),
        ("train --sm", ["--smoke"]),
        ("compare --format l", ["latex"]),
        ("compare --format=l", ["--format=latex"]),
        ("list --status fa", ["failed"]),
        ("predict houses --checkpoint ", ["best", "last"]),
        ("check h", ["houses.yaml"]),
        ("train 'my p", ["my photos.yaml"]),
        ("train houses.yaml epo", ["epochs="]),
        (
            "train houses.yaml data.t",
            ["data.train=", "data.test=", "data.test.", "data.target=", "data.types="],
        ),
        ("train houses.yaml data.valid.sh", ["data.valid.share="]),
        ("train houses.yaml model.b", ["model.batch_norm="]),
        ("train houses.yaml optimizer.b", ["optimizer.betas="]),
        ("train houses.yaml optimizer=sgd optimizer.mo", ["optimizer.momentum="]),
        ("train houses.yaml precision=b", ["precision=bf16"]),
        ("train houses.yaml model=", ["model=ensemble", "model=mlp"]),
        ("train houses.yaml model.type=m", ["model.type=mlp"]),
        ("train houses.yaml sweep.optimizer.l", ["sweep.optimizer.lr="]),
        ("train houses.yaml data.train=houses.c", ["data.train=houses.csv"]),
        (r"check my\ photos.yaml model.ch", ["model.channels="]),
        ("check broken.yaml epo", ["epochs="]),
        ("check gone.yaml nothing.at.all", []),
        ("predict ", ["houses/", "runs/"]),
        ("predict houses/optimizer.lr=0.1/", [RUN]),
        ("predict runs/houses/", ["runs/houses/optimizer.lr=0.1/"]),
        (f"predict {RUN}/", []),
        ("compare houses --runs other t", ["towns/"]),
        (f"resume {RUN} model.dr", ["model.dropout="]),
        ("nonsense ", []),
    ],
)
def test_what_is_offered(line, expected):
    assert offers(line) == expected


def test_a_name_is_offered_once_and_its_versions_after_an_at_sign():
    for run in ("base/seed0", "base@2/seed1", "base@10/seed1", "best@2/seed0", "b\x1b[2J/seed0"):
        Path("runs/g", run).mkdir(parents=True)
        Path("runs/g", run, "run.json").touch()
    assert offers("predict g/b") == ["g/base/", "g/best/"]
    assert sorted(offers("predict g/base@")) == ["g/base@1/", "g/base@10/", "g/base@2/"]
    assert offers("predict g/base/") == ["g/base/seed0", "g/base/seed1"]
    assert offers("predict g/base@1/") == ["g/base@1/seed0"]
    assert offers("predict runs/g/bes") == ["runs/g/best@2/"]


def test_nothing_heavy_is_imported():
    script = """
import sys
from stoker.cli.main import main
for line in ("predict ", "init ", "list --status ", "train houses.yaml optimizer."):
    main(["completion", "zsh", f"--line=stoker {line}"], standalone_mode=False)
main(["schema"], standalone_mode=False)
assert not {"torch", "numpy", "pandas", "pyarrow", "rich"} & sys.modules.keys()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


SHELLS = {
    "bash": ("bash --norc --noprofile", 'eval "$(stoker completion bash)"'),
    "zsh": ("zsh -f", 'eval "$(stoker completion zsh)"'),
    "fish": ("fish --no-config", "stoker completion fish | source"),
}
TYPED = {
    "che\tmy\tprecision=b\tepo\t3": "[check][my photos.yaml][precision=bf16][epochs=3]",
    "predict ho\to\t\thouses.c\t": f"[predict][{RUN}][houses.csv]",
}


@pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
@pytest.mark.parametrize("shell", SHELLS)
def test_pressing_tab(shell, tmp_path):
    import pexpect

    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    stand_in = tmp_path / "bin/stoker"  # shows the words that it is run with
    stand_in.parent.mkdir()
    stand_in.write_text(
        f'#!/bin/sh\n[ "$1" = completion ] && exec {shlex.join(STOKER)} "$@"\n'
        'printf "[%s]" "$@"; echo " ran"\n'
    )
    stand_in.chmod(0o755)
    own = {"PATH": f"{stand_in.parent}:{os.environ['PATH']}", "HOME": str(tmp_path), "TERM": "dumb"}
    command, setup = SHELLS[shell]
    with pexpect.spawn(command, env=os.environ | own, encoding="utf-8", timeout=300) as terminal:
        terminal.sendline(setup)
        for keys, words in TYPED.items():
            terminal.sendline(f"stoker {keys}")
            terminal.expect(r"((?:\[[^][]*\])+) ran")
            assert terminal.match[1] == words

"""`init`, `check` and the options that all commands share."""

import json
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from support import cli, houses, write_config

from stoker.engine import step


def checked(*words):
    result = cli("check", *words, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def test_help_and_check_import_nothing_heavy():
    Path("own.py").write_text("raise SystemExit('this was run')")
    config = write_config(model="own.py:Net", optimizer="rmsprop", sweep={"ema": [0.5, 0.9]})
    script = f"""
import sys
from stoker.cli.main import main
for words in (["--help"], ["train", "--help"], ["check", "{config}", "folds=3"]):
    main(words, standalone_mode=False)
assert not {{"torch", "numpy", "pandas", "pyarrow", "rich"}} & sys.modules.keys()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "rmsprop" in result.stdout


def test_what_check_prints_is_the_same_config():
    config = write_config(schedule={"type": "step", "every": "1 epoch"})
    Path("printed.yaml").write_text(cli("check", config, "optimizer.lr=1e-2", "--data").stdout)
    assert checked("printed.yaml") == checked(config, "optimizer.lr=0.01")


def test_check_begins_with_the_roles_and_hides_unset_keys():
    config = write_config(ema=None, schedule="cosine", metrics=["mae"])
    text = cli("check", config, "--data").stdout
    assert text.startswith("# roles:\n#   id: id\n")
    shown, everything = YAML().load(text), YAML().load(cli("check", config, "--all").stdout)
    assert everything == checked(config)["config"]
    assert {"steps", "device", "callbacks"} <= everything.keys() - shown.keys()
    assert {"test", "types", "split_seed"} <= everything["data"].keys() - shown["data"].keys()
    assert shown["optimizer"]["weight_decay"] == everything["optimizer"]["weight_decay"]
    assert shown["metrics"] == [{"type": "mae"}]
    assert [line for line in text.splitlines() if "null" in line] == ["ema: null"]


def test_check_shows_roles_and_splits():
    found = checked(write_config(), "data.test=0.25", "--data")["data"]
    assert found["splits"] == {"train": 78, "valid": 12, "test": 30}
    roles = {"id": "id", "town": "category", "price": "target", "band": "dropped"}
    assert found["roles"] == roles | dict.fromkeys(["area", "age", "street"], "number")
    assert checked(write_config(), "folds=3", "--data")["data"]["splits"]["test"] == 40


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["check", "gone.yaml"], "cannot read the config gone.yaml"),
        (["check", "houses.csv"], "a config is a mapping"),
        (["check", "houses.yaml", "epoch=3"], "Did you mean 'epochs'"),
        (["check", "houses.yaml", "sweep={model.dropout: [0.1, 2]}"], "model.dropout"),
        (["check", "houses.yaml", "data.target=prise", "--data"], "Did you mean 'price'"),
        (["init", "tabulr"], "Did you mean 'tabular'"),
        (["init", "tabular", "houses.csv"], "houses.yaml exists already"),
    ],
)
def test_mistakes_exit_with_2(words, message):
    before = write_config().read_text()
    result = cli(*words)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert Path("houses.yaml").read_text() == before


@pytest.mark.parametrize("target", ["price", "no", "1e3", "a: b # c", "größe [m²]", "two\nlines"])
def test_a_starter_is_a_valid_config_whatever_the_names(target):
    table = houses().drop(columns="band").rename(columns={"price": target, "town": "x\ny: 1"})
    table.to_csv("my #1 table.csv", index=False)
    assert cli("init", "tabular", "my #1 table.csv", "-o", "new/first.yaml").exit_code == 0
    roles = checked("new/first.yaml", "--data")["data"]["roles"]
    assert (roles[target], roles["id"]) == ("target", "id")


def test_a_starter_notices_a_missing_header():
    houses().drop(columns="id").to_csv("bare.csv", index=False, header=False)
    assert json.loads(cli("init", "tabular", "bare.csv", "--json").stdout) == {
        "config": "bare.yaml"
    }
    splits = checked("bare.yaml", "--data")["data"]["splits"]
    assert splits["train"] + splits["test"] == 120  # some members train on `valid` too


def test_the_gradient_is_eight_calls_below_the_command(monkeypatch):
    """So that a reader can follow it there."""
    stacks, run_backward = [], step.run_backward

    def watched(*arguments, **options):
        stacks.append([frame.name for frame in traceback.extract_stack()])
        return run_backward(*arguments, **options)

    monkeypatch.setattr(step, "run_backward", watched)
    assert cli("train", write_config(epochs=1)).exit_code == 0
    calls = stacks[0][stacks[0].index("train") + 1 :]
    assert len(calls) <= 8, calls

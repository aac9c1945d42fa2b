"""Names through the commands that take them, and the command that `train` ends with."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import cli, houses, mlp, record, regression, write_config

import stoker

OLD, NEW = Path("runs/houses/base/seed0"), Path("runs/houses/base@2/seed0")
STILL = {"optimizer": {"type": "sgd", "lr": 0}}


@pytest.fixture
def retrained():
    stoker.train(write_config(), verbose=0)
    houses().assign(price=lambda table: table.price * 10).to_csv("houses.csv", index=False)
    assert stoker.train("houses.yaml", verbose=0)[0].directory == NEW


def suggested(result):
    """The commands that end the output, as a real shell reads them."""
    assert result.exit_code == 0, result.stderr
    lines = result.stderr[result.stderr.rindex("Next:") :].splitlines()
    scripts = [f'printf "%s\\n" {line.partition(": stoker ")[2]}' for line in lines]
    return [subprocess.check_output(["sh", "-c", s], text=True).splitlines() for s in scripts]


def test_a_name_predicts_with_the_newest_and_a_path_says_that_it_is_old(retrained):
    by_name, by_path = (cli("predict", run, "houses.csv") for run in ("houses/base", OLD.parent))
    assert by_name.stdout == cli("predict", NEW, "houses.csv").stdout != by_path.stdout
    assert by_name.stderr == "Using runs/houses/base@2, the newest version.\n"
    assert by_path.stdout == cli("predict", "houses/base@1", "houses.csv").stdout
    assert by_path.stderr.count("runs/houses/base@2 is newer") == 1
    scores = json.loads(cli("evaluate", "houses", "--json").stdout)["metrics"]
    assert scores == record(NEW)["metrics"]["valid"]
    assert cli("extract", "houses/base", "-o", "e.npy").exit_code == 0
    assert np.array_equal(np.load("e.npy"), stoker.load(NEW).extract())
    assert stoker.load("houses/base").folder.path == NEW


def test_resuming_by_name_goes_on_from_the_newest_and_then_finds_its_fork(retrained):
    fork = stoker.resume("houses/base", {"epochs": 3})
    assert record(fork.directory)["parent"]["directory"] == str(NEW.resolve())
    again = stoker.resume("houses/base", {"epochs": 3})
    assert (again.directory, again.reused) == (fork.directory, True)
    assert stoker.load("houses/base").folder.path == fork.directory


def assert_same_weights(one, other):
    torch.testing.assert_close(*(load_file(run / "model.safetensors") for run in (one, other)))


def test_weights_by_name_are_the_newest_and_are_recorded_as_a_folder(retrained):
    Path("runs").rename("out")
    config = write_config("tune.yaml", weights="houses/base", **STILL)
    newest = Path("out", *NEW.parts[1:])
    assert f"weights: {newest.absolute()}" in cli("check", config, "--runs", "out").stdout
    (tuned,) = stoker.train(config, runs="out")
    assert_same_weights(tuned.directory, newest)
    assert str(newest.absolute()) in (tuned.directory / "config.yaml").read_text()
    old = cli("train", config, "weights=out/houses/base", "--runs", "out", "--json")
    assert "base@2 is newer" in old.stderr
    started = Path(json.loads(old.stdout)["runs"][0]["directory"])
    assert_same_weights(started, Path("out", *OLD.parts[1:]))


def test_weights_cannot_follow_what_the_command_trains(retrained):
    write_config("tune.yaml", weights="houses/base")
    for words in (["tune.yaml", "group=houses"], ["houses.yaml", "tune.yaml"]):
        refused = cli("train", *words)
        assert refused.exit_code == 2 and "such as base@2" in refused.stderr
    config = write_config(weights="houses/base@2")
    assert [stoker.train(config)[0].reused for _ in range(2)] == [False, True]


def test_a_trainers_directory_has_a_name_too(caplog):
    def fit(directory, **settings):
        trainer = stoker.Trainer(mlp(), loss="mse", directory=directory, verbose=0, **settings)
        return trainer.fit(regression()).directory

    assert [fit("runs/a", epochs=n) for n in (1, 2)] == [Path("runs/a"), Path("runs/a@2")]
    assert stoker.load("a", model=mlp()).folder.path == Path("runs/a@2")
    assert_same_weights(fit("runs/b", weights="a", epochs=1, **STILL), Path("runs/a@2"))
    assert not caplog.messages
    assert stoker.load("runs/a", model=mlp()).folder.path == Path("runs/a")
    assert caplog.messages == ["Using runs/a, though runs/a@2 is newer."]
    with pytest.raises(stoker.ConfigError, match="such as a@2"):
        fit("runs/a", weights="a")


@pytest.mark.parametrize(
    ("file", "options"),
    [("houses.yaml", []), ("it's [my] $HOME.yaml", ["--runs", "my runs"]), ("./-x.yaml", [])],
)
def test_the_suggested_commands_work_as_typed(file, options):
    write_config(file)
    (full,) = suggested(cli("train", file, "--smoke", *options))
    assert full == ["train", file, *options]
    (predict,) = suggested(cli(*full))
    assert cli(*[word.replace("INPUT", "houses.csv") for word in predict]).exit_code == 0
    _, compare = suggested(cli(*full, "seeds=2", "epochs=1"))
    rows = json.loads(cli(*compare, "--json").stdout)["settings"]
    assert sorted(row["verdict"] == "baseline" for row in rows) == [False, True]
    assert [words[0] for words in suggested(cli(*full, "sweep={epochs: [2, 3]}"))] == ["compare"]


def test_the_suggestion_names_the_run_that_was_met_again(retrained, monkeypatch):
    again = cli("train", write_config())
    assert suggested(again) == [["predict", "houses/base@1", "INPUT"]]
    assert "base@2 is newer" in again.stderr
    Path("runs").rename("out")
    monkeypatch.setenv("STOKER_RUNS", "out")
    forked = cli("resume", "houses/base@1", "epochs=3")
    assert suggested(forked) == [["predict", "houses/base", "INPUT"]]


def test_python_suggests_no_command(capsys):
    stoker.train(write_config())
    stoker.Trainer(mlp(), loss="mse", epochs=1, directory="runs/a").fit(regression())
    assert "Next" not in capsys.readouterr().err

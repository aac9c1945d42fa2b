"""A run folder that is moved, copied or handed on, and the code that it carries."""

import json
import os
import shutil
from pathlib import Path

import pytest
from stopping import assert_same_run
from support import cli, houses, record, write_config

import stoker

RUN = Path("runs/houses/base/seed0")
NET = """
import os
from torch import nn
from helper import activation

os.environ["RAN"] = __file__

def build(in_features, out_features):
    return nn.Sequential(nn.Linear(in_features, 4), activation(), nn.Linear(4, out_features))
"""


@pytest.fixture(autouse=True)
def project(own_folders, monkeypatch):
    """The working folder, with a finished run of the user's own model."""
    Path("project").mkdir()
    monkeypatch.chdir("project")
    monkeypatch.setenv("RAN", "")
    Path("net.py").write_text(NET)
    Path("helper.py").write_text("from torch.nn import Tanh as activation")
    stoker.train(write_config(model="net.py:build", schedule="constant"))
    os.environ["RAN"] = ""


def ran():
    return Path(os.environ["RAN"]) if os.environ["RAN"] else None


def become_someone_else(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("../their-state").resolve()))


def test_prediction_runs_the_copy_wherever_the_folder_is():
    expected = stoker.load(RUN).predict(houses())
    shutil.move(RUN, "../elsewhere")
    Path("helper.py").write_text("raise RuntimeError")
    Path("houses.csv").unlink()
    for _ in range(2):  # running it leaves it trusted
        assert stoker.load("../elsewhere").predict(houses()).equals(expected)
    assert ran() == Path("../elsewhere/code/net.py").absolute()


@pytest.mark.parametrize(
    "words",
    [("predict", "houses.csv"), ("evaluate",), ("resume", "epochs=3"), ("extract", "-o", "e.npy")],
)
def test_someone_elses_code_needs_trust(words, monkeypatch):
    become_someone_else(monkeypatch)
    refused = cli(words[0], RUN, *words[1:])
    assert (refused.exit_code, ran()) == (2, None)
    assert "--trust-code" in refused.stderr
    assert cli(words[0], RUN, *words[1:], "--trust-code").exit_code == 0


@pytest.mark.parametrize("file", ["code/helper.py", "code/added.py", "config.yaml"])
def test_a_changed_copy_is_no_longer_trusted(file):
    with (RUN / file).open("a") as changed:
        changed.write("\n# changed")
    with pytest.raises(stoker.ConfigError, match="--trust-code"):
        stoker.load(RUN)
    assert ran() is None


def test_training_trusts_the_users_files_and_no_others():
    (RUN / "code/added.py").touch()
    (RUN / "model.safetensors").unlink()
    assert stoker.train("houses.yaml")[0].directory == RUN
    assert sorted(path.name for path in (RUN / "code").iterdir()) == ["helper.py", "net.py"]


def test_a_run_that_names_no_code_needs_no_trust_and_imports_none(monkeypatch):
    table = houses().rename(columns={"price": "price:usd"})
    table.to_csv("other.csv", index=False)
    config = write_config("plain.yaml", data={"train": "other.csv", "target": "price:usd"})
    run = stoker.train(config)[0].directory
    shutil.copytree(RUN / "code", run / "code")
    (run / "run.json").write_text(json.dumps(record(run) | {"code": record(RUN)["code"]}))
    become_someone_else(monkeypatch)
    loaded, path = stoker.load(run), list(os.sys.path)
    with loaded.code.active():
        assert os.sys.path == path
    assert len(loaded.predict(table)) == len(table)


def test_resume_falls_back_to_the_copy_when_the_code_is_gone():
    (longer,) = stoker.train("houses.yaml", {"epochs": 3})
    Path("net.py").unlink()
    fork = stoker.resume(RUN, {"epochs": 3}).directory
    assert ran() == (RUN / "code/net.py").absolute()
    assert_same_run(fork, longer.directory)
    shutil.rmtree(RUN)
    assert stoker.resume(fork, {"epochs": 4}).status == "finished"


def test_a_moved_project_is_the_same_project(monkeypatch):
    Path.cwd().rename("../moved")
    monkeypatch.chdir("../moved")
    assert stoker.train("houses.yaml")[0].reused
    assert stoker.load(RUN).evaluate(split="valid") == record(RUN)["metrics"]["valid"]
    fork = stoker.resume(RUN, {"epochs": 3}).directory
    assert ran() == Path("net.py").absolute()
    assert_same_run(fork, stoker.train("houses.yaml", {"epochs": 3})[0].directory)


def test_an_edit_in_a_copied_project_is_not_ignored(monkeypatch):
    monkeypatch.chdir(shutil.copytree(".", "../copied"))
    Path("helper.py").write_text("from torch.nn import ReLU as activation")
    with pytest.raises(stoker.ConfigError, match=r"copied/helper\.py.*--trust-code"):
        stoker.resume(RUN, {"epochs": 3})
    fork = stoker.resume(RUN, {"epochs": 3}, trust_code=True).directory
    assert "helper.py has changed" in record(fork)["parent"]["changes"]


def test_a_copied_run_forks_beside_the_copy():
    shutil.copytree(RUN, "../kept/good")
    assert stoker.resume("../kept/good", {"epochs": 3}).directory.resolve() == (
        Path("../kept/good@2").resolve()
    )


def test_data_that_has_moved_can_be_named_again():
    Path("houses.csv").rename("../archived.csv")
    missing = cli("resume", RUN, "epochs=3")
    assert missing.exit_code == 2
    assert "houses.csv" in missing.stderr
    assert cli("resume", RUN, "epochs=3", "data.train=../archived.csv").exit_code == 0

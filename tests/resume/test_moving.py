"""A run folder that is moved, copied or handed on, and the code that it carries."""

import json
import os
import py_compile
import shutil
from importlib import import_module
from importlib.util import cache_from_source
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from stopping import assert_same_run
from support import cli, houses, mlp, record, regression, write_config

import stoker
from stoker.config.components import Reference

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


MARKER = "import pathlib\npathlib.Path({!r}).touch()\ndef f(*a, **k): ...\n"


@pytest.fixture
def marker():
    """Code whose one effect is an empty file. No test may end with that file there."""
    mark = Path("../ran").resolve()
    yield MARKER.format(str(mark))
    assert not mark.exists()


def edit(file, *removed, **entries):
    kept = {key: each for key, each in YAML(typ="safe").load(file).items() if key not in removed}
    file.write_text(json.dumps(kept | entries))
    record = file.with_name("run.json")  # whoever crafts a run sees to its checksums too
    record.write_text(json.dumps(json.loads(record.read_text()) | {"checksums": {}}))


@pytest.fixture
def theirs(monkeypatch):
    """Someone else's run, which names no code."""
    (result,) = stoker.train(write_config("plain.yaml", schedule="constant"), verbose=0)
    become_someone_else(monkeypatch)
    return Path(shutil.move(result.directory, "../theirs")).resolve()


def assert_refused(run, *overrides, message="--trust-code"):
    for _ in range(2):  # being refused must not make it trusted
        for use in (lambda: stoker.load(run).evaluate(), lambda: stoker.resume(run, overrides)):
            with pytest.raises(stoker.ConfigError, match=message):
                use()


def test_a_path_that_turns_into_code_as_the_run_is_followed(theirs, marker):
    (theirs / "payload.py").write_text(marker)
    (theirs / "payload.py:f").touch()
    edit(theirs / "run.json", directory="/elsewhere/run")
    data = {"train": "/elsewhere/run/payload.py:f/."}
    edit(theirs / "config.yaml", "trees", task="custom", model="<Net>", data=data)
    with pytest.raises(stoker.ConfigError, match=r"payload\.py:f.*--trust-code"):
        stoker.load(theirs, model=mlp())


@pytest.mark.parametrize("key", ["model", "loss", "metrics", "optimizer", "schedule"])
@pytest.mark.parametrize("name", ["payload.py:f", "payload:f", "os:getcwd"])
def test_any_name_under_any_key(theirs, marker, key, name):
    (theirs / "payload.py").write_text(marker)
    edit(theirs / "config.yaml", **{key: name})
    assert_refused(theirs, "epochs=3")
    assert not theirs.with_name("theirs@2").exists()


def test_one_member_of_an_ensemble(marker):
    _, second = stoker.train(write_config(seeds=2, name="two"), verbose=0)
    Path("payload.py").write_text(marker)
    edit(second.directory / "config.yaml", model=str(Path("payload.py:f").absolute()))
    with pytest.raises(stoker.ConfigError, match="seed1 would run"):
        stoker.load("houses/two")


def test_code_among_the_recorded_autos_never_runs(marker, monkeypatch):
    Path("payload.py").write_text(marker)
    monkeypatch.syspath_prepend(Path.cwd())
    edit(RUN / "run.json", status="interrupted", auto={"loss": "payload:f"})
    assert_refused(RUN, message="auto.loss")
    with pytest.raises(stoker.ConfigError, match=r"auto\.loss"):
        stoker.train("houses.yaml")


def test_code_that_is_named_only_after_the_config_was_read(theirs, marker, monkeypatch):
    Path("payload.py").write_text(marker)
    monkeypatch.syspath_prepend(Path.cwd())
    with stoker.load(theirs).code.active(), pytest.raises(stoker.ConfigError, match="trust-code"):
        Reference("payload", "f", ()).load()


def test_your_own_code_needs_no_trust_and_imports_none_of_theirs(theirs, marker):
    (theirs / "code").mkdir()
    (theirs / "code/helper.py").write_text(marker)
    code = {"root": str(theirs / "code"), "paths": ["."], "modules": {"helper": "helper.py"}}
    edit(theirs / "run.json", code=code | {"assets": []})
    Path("../own").mkdir()
    Path("../own/mine.py").write_text("import helper\ndef loss(a, b): return (a - b).abs()")
    assert stoker.resume(theirs, ["loss=../own/mine.py:loss"]).status == "finished"
    edit(theirs / "config.yaml", callbacks=["code/helper.py:f"])
    with pytest.raises(stoker.ConfigError, match="--trust-code"):
        stoker.resume(theirs, ["loss=../own/mine.py:loss"])


def test_starting_from_their_weights_runs_nothing(theirs, marker):
    (theirs / "payload.py").write_text(marker)
    edit(theirs / "config.yaml", model="payload.py:f")
    assert stoker.train("plain.yaml", {"weights": theirs})[0].status == "finished"


def test_a_file_added_to_your_own_run_cannot_stand_in_for_a_library(marker):
    config = write_config("lib.yaml", metrics=["sklearn.metrics:r2_score"])
    run = stoker.train(config, verbose=0)[0].directory
    (run / "sklearn.py").write_text(marker)
    with pytest.raises(stoker.ConfigError, match=r"sklearn\.py.*--trust-code"):
        stoker.resume(run, {"epochs": 3})


def test_a_copied_project_runs_no_bytecode_and_no_file_that_a_library_asks_for(marker, monkeypatch):
    monkeypatch.chdir(shutil.copytree(".", "../copied"))
    Path("optional_extra.py").write_text(marker)
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    py_compile.compile(
        "optional_extra.py", cache_from_source("helper.py"), invalidation_mode=unchecked
    )
    assert stoker.resume(RUN, {"epochs": 3}).status == "finished"

    class Library(stoker.Callback):
        def on_start(self, event):
            import_module("optional_extra")

    with pytest.raises(stoker.ConfigError, match=r"optional_extra\.py.*--trust-code"):
        stoker.resume(RUN, {"epochs": 4, "callbacks": [Library()]})


def test_a_task_that_you_pass_may_name_its_metrics():
    class Own(stoker.Task):
        def loss(self, model, batch):
            return stoker.Loss((model(batch[0])[:, 0] - batch[1]).abs().sum(), len(batch[1]))

        def metrics(self):
            return ["sklearn.metrics:r2_score"]

    stoker.Trainer(mlp(), task=Own(), epochs=1, directory="own", verbose=0).fit(regression())
    assert len(stoker.load("own", {"task": Own()}, model=mlp()).predict(regression()[0])) == 96

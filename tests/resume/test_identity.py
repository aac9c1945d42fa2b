"""The same command continues or reuses. An edit never loses a result, nor gets an old one."""

import json
import shutil
from pathlib import Path

import pytest
from stopping import Crash, Stopper, assert_same_run, crash, interrupt
from support import cli, houses, record, weights_bytes, write_config

import stoker

BASE = Path("runs/houses/base/seed0")
SECOND = Path("runs/houses/base@2/seed0")
MODEL = """
from torch import nn
{imports}

class Net(nn.Sequential):
    def __init__(self, in_features, out_features):
        super().__init__(nn.Linear(in_features, WIDTH), nn.Linear(WIDTH, out_features))
"""


def train(*words):
    """The one run's entry, and what was printed."""
    done = cli("train", "houses.yaml", "--json", *words)
    assert done.exit_code == 0, done.stderr
    (run,) = json.loads(done.stdout)["runs"]
    return Path(run["directory"]), run["reused"], done.stderr


def stop(step=3, **overrides):
    with pytest.raises(KeyboardInterrupt):
        stoker.train("houses.yaml", {"callbacks": [Stopper(step, interrupt)], **overrides})


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {file: file.read_bytes() for file in files}


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def test_a_finished_run_is_reused_and_left_untouched():
    write_config()
    train()
    before = contents("runs")
    directory, reused, said = train()
    assert (directory, reused) == (BASE, True)
    assert "Reusing" in said
    assert contents("runs") == before


def test_an_unfinished_run_is_continued():
    write_config()
    stop()
    assert (record(BASE)["status"], record(BASE)["steps"]) == ("interrupted", 3)
    directory, reused, said = train()
    assert (directory, reused) == (BASE, False)
    assert "from step 3" in said


@pytest.mark.parametrize(
    "words",
    [["workers=0"], ["log_every=1 step"], ["checkpoint.keep=all"], ["threads=1"], ["seeds=1"]],
)
def test_what_does_not_decide_the_result_does_not_count(words):
    write_config()
    train()
    assert train(*words)[:2] == (BASE, True)


def test_the_way_a_config_is_written_does_not_count():
    config = json.loads(write_config().read_text())
    train()
    Path("houses.csv").rename("renamed.csv")
    config["data"]["train"] = "renamed.csv"
    Path("houses.yaml").write_text("# reordered\n" + json.dumps(dict(reversed(config.items()))))
    assert train("seed=0")[:2] == (BASE, True)


def test_a_changed_setting_starts_a_new_folder_and_going_back_reuses_the_old():
    write_config()
    train()
    before = contents(BASE)
    write_config(epochs=3, clip_norm=0.5)
    directory, reused, said = train()
    assert (directory, reused) == (SECOND, False)
    assert "epochs: 2 -> 3" in said
    assert "clip_norm: " in said
    write_config(epochs=1)
    assert f"differs from {BASE}: epochs: 2 -> 1." in train()[2]  # the nearest, not the newest
    write_config()
    assert train()[:2] == (BASE, True)
    assert contents(BASE) == before


def test_an_edit_is_not_ignored_by_an_unfinished_run():
    write_config()
    stop()
    write_config(optimizer={"type": "sgd", "lr": 0.01})
    directory, _, said = train()
    assert directory == SECOND
    assert "`resume` would take it on" in said
    assert record(BASE)["status"] == "interrupted"


def test_one_changed_cell_is_other_data():
    write_config()
    train()
    table = houses()
    table.loc[60, "area"] += 0.1
    table.to_csv("houses.csv", index=False)
    directory, _, said = train()
    assert directory == SECOND
    assert "data.train has changed" in said


def test_starting_weights_count_by_content():
    write_config()
    for seed in (1, 2):
        (other,) = stoker.train("houses.yaml", {"seed": seed}, runs="others")
        shutil.copy(other.directory / "model.safetensors", "start.safetensors")
        write_config(weights="start.safetensors")
        directory, reused, said = train()
    assert (directory, reused) == (SECOND, False)
    assert "weights has changed" in said


LAYOUTS = {
    "beside it": ("from sizes import WIDTH", "sizes.py", {}),
    "two imports away": ("from near import WIDTH", "far.py", {"near.py": "from far import *"}),
    "in a package": (
        "from parts import WIDTH",
        "parts/sizes.py",
        {"parts/__init__.py": "from .sizes import WIDTH"},
    ),
    "in a bare folder": ("from parts.sizes import WIDTH", "parts/sizes.py", {}),
    "by a computed name": (
        "import importlib\nkind = 'sizes'\nWIDTH = importlib.import_module(f'parts.{kind}').WIDTH",
        "parts/sizes.py",
        {},
    ),
    "through sys.path": (
        "import sys, pathlib\nsys.path.insert(0, str(pathlib.Path(__file__).parent / 'lib'))\n"
        "from sizes import WIDTH",
        "lib/sizes.py",
        {},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_edit_to_what_the_model_imports_is_seen_and_run(layout, monkeypatch):
    monkeypatch.setattr("sys.path", [*__import__("sys").path])
    imports, edited, others = LAYOUTS[layout]
    write({"net.py": MODEL.format(imports=imports), edited: "WIDTH = 3", **others})
    write_config(model="net.py:Net")
    train()
    write({"unrelated.py": "WIDTH = 9"})
    assert train()[:2] == (BASE, True)
    write({edited: "WIDTH = 4"})
    directory, _, said = train()
    assert directory == SECOND
    assert f"{Path(edited).name} has changed" in said
    for name in ("net.py", edited, *others):
        Path(name).unlink()
    assert [stoker.load(run).model[0].out_features for run in (BASE, SECOND)] == [3, 4]


def test_a_run_whose_imports_cannot_be_known_is_continued_but_never_reused():
    write({"net.py": MODEL.format(imports="WIDTH = len(__import__('o' + 's'.lower()).sep)")})
    write_config(model="net.py:Net")
    stop()
    assert train()[:2] == (BASE, False)
    directory, _, said = train()
    assert directory == SECOND
    assert "what net.py imports at line 3 cannot be known" in said


def test_an_edit_while_the_run_starts_is_not_filed_under_the_old_code():
    edits = "WIDTH = 3\nopen(__file__, 'a').write('# more')"
    write({"net.py": MODEL.format(imports=edits)})
    done = cli("train", write_config(model="net.py:Net"))
    assert done.exit_code == 2
    assert "net.py was edited while the run was starting" in done.stderr


def test_restart_trains_anew_and_deletes_nothing():
    write_config()
    train()
    before = contents(BASE)
    assert train("--restart")[:2] == (SECOND, False)
    assert contents(BASE) == before
    assert weights_bytes(SECOND) == weights_bytes(BASE)
    assert train()[:2] == (SECOND, True)


def test_of_several_seeds_the_finished_are_skipped_and_the_broken_continued():
    write_config(stack=False)
    train()
    stop(seed=1)
    watcher = Stopper()
    results = stoker.train("houses.yaml", {"seeds": 3, "callbacks": [watcher]})
    assert [result.directory for result in results] == [
        BASE.with_name(f"seed{n}") for n in range(3)
    ]
    assert [result.reused for result in results] == [True, False, False]
    assert watcher.starts == [3, 0]
    (unbroken,) = stoker.train("houses.yaml", {"seed": 1}, runs="unbroken")
    assert_same_run(results[1].directory, unbroken.directory)


def test_a_new_seed_of_another_setting_does_not_join_the_old_folder():
    write_config()
    train()
    write_config(epochs=3)
    assert train("seed=1")[0] == SECOND.with_name("seed1")


def test_a_run_that_failed_at_once_gives_up_its_name():
    write_config()
    with pytest.raises(Crash):
        stoker.train("houses.yaml", {"callbacks": [Stopper(1, crash)]})
    assert (record(BASE)["status"], record(BASE)["error"]) == ("failed", "Crash()")
    write_config(data={"drop": ["band", "town"]})
    assert train()[0] == BASE
    assert "coast" not in (BASE / "inputs.json").read_text()


class Impatient(stoker.Callback):
    def __init__(self, steps):
        self.steps = steps

    def on_step(self, event):
        if event.step == self.steps:
            event.stop()


def test_a_callback_counts_once_it_has_stopped_the_run():
    write_config()
    runs = [stoker.train("houses.yaml", {"callbacks": [Impatient(n)]})[0] for n in (2, 2, 3)]
    assert [(run.steps, run.reused) for run in runs] == [(2, False), (2, True), (3, False)]

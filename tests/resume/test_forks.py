"""`stoker resume`: edits are applied and shown, or refused."""

import json
import shutil
from pathlib import Path

import pytest
from stopping import Crash, Stopper, assert_same_run, crash, interrupt
from support import cli, houses, logged, record, weights_bytes, write_config

import stoker

BASE = Path("runs/houses/base/seed0")
FORK = Path("runs/houses/base@2/seed0")
STEADY = {"schedule": "constant", "optimizer": {"type": "adamw", "lr": 0.01}}


def train(**overrides):
    return stoker.train("houses.yaml", overrides)[0]


def resume(*words, run=BASE):
    done = cli("resume", run, "--json", *words)
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)["runs"][0], done.stderr


def rates(run):
    return [row["metrics"]["lr"] for row in logged(run) if row["split"] == "train"]


@pytest.fixture
def parent():
    write_config(**STEADY)
    return train()


def test_with_no_change_it_goes_on_in_place():
    write_config()
    with pytest.raises(KeyboardInterrupt):
        train(callbacks=[Stopper(3, interrupt)])
    run, _ = resume("callbacks=[]", "checkpoint.keep=1", run="houses/base")
    assert (Path(run["directory"]), run["reused"]) == (BASE, False)
    assert_same_run(BASE, stoker.train("houses.yaml", runs="unbroken")[0].directory)
    assert resume()[0]["reused"]


def test_more_epochs_fork_and_equal_the_longer_run(parent):
    before = weights_bytes(BASE), record(BASE)
    run, said = resume("epochs=4")
    assert Path(run["directory"]) == FORK
    assert f"A fork of {BASE} at step {parent.steps}: epochs: 2 -> 4." in said
    lineage = record(FORK)["parent"]
    assert (lineage["directory"], lineage["step"]) == (str(BASE.resolve()), parent.steps)
    assert (weights_bytes(BASE), record(BASE)) == before
    assert_same_run(FORK, train(epochs=4).directory)
    assert resume("epochs=4")[0] == run | {"reused": True}


def test_a_new_rate_takes_effect_from_the_fork(parent):
    resume("epochs=4", "optimizer.lr=0.001")
    assert rates(FORK) == pytest.approx([0.01, 0.01, 0.001, 0.001])


def test_a_fork_can_be_stopped_and_forked_without_its_parent(parent):
    with pytest.raises(Crash):
        stoker.resume(BASE, {"epochs": 3, "callbacks": [Stopper(parent.steps + 1, crash)]})
    shutil.rmtree(BASE.parent)
    assert Path(resume("callbacks=[]", run=FORK)[0]["directory"]) == FORK
    third = stoker.resume(FORK, {"epochs": 4}).directory
    assert third == Path("runs/houses/base@3/seed0")
    assert_same_run(third, train(epochs=4).directory)


def test_the_forks_of_several_seeds_share_a_folder():
    write_config(**STEADY)
    parents = stoker.train("houses.yaml", {"seeds": 2})
    forks = [stoker.resume(each.directory, {"epochs": 3}).directory for each in parents]
    assert forks == [FORK, FORK.with_name("seed1")]


def test_a_fork_of_a_later_checkpoint_is_another_run():
    write_config(**STEADY)
    forks = []
    for step in (2, 4):
        with pytest.raises(KeyboardInterrupt):
            train(callbacks=[Stopper(step, interrupt)])
        forks.append(stoker.resume(BASE, {"optimizer.lr": 0.1, "callbacks": []}))
    assert [record(fork.directory)["parent"]["step"] for fork in forks] == [2, 4]


def test_a_fork_may_be_named(parent):
    assert resume("epochs=3", "name=longer")[0]["directory"] == "runs/houses/longer/seed0"


@pytest.mark.parametrize(
    ("word", "reason"),
    [
        ("batch_size=16", "batch_size: 32 -> 16"),
        ("data.split_seed=1", "could end up held out"),
        ("seed=4", "the old seed"),
        ("epochs=1", "already"),
        ("model.hidden=[9]", "do not fit this model"),
    ],
)
def test_what_cannot_be_applied_is_refused_and_takes_no_name(parent, word, reason):
    done = cli("resume", BASE, word)
    assert done.exit_code != 0
    assert reason in done.stderr
    assert Path(resume("epochs=3")[0]["directory"]) == FORK


def test_changed_data_is_refused(parent):
    houses(seed=1).to_csv("houses.csv", index=False)
    with pytest.raises(stoker.ConfigError, match=r"data\.train has changed"):
        stoker.resume(BASE, {"epochs": 3})


def test_a_run_that_stopped_early_stays_stopped_unless_it_is_forked():
    write_config(**STEADY, epochs=20, early_stopping={"patience": "1 epoch", "min_delta": 1e12})
    stopped = train()
    assert record(BASE)["stopped_by"] == "early_stopping"
    assert train().steps == resume()[0]["steps"] == stopped.steps
    assert resume("early_stopping.patience=3 epochs")[0]["steps"] > stopped.steps


def test_fixed_code_goes_on_from_the_checkpoint():
    Path("loss.py").write_text(
        "calls = []\n"
        "def loss(output, target):\n"
        "    calls.append(output.requires_grad)\n"
        "    assert sum(calls) < 6\n"
        "    return (output - target).square().mean()\n"
    )
    write_config(loss="loss.py:loss", checkpoint={"every": "2 steps"})
    with pytest.raises(AssertionError):
        train()
    Path("loss.py").write_text(Path("loss.py").read_text().replace("< 6", "< 600"))
    run, said = resume()
    assert "at step 4: loss.py has changed" in said
    assert "< 600" in (FORK / "code/loss.py").read_text()
    assert "< 600" not in (BASE / "code/loss.py").read_text()
    assert_same_run(run["directory"], train(name="unbroken").directory)


def test_a_finished_run_without_checkpoints_cannot_be_forked(parent):
    shutil.rmtree(BASE / "checkpoints")
    with pytest.raises(stoker.StorageError, match="no checkpoint left"):
        stoker.resume(BASE, {"epochs": 3})


def test_another_machine_goes_on_and_says_so_unless_that_is_forbidden():
    write_config()
    with pytest.raises(KeyboardInterrupt):
        train(callbacks=[Stopper(3, interrupt)])
    earlier = record(BASE)
    earlier["versions"]["torch"] = "2.0.0"
    (BASE / "run.json").write_text(json.dumps(earlier))
    with pytest.raises(stoker.ConfigError, match=r"torch from 2\.0\.0"):
        train(deterministic=True)
    assert cli("train", "houses.yaml").stderr.count("not exact") == 1
    assert record(BASE)["exact"] is False
    assert "torch from 2.0.0" in record(BASE)["inexact_because"][0]
    assert stoker.resume(BASE, {"epochs": 3}).exact is False

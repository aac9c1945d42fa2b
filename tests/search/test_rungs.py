"""A run that pauses at a rung, and goes on."""

from dataclasses import replace
from pathlib import Path

import pytest
from support import cli, logged, record, weights_bytes, write_config

import stoker
from stoker.experiment.plan import plan
from stoker.experiment.runner import Runner


def up_to(rung, config):
    with Runner() as runner:
        return runner.run([replace(job, rung=rung) for job in plan(config, (), Path("runs"))])


@pytest.mark.parametrize("more", [{}, {"seeds": 2, "stack": True}])
def test_a_run_that_paused_ends_as_one_that_did_not(more):
    config = write_config(epochs=6, data={"test": 0.1}, **more)
    whole = stoker.train(config, runs="whole")
    for rung, steps in ((1 / 9, 3), (0.4, 9)):  # an epoch has 3 steps
        paused = up_to(rung, config)
        assert {(each.status, each.steps) for each in paused} == {("pruned", steps)}
        assert list(paused[0].metrics) == ["valid"]
    assert all(each.reused and each.steps == 9 for each in up_to(1 / 9, config))
    assert "pruned" in cli("list", "--status", "pruned").stdout
    for ours, theirs in zip(up_to(1.0, config), whole, strict=True):
        assert weights_bytes(ours.directory) == weights_bytes(theirs.directory)
        assert logged(ours.directory) == logged(theirs.directory)
        assert "rung" not in record(ours.directory)


def test_patience_that_runs_out_at_the_rung_ends_the_run():
    config = write_config(epochs=6, optimizer={"lr": 0.0}, ema=None, early_stopping="1 epoch")
    (result,) = up_to(1 / 3, config)
    assert (result.status, result.steps) == ("finished", 8)

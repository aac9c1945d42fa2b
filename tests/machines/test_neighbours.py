"""Beside other work on the machine."""

import itertools
import time

import psutil
import pytest
import torch
from side_by_side import wait_until
from support import write_config

import stoker
from stoker.callbacks import progress
from stoker.experiment import spinning


@pytest.mark.skipif(not spinning._gnu_openmp(), reason="needs GNU OpenMP")
def test_threads_give_way_while_others_work_and_keep_their_bits(monkeypatch):
    """OpenMP stops spinning while it has more threads than cores."""
    others, process = [0.0], psutil.Process()
    monkeypatch.setattr(spinning, "_LOOK_SECONDS", 0.002)
    monkeypatch.setattr(spinning, "_others_seconds", lambda _: others[0] * time.monotonic())
    values = torch.randn(1 << 20)
    torch.set_num_threads(2)
    try:
        total = values.sum()
        with spinning.giving_way(2, range(2)):
            calm = {thread.id for thread in process.threads()}

            def sleepers():
                return {thread.id for thread in process.threads()} - calm

            others[0] = 1.0
            wait_until(sleepers)
            assert values.sum() == total and torch.get_num_threads() == 2
            others[0] = 0.0
            wait_until(lambda: not sleepers())
    finally:
        torch.set_num_threads(1)


def test_slow_steps_show_progress_between_logs(monkeypatch, capsys):
    monkeypatch.setattr(progress, "monotonic", itertools.count(step=10).__next__)
    monkeypatch.setattr("stoker.engine.run._SHOW_SECONDS", 0)
    stoker.train(write_config(epochs=1, log_every="100 steps"))
    lines = capsys.readouterr().err
    assert all(f"step {step}/4" in lines for step in (1, 2, 3))

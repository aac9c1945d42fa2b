"""Full disks, read-only folders and damaged files: a clear error, and nothing lost."""

import ctypes
import json
import os
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from stopping import Crash, Stopper, assert_same_run, crash, fitting, interrupt
from support import cli, logged, mlp, record, regression, write_config
from torch import nn

import stoker
from stoker.data.order import EpochOrder
from stoker.state.store import CheckpointStore

RUN = Path("runs/houses/base/seed0")


@pytest.fixture
def unbroken():
    """Its checkpoints are much larger than any other file but the weights."""
    model = {"type": "mlp", "hidden": [128, 128], "dropout": 0.1}
    write_config(model=model, log_every="1 step", checkpoint={"every": "2 steps"})
    return stoker.train("houses.yaml", runs="unbroken")[0].directory


def stop_at(step):
    with pytest.raises(KeyboardInterrupt):
        stoker.train("houses.yaml", {"callbacks": [Stopper(step, interrupt)]})


def rerun():
    done = cli("train", "houses.yaml")
    assert done.exit_code == 0, done.stderr
    return done.stderr


@contextmanager
def room_for(size):
    """A write past this size in any file fails, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def bound_by_permissions():
    """Root, on Linux, lays down its right to ignore them for a while."""
    if os.geteuid():
        yield
        return
    libc, header = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0)
    rights = (ctypes.c_uint32 * 6)()
    assert libc.capget(header, rights) == 0
    effective = rights[0]
    rights[0] &= ~0b10  # CAP_DAC_OVERRIDE
    assert libc.capset(header, rights) == 0
    try:
        yield
    finally:
        rights[0] = effective
        libc.capset(header, rights)


@contextmanager
def read_only(folder):
    modes = {path: path.stat().st_mode for path in (Path(folder), *Path(folder).rglob("*"))}
    for path, mode in modes.items():
        path.chmod(mode & 0o555)
    try:
        with bound_by_permissions():
            yield
    finally:
        for path, mode in modes.items():
            path.chmod(mode)


@pytest.mark.parametrize("size", [0, 300, 20_000])
@pytest.mark.parametrize("step", [0, 3, 8])
def test_a_full_disk_is_loud_and_loses_nothing(unbroken, step, size):
    """At the start, in mid-run, and when only the final files are left to write."""
    if step:
        stop_at(step)
    with room_for(size):
        failed = cli("train", "houses.yaml")
    assert failed.exit_code == 1
    assert "cannot write runs/" in failed.stderr
    assert "Free some space" in failed.stderr
    assert not list(RUN.rglob(".partial*"))
    assert (f"from step {step} " if step else "Training for") in rerun()
    assert_same_run(RUN, unbroken)


def test_a_disk_that_fills_in_the_middle_of_a_row(unbroken):
    def fill():
        size = (RUN / "metrics.jsonl").stat().st_size + 20
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with room_for(limits[0]), pytest.raises(stoker.StorageError, match=r"metrics\.jsonl"):
        stoker.train("houses.yaml", {"callbacks": [Stopper(5, fill)]})
    assert not (RUN / "metrics.jsonl").read_text().endswith("\n")
    assert "from step 4 " in rerun()
    assert_same_run(RUN, unbroken)


@pytest.mark.parametrize("folder", ["runs", RUN, RUN / "checkpoints"])
def test_a_read_only_folder_fails_before_any_step(unbroken, folder):
    stop_at(3)
    watcher = Stopper()
    with read_only(folder), pytest.raises(stoker.StorageError, match="Permission denied"):
        stoker.train("houses.yaml", {"callbacks": [watcher]})
    assert watcher.last == 0
    rerun()
    assert_same_run(RUN, unbroken)


def test_a_read_only_root_fails_at_once_and_a_finished_run_in_one_still_serves(unbroken):
    with read_only("unbroken"):
        assert stoker.train("houses.yaml", runs="unbroken")[0].reused
        assert cli("predict", unbroken, "houses.csv", "--checkpoint", "last").exit_code == 0
        failed = cli("train", "houses.yaml", "epochs=3", "--runs", "unbroken")
    assert failed.exit_code == 1
    assert "Permission denied" in failed.stderr
    assert "Training for" not in failed.stderr


def test_a_file_in_the_folders_place_is_a_clear_error():
    Path("runs").touch()
    assert "cannot write runs/" in cli("train", write_config()).stderr


@pytest.mark.parametrize(("damaged", "said"), [([5], "from step 4 "), ([4, 5], "Training for")])
def test_damaged_checkpoints_are_passed_over(unbroken, damaged, said):
    stop_at(5)
    for step in damaged:
        os.truncate(RUN / f"checkpoints/step-{step:09d}/state.safetensors", 1000)
    printed = rerun()
    assert printed.count("is damaged") == len(damaged)
    assert said in printed
    assert_same_run(RUN, unbroken)


def test_a_newer_checkpoint_is_refused_and_kept(unbroken):
    stop_at(5)
    file = RUN / "checkpoints/step-000000005/state.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 99}))
    failed = cli("train", "houses.yaml")
    assert (failed.exit_code, file.exists(), len(logged(RUN))) == (1, True, 6)
    assert "newer Stoker" in failed.stderr


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"format": 99}', "newer Stoker"),
        ('{"form', "cannot read"),
        ('{"format": 1}', "not the record"),
    ],
)
def test_a_record_that_cannot_be_used_is_left_alone(unbroken, text, said):
    shutil.copytree("unbroken", "runs")
    (RUN / "run.json").write_text(text)
    assert said in cli("resume", RUN).stderr
    assert said in rerun()
    assert (RUN / "run.json").read_text() == text
    assert_same_run("runs/houses/base@2/seed0", unbroken)


def test_lost_weights_are_written_again_or_trained_anew(unbroken):
    shutil.copytree("unbroken", "runs")
    (RUN / "model.safetensors").unlink()
    assert "from step 8 " in rerun()
    assert_same_run(RUN, unbroken)
    (RUN / "model.safetensors").unlink()
    shutil.rmtree(RUN / "checkpoints")
    assert "its weights are gone" in rerun()
    assert logged(RUN) == logged(unbroken)


def test_a_lost_metric_log_does_not_stop_a_resume(unbroken):
    stop_at(5)
    os.truncate(RUN / "metrics.jsonl", 30)
    assert "metrics.jsonl has lost rows" in rerun()
    assert logged(RUN) == [row for row in logged(unbroken) if row["step"] > 5]


def test_no_pickle_and_no_litter(unbroken):
    files = {path.suffix or path.name for path in unbroken.rglob("*") if path.is_file()}
    assert files - {".lock"} == {".safetensors", ".json", ".jsonl", ".yaml", ".txt", ".csv"}


class Counted(torch.utils.data.Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, index):
        READ.append(index)
        return torch.full((4,), index / 96), torch.ones(1)


READ = []


@pytest.mark.parametrize("step", [5, 601])
def test_a_resume_reads_the_next_batches_and_no_past_one(step):
    job = fitting(mlp, Counted(), steps=step + 20, batch_size=8, workers=0, shuffle=True)
    with pytest.raises(KeyboardInterrupt):
        job(".", [Stopper(step, interrupt)])
    READ.clear()
    job(".")
    resumed = READ.copy()
    READ.clear()
    job("unbroken")
    assert resumed[-160:] == READ[-160:]  # into the epoch after
    assert resumed[:-160] == READ[: -8 * (step + 20)]  # the few that any start looks at
    assert len(resumed) <= 160 + 10


def test_the_order_seeks_to_any_step():
    order = EpochOrder(100, 10, shuffle=True)
    assert next(order.updates(10**15, 10**16)).step == 10**15


def test_a_checkpoint_holds_the_live_weights_their_average_and_its_count():
    (result,) = fitting(mlp, regression(), steps=5, ema=0.9)(".")
    state = CheckpointStore(result.directory / "checkpoints").load(5)
    (plain,) = fitting(mlp, regression(), steps=5)("plain")
    torch.testing.assert_close(state["model"], load_file(plain.directory / "model.safetensors"))
    torch.testing.assert_close(state["ema"], load_file(result.directory / "model.safetensors"))
    assert not state["ema"]["0.weight"].equal(state["model"]["0.weight"])
    assert state["updates"] == 5


def test_a_wrapped_model_is_saved_under_its_plain_keys():
    (result,) = fitting(lambda: nn.DataParallel(mlp()), regression(), 0.2, steps=3, ema=0.5)(".")
    state = CheckpointStore(result.directory / "checkpoints").load(3)
    saved = load_file(result.directory / "model.safetensors")
    for weights in (saved, state["model"], state["ema"], state["best"]["weights"]):
        mlp().load_state_dict(weights)


def test_a_score_that_is_not_finite_is_not_best_after_a_resume_either():
    def score(target, prediction):
        return scores.pop(0)

    scores = [float("nan"), 2.0, float("inf"), 1.0, float("nan")]
    settings = {"metrics": [score], "monitor": {"metric": "score", "mode": "max"}}
    trainer = stoker.Trainer(
        mlp(), steps=5, eval_every="1 step", callbacks=[Stopper(1, interrupt)], **settings
    )
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(regression(), 0.2)
    assert trainer.resume().best_step == 2


def test_a_failure_is_recorded_with_the_last_saved_step(unbroken):
    with pytest.raises(Crash):
        stoker.train("houses.yaml", {"callbacks": [Stopper(5, crash)]})
    assert [record(RUN)[key] for key in ("status", "steps", "error")] == ["failed", 4, "Crash()"]
    rerun()
    assert record(RUN)["error"] is None

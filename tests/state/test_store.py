"""Whatever happens during a save, the last good checkpoint stays whole."""

import errno
import json
import os
from pathlib import Path

import pytest
import torch

from stoker import ConfigError, StorageError
from stoker.state.store import CheckpointStore


def state(step):
    return {"step": step, "weights": torch.full((1000,), float(step))}


def filled(*steps, keep=None, best=None):
    store = CheckpointStore(Path("checkpoints"), keep)
    for step in steps:
        store.save(step, state(step), best)
    return store


def names(store):
    return sorted(path.name for path in store.directory.iterdir())


@pytest.mark.parametrize(
    ("keep", "best", "left"),
    [(1, None, [10]), (2, None, [9, 10]), (2, 2, [2, 9, 10]), (None, None, [1, 2, 9, 10])],
)
def test_old_checkpoints_are_pruned_but_for_the_best(keep, best, left):
    assert names(filled(1, 2, 9, 10, keep=keep, best=best)) == [f"step-{n:09d}" for n in left]


def test_a_checkpoint_is_synced_then_renamed_and_only_then_is_another_pruned(monkeypatch):
    store, events, rename = filled(1, keep=1), [], Path.rename
    monkeypatch.setattr("stoker.state.store.sync", lambda path: events.append(f"sync {path.name}"))
    monkeypatch.setattr(
        Path, "rename", lambda a, b: events.append(f"move {a.name}") or rename(a, b)
    )
    store.save(2, state(2), None)
    assert events == [
        *("sync state.safetensors", "sync state.json", "sync .partial", "move .partial"),
        *("sync checkpoints", "move step-000000001"),
    ]


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-9] ^= 1
    file.write_bytes(content)


DAMAGE = {
    "missing": Path.unlink,
    "empty": lambda file: file.write_bytes(b""),
    "truncated": lambda file: os.truncate(file, file.stat().st_size // 2),
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "one bit": flip_a_bit,
    "something else": lambda file: file.write_text("[1, 2]"),
}


@pytest.mark.parametrize("file", ["state.json", "state.safetensors"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_falls_back_and_says_so(damage, file, caplog):
    store = filled(1, 2)
    DAMAGE[damage](store.path(2) / file)
    with pytest.raises(StorageError, match="is damaged"):
        store.load(2)
    assert store.newest(repair=False)["step"] == 1
    assert store.steps() == [1, 2]
    assert store.newest()["weights"].eq(1).all()
    assert names(store) == ["damaged-step-000000002", "step-000000001"]
    assert "step-000000002 is damaged" in caplog.text
    assert "Falling back to step 1" in caplog.text


def test_an_edited_number_is_damage():
    store = filled(1, 2)
    file = store.path(2) / "state.json"
    file.write_text(file.read_text().replace('"step": 2', '"step": 3'))
    assert store.newest()["step"] == 1


def test_a_newer_format_is_refused_and_left_alone():
    store = filled(1, 2)
    (store.path(2) / "state.json").write_text(json.dumps({"format": 99, "other": "layout"}))
    with pytest.raises(StorageError, match="newer Stoker"):
        store.newest()
    assert store.steps() == [1, 2]


def test_a_checkpoint_that_cannot_be_read_just_now_is_not_passed_over(monkeypatch):
    def refuse(path):
        raise OSError(errno.EIO, "Input/output error")

    store = filled(1, 2)
    monkeypatch.setattr("stoker.state.checkpoints.digest_file", refuse)
    with pytest.raises(StorageError, match="Input/output error"):
        store.newest()
    assert store.steps() == [1, 2]


def test_what_a_kill_left_is_never_read_and_is_cleared():
    store = filled(1, 2)
    store.path(2).rename(store.directory / ".partial")
    assert store.newest()["step"] == 1
    assert names(store) == ["step-000000001"]


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
@pytest.mark.parametrize("nth", range(4))
def test_a_save_that_fails_at_any_point_leaves_a_whole_checkpoint(nth, fault, monkeypatch):
    store, calls = filled(1, keep=1), iter(range(9))

    def fsync(descriptor):
        if next(calls) == nth:
            raise fault

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(StorageError if isinstance(fault, OSError) else KeyboardInterrupt):
        store.save(2, state(2), None)
    assert store.load(1)["weights"].eq(1).all()
    assert ".partial" not in names(store)


def test_a_step_that_was_not_kept_names_those_that_were():
    with pytest.raises(ConfigError, match=r"no step 1\. The steps kept: 2, 3"):
        filled(1, 2, 3, keep=2).load(1)

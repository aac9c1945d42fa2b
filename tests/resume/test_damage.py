"""Every file of a run that is read back is verified, and then written again or named."""

import json
import shutil
from pathlib import Path

import pytest
from stopping import Crash, Stopper, assert_same_run, crash, interrupt
from support import ROOT, cli, record, write_config

import stoker

RUN = Path("runs/houses/base/seed0")
DEEP = b"[" * 200_000
OVERVIEWS = (["list"], ["compare"], ["compare", "--epoch", "last"], ["report"])


@pytest.fixture
def whole():
    """A finished run, and its twin in RUN."""
    write_config(checkpoint={"every": "2 steps"})
    (result,) = stoker.train("houses.yaml", runs="whole")
    shutil.copytree("whole", "runs")
    return result.directory


def change_a_digit(file):
    """The last one, so that the file is still of its format and only a checksum can tell."""
    content = bytearray(file.read_bytes())
    digits = [place for place, byte in enumerate(content) if byte in b"23456789"]
    content[-3 if file.suffix == ".safetensors" else digits[-1]] ^= 1
    file.write_bytes(content)
    return bytes(content)


def rewrite(run, **entries):
    (run / "run.json").write_text(json.dumps(record(run) | entries))


def assert_named(done, file):
    assert done.exit_code in (1, 2)
    assert str(file) in done.stderr


def test_new_data_is_scored_without_the_record_of_samples(whole):
    (RUN / "samples.safetensors").unlink()
    done = cli("evaluate", RUN, "houses.csv")
    assert done.exit_code == 0 and "samples.safetensors is missing" in done.stderr


@pytest.mark.parametrize(
    "name", ["model.safetensors", "inputs.json", "config.yaml", "predictions/valid.csv"]
)
def test_a_changed_byte_is_named_by_predict_and_mended_by_train(whole, name):
    damaged = change_a_digit(RUN / name)
    assert_named(cli("predict", RUN, "houses.csv", "--interval", "0.5"), RUN / name)
    done = cli("train", "houses.yaml")
    assert f"{RUN / name} is damaged" in done.stderr
    assert "from step 8 " in done.stderr
    assert_same_run(RUN, whole)
    assert (RUN / name).read_bytes() == (whole / name).read_bytes()
    assert (RUN / f"damaged-{Path(name).name}").read_bytes() == damaged
    assert stoker.train("houses.yaml")[0].reused


def test_damaged_weights_without_a_checkpoint_are_trained_anew(whole):
    change_a_digit(RUN / "model.safetensors")
    shutil.rmtree(RUN / "checkpoints")
    assert "model.safetensors is damaged" in cli("train", "houses.yaml").stderr
    assert_same_run("runs/houses/base@2/seed0", whole)


@pytest.mark.parametrize("source", [RUN, RUN / "model.safetensors"])
def test_damaged_weights_start_no_other_run(whole, source):
    change_a_digit(RUN / "model.safetensors")
    assert_named(cli("train", "houses.yaml", f"weights={source}"), "model.safetensors is damaged")


def test_an_unfinished_run_fits_its_damaged_inputs_again(whole):
    shutil.rmtree("runs")
    with pytest.raises(KeyboardInterrupt):
        stoker.train("houses.yaml", {"callbacks": [Stopper(3, interrupt)]})
    change_a_digit(RUN / "inputs.json")
    assert "from step 3 " in cli("train", "houses.yaml").stderr
    assert_same_run(RUN, whole)


def test_other_line_ends_deleted_predictions_and_new_entries_are_no_damage(whole):
    expected = cli("predict", whole, "houses.csv").stdout
    for name in ("config.yaml", "inputs.json", "metrics.jsonl"):
        (RUN / name).write_bytes((RUN / name).read_bytes().replace(b"\n", b"\r\n"))
    shutil.rmtree(RUN / "predictions")
    rewrite(RUN, later={"any": [1, None]})
    assert cli("predict", RUN, "houses.csv").stdout == expected
    assert stoker.train("houses.yaml")[0].reused


def test_an_edit_on_purpose_is_let_through_as_the_message_says(whole):
    change_a_digit(RUN / "model.safetensors")
    checksums = record(RUN)["checksums"]
    del checksums["model.safetensors"]
    rewrite(RUN, checksums=checksums)
    assert cli("predict", RUN, "houses.csv").exit_code == 0


@pytest.mark.parametrize(
    "row", [None, DEEP, b"[]", b'{"step": "one"}', b'{"step": 1, "metrics": 2}']
)
def test_a_damaged_log_is_named(whole, row, caplog):
    log = RUN / "metrics.jsonl"
    if row is None:
        change_a_digit(log)
    else:
        log.write_bytes(row + b"\n" + log.read_bytes())
    assert str(log) in cli("report").stderr
    rewrite(RUN, checksums={} if row else record(RUN)["checksums"])
    assert [cli(*words).exit_code for words in OVERVIEWS] == [0] * 4
    (result,) = stoker.train("houses.yaml", verbose=0)
    caplog.clear()
    assert len(result.history) == len(stoker.train("houses.yaml", runs="whole")[0].history)
    assert f"{log} is damaged" in caplog.text


def test_code_that_is_vouched_for_is_still_named_if_it_has_changed():
    Path("own.py").write_text("from torch.nn import L1Loss\n")
    stoker.train(write_config(loss="own.py:L1Loss"))
    (RUN / "code/own.py").write_text("from torch.nn import MSELoss as L1Loss\n")
    done = cli("evaluate", RUN, "--trust-code")
    assert done.exit_code == 0 and f"{RUN}/code/own.py is no longer" in done.stderr


def test_a_fork_starts_from_no_other_checkpoint_than_its_own(whole, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(
            "stoker.experiment.run_store.FolderRunStore.starting_state", lambda *_: crash()
        )
        stoker.resume(RUN, {"epochs": 3})
    fork = Path("runs/houses/base@2/seed0")
    (other,) = stoker.train("houses.yaml", {"optimizer.lr": 0.5}, runs="other")
    shutil.rmtree(RUN / "checkpoints")
    shutil.copytree(other.directory / "checkpoints", RUN / "checkpoints")
    assert_named(cli("resume", fork), RUN / "checkpoints")


def test_a_fork_names_its_parents_damaged_inputs(whole):
    change_a_digit(RUN / "inputs.json")
    assert_named(cli("resume", RUN, "epochs=3"), RUN / "inputs.json")


@pytest.mark.parametrize("content", [DEEP, b"", b"[1]", b'{"format": "1"}'], ids=len)
def test_a_checkpoint_that_is_no_tree_is_passed_over(whole, content):
    (RUN / "checkpoints/step-000000008/state.json").write_bytes(content)
    (RUN / "model.safetensors").unlink()
    assert "Falling back" in cli("train", "houses.yaml").stderr
    assert_same_run(RUN, whole)


def test_any_entry_of_the_wrong_type_is_named_and_stops_no_overview(whole):
    odd = {str: 7, int: "7", float: 10**400, bool: 0, dict: [], list: [[]], type(None): [7]}
    saved = record(RUN)
    for key in ("steps", "seconds", "exact", "auto", "planned", "parent", "code", "checksums"):
        copy = shutil.copytree(RUN.parent, Path("runs/houses", key)) / "seed0"
        rewrite(copy, **{key: odd[type(saved[key])]})
        assert_named(cli("predict", copy, "houses.csv"), f"`{key}")
    nested = json.dumps(saved)[:-1] + ', "more": ' + "[" * 500 + "]" * 500 + "}"
    for name, text in {"deep": nested, "half": json.dumps(saved | {"error": "\ud800"})}.items():
        Path("runs", name).mkdir()
        Path("runs", name, "run.json").write_text(text)
        assert_named(cli("resume", Path("runs", name)), "run.json")
    assert [cli(*words).exit_code for words in OVERVIEWS] == [0] * 4
    assert len(json.loads(cli("list", "--json").stdout)["runs"]) == 1


@pytest.mark.parametrize("status", ["finished", "interrupted"])
def test_any_entry_may_be_missing_without_a_traceback(whole, status):
    saved = record(RUN) | {"status": status}
    for key in ("auto", "stopped_by", "member", "code", "seconds", "parent"):
        (RUN / "run.json").write_text(json.dumps({k: v for k, v in saved.items() if k != key}))
        for words in (["predict", RUN, "houses.csv"], ["resume", RUN], ["train", "houses.yaml"]):
            assert f"`{key}` is missing" in cli(*words).stderr
        shutil.rmtree("runs/houses/base@2", ignore_errors=True)


@pytest.mark.parametrize("content", [DEEP, b"{", b"[]", b"{}", None], ids=range(5))
def test_inputs_without_a_checksum_are_named_too(content):
    run = shutil.copytree(ROOT / "tests/formats/1", Path("old")) / "run"
    saved = json.loads((run / "inputs.json").read_text())
    saved["target"]["scale"] = ["1"]
    (run / "inputs.json").write_bytes(content or json.dumps(saved).encode())
    assert_named(cli("predict", run, "old/houses.csv", "--trust-code"), "inputs.json")
    assert_named(cli("resume", run, "epochs=4", "--trust-code"), "inputs.json")

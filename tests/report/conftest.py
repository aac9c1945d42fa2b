"""Run folders with chosen scores, written without training."""

import json
from pathlib import Path

import pytest
from support import cli

IDENTITY = {
    "task.type": "tabular",
    "data.train": "digest:aaaaaaaa",
    "data.valid.share": "0.1",
    "data.test.path": "digest:bbbbbbbb",
    "data.target.0": "price",
    "model.type": "mlp",
    "optimizer.lr": "0.001",
}


def _write_run(name, valid=1.0, test=1.0, *, seed=0, fold=None, setting=None, **entries):
    member = entries.pop("member", f"seed{seed}" + ("" if fold is None else f"-fold{fold}"))
    identity = IDENTITY | ({"seed": str(seed)} if seed else {})
    if fold is not None:
        identity |= {"data.test.path": None, "data.test.fold": str(fold)}
        identity["data.test.folds.count"] = "5"
    scores = {"valid": valid, "test": test}
    record = {
        "format": 1,
        "status": "finished",
        "member": member,
        "identity": {k: v for k, v in (identity | (setting or {})).items() if v is not None},
        "steps": 20,
        "best_step": 20,
        "metrics": {
            split: {"loss": 0.5, "mae": score, "r2": 1 - score}
            for split, score in scores.items()
            if score is not None
        },
        "monitor": {"metric": "loss", "mode": "min"},
        "directions": {"mae": "min", "r2": "max"},
    } | entries
    if record["status"] != "finished":
        record["metrics"] = {}
    folder = Path("runs", name, member or "")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "run.json").write_text(json.dumps(record).replace("NaN", "null"))
    return folder


@pytest.fixture
def write_run():
    """`valid` and `test` are the mae. `setting` changes the identity, and None removes a key."""
    return _write_run


@pytest.fixture
def write_seeds():
    def write(name, tests, valid=1.0, **options):
        return [_write_run(name, valid, test, seed=n, **options) for n, test in enumerate(tests)]

    return write


@pytest.fixture
def compared():
    """What `stoker compare --json` says of each setting, in its order."""

    def compare(*words):
        result = cli("compare", "--json", *words)
        assert result.exit_code == 0, result.stderr
        return {setting["name"]: setting for setting in json.loads(result.stdout)["settings"]}

    return compare

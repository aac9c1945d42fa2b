import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, mean_absolute_error, recall_score, roc_auc_score
from support import cli, houses, record, weights_bytes, write_config

import stoker
from stoker.engine.step import Step
from stoker.inference.greedy import greedy

GROUP = Path("runs/houses")
RATES = {"optimizer.lr": [1e-4, 0.03, 0.1]}
CLASSES = {"target": "band", "drop": ["price"]}


def train(data=None, **settings):
    return stoker.train(write_config(data=data, **{"stack": False} | settings))


def change(folder, **entries):
    (folder / "run.json").write_text(json.dumps(record(folder) | entries))


def test_the_best_is_chosen_on_validation_among_whole_settings():
    results = train({"test": 0.2}, sweep=RATES, monitor="mae")
    first, second, third = sorted(results, key=lambda each: each.metrics["valid"]["mae"])
    change(third.directory, metrics=third.metrics | {"test": {"mae": 0.0}})
    told = cli("evaluate", "houses", "--best", "--json")
    assert f"Using {first.directory.parent}, the best of 3 settings" in told.stderr
    assert json.loads(told.stdout)["metrics"] == pytest.approx(first.metrics["test"])
    assert "pass --best" in cli("predict", "houses", "houses.csv").stderr

    for entries in ({"status": "pruned"}, {"status": "finished", "planned": ["seed0", "seed1"]}):
        change(first.directory, **entries)
        assert stoker.load(GROUP, best=True).folder.path == second.directory
    for each in results:
        change(each.directory, metrics={"test": each.metrics["test"]})
    assert "test scores never choose" in cli("export", "houses", "--best", "-o", "m.onnx").stderr


def test_greedy_finds_the_weights_that_cancel_the_errors():
    noise, other = np.random.default_rng(0).normal(size=(2, 200, 1))
    assert greedy(np.stack([5 * other, noise, -2 * noise]), np.square) == [1, 1, 2]


def test_an_ensemble_is_its_members_weighted_mean_and_never_reads_the_test_rows():
    train({"test": 0.2, "valid": 0.3}, sweep=RATES, seeds=2, epochs=4)
    blend, table = stoker.load("houses", ensemble=True), houses(30, seed=1)
    paths = [member.folder.path for member in blend.members]
    assert 1 < len(set(paths)) < len(paths)
    alone = {path: stoker.load(path).predict(table)["prediction"] for path in set(paths)}
    mean = np.mean([alone[path] for path in paths], axis=0)
    np.testing.assert_allclose(blend.predict(table)["prediction"], mean, rtol=1e-5)
    expected = mean_absolute_error(table["price"], mean)
    assert blend.evaluate(table)["mae"] == pytest.approx(expected, rel=1e-5)

    singles = [record(each.parent)["metrics"]["valid"]["rmse"] for each in GROUP.rglob("run.json")]
    assert blend.evaluate(split="valid")["rmse"] < min(singles)
    for file in GROUP.rglob("test.csv"):
        file.unlink()
    assert [each.folder.path for each in stoker.load(GROUP, ensemble=True).members] == paths
    assert "is one setting" in cli("evaluate", paths[0].parent, "--ensemble").stderr


def test_an_ensemble_has_a_threshold_of_its_own():
    train(CLASSES | {"valid": 0.4}, sweep=RATES, threshold={"recall": 0.9})
    blend, table = stoker.load("houses", ensemble=True), houses(60, seed=1)
    (threshold,) = {member.config.threshold for member in blend.members}
    positive, held = record(blend.members[0].folder.path)["positive"], blend.valid.table
    assert (
        recall_score(held["band"] == positive, held[f"probability_{positive}"] > threshold) >= 0.9
    )
    said, scores = blend.predict(table), blend.evaluate(table)
    chances = said[f"probability_{positive}"]
    assert ((said["prediction"] == positive) == (chances > threshold)).all()
    f1 = f1_score(table["band"], said["prediction"], pos_label=positive)
    auc = roc_auc_score(table["band"] == positive, chances)
    assert (scores["f1"], scores["auc"]) == pytest.approx((f1, auc))


def test_folds_are_scored_on_their_own_rows():
    train(folds=2, seeds=2)
    model, oof = stoker.load("houses", best=True), pd.read_csv(GROUP / "base/oof.csv")
    scores, counts = model.evaluate_with_counts()
    assert scores["mae"] == pytest.approx(mean_absolute_error(oof["price"], oof["prediction"]))
    assert counts == {"samples": 120, "trained_on": 0}
    assert model.evaluate_with_counts(houses())[1]["trained_on"] > 90  # by one fold or the other


def test_a_refit_is_the_plain_run_on_all_rows_for_the_chosen_length(monkeypatch):
    validated = {"early_stopping": "2 epochs", "schedule": "plateau", "epochs": 30}
    split = {"test": {"share": 0.2, "by": "street"}}
    results = train(split, sweep={"optimizer.lr": [1e-4, 0.3]}, monitor="mae", **validated)
    best = min(results, key=lambda each: each.metrics["valid"]["mae"])
    epochs = best.best_step // record(best.directory)["steps_per_epoch"]
    assert 1 < epochs < 30

    with monkeypatch.context() as patch:
        patch.setattr(Step, "__call__", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        assert cli("refit", "houses").exit_code == 130
    result = stoker.resume("houses/refit")
    assert (result.directory, result.metrics) == (GROUP / "refit/seed0", {})
    assert record(result.directory)["samples"] == {"train": 120}
    assert stoker.refit("houses")[0].reused

    data = {"valid": None, "drop": ["band", "street"]}
    (plain,) = train(data, name="plain", epochs=epochs, schedule="cosine", optimizer={"lr": 0.3})
    assert weights_bytes(result.directory) == weights_bytes(plain.directory)
    assert stoker.load("houses", best=True).folder.path == best.directory
    assert "cannot change optimizer.lr" in cli("refit", "houses", "optimizer.lr=1").stderr
    counts = json.loads(cli("evaluate", "houses/refit", "--json").stdout)
    assert counts["trained_on"] == counts["samples"] == 120


def test_a_refit_keeps_the_threshold_and_a_test_file_that_it_has_not_seen():
    houses(40, seed=1).drop(columns="id").to_csv("later.csv", index=False)
    data = CLASSES | {"test": "later.csv", "id": None, "drop": ["price", "id"], "valid": 0.3}
    weighted = {"type": "cross_entropy", "weight": [1.0, 4.0]}
    (source,) = train(data, threshold="f1", loss=weighted, optimizer={"lr": 0.1})
    (result,) = stoker.refit("houses/base")
    for key in ("threshold", "calibration"):
        assert record(result.directory)[key] == record(source.directory)[key]
    assert record(result.directory)["samples"] == {"train": 120, "test": 40}
    (other,) = stoker.refit("houses/base", ["data.train=houses.csv", "name=all"])
    assert other.metrics == {}


def test_a_refit_has_the_intervals_of_its_folds_once_those_are_gone():
    def width(name):
        said = stoker.load(name).predict(houses(seed=1), interval=0.8)
        return (said["upper"] - said["lower"]).mean()

    train(folds=3)
    stoker.refit("houses")
    expected = width("houses/base")
    shutil.rmtree(GROUP / "base")
    assert width("houses/refit") == pytest.approx(expected, rel=0.1)

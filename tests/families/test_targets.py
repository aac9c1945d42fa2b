"""What labels are taken for, and what each kind of target makes of them."""

import json
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer

import stoker
from stoker.data.classes import ClassMap
from stoker.data.kinds import TwoReadings, kind_of
from stoker.errors import ConfigError, DataError
from stoker.family.data import Files
from stoker.family.training import Amounts, Classes, Tags
from stoker.tasks.family import from_json

FAMILY = """
import json
from pathlib import Path
import torch
import stoker
from stoker.family.config import SplitData, TargetKind
from stoker.family.data import Files
from stoker.family.training import Amounts, Classes, Tags, Tensors

class Keys(SplitData):
    kind: TargetKind = "auto"

class Points(stoker.Family):
    Data = Keys
    Target = Classes, Tags, Amounts
    models = {"linear": lambda out_features: torch.nn.Linear(3, out_features)}

    @classmethod
    def open(cls, data, source, split, labelled):
        points, labels = json.loads(Path(source).read_text())
        class Listed(Files):
            content = None
            def hashes(self):
                return None
        return Listed(title="points", paths=points, labels=labels if labelled else None)

    def dataset(self, part):
        points = torch.tensor(part.take(part.source.paths))
        targets = [] if part.targets is None else [torch.from_numpy(part.targets)]
        return Tensors((points, *targets))
"""
POINTS = np.random.default_rng(0).normal(size=(80, 3))


def source(labels):
    return Files(title="the list", paths=range(len(labels)), labels=labels)


def target_of(kind, labels, **keys):
    return kind.of(SimpleNamespace(**keys), {"train": source(labels)})


def train(labels, **data):
    Path("points.py").write_text(FAMILY)
    Path("points.json").write_text(json.dumps([POINTS.tolist(), labels]))
    data = {"train": "points.json", "valid": None, "test": 0.4} | data
    config = {"task": "points.py:Points", "data": data, "epochs": 4, "optimizer": {"lr": 0.1}}
    (result,) = stoker.train(config, verbose=0)
    return result, pd.read_csv(result.directory / "predictions/test.csv")


@pytest.mark.parametrize(
    ("labels", "kind"),
    [
        (["golden retriever", "labrador retriever", "pug"], "multiclass"),
        (["poodle", "toy poodle", "pug"], "multiclass"),
        (["red car", "red bus", "bicycle"], "multiclass"),
        (["tench, Tinca tinca", "goldfish, Carassius auratus"], "multiclass"),
        (["T-shirt/top", "Ankle boot", "Coat"], "multiclass"),
        (["0117", "117", "0.5"], "multiclass"),
        (["0", "1", "2"] * 2, "multiclass"),
        ([3, 8], "multiclass"),
        (list(range(100)) * 3, "multiclass"),
        (["rust", "scab", "rust scab"], "multilabel"),
        (["cat+dog", "cat", "dog"], "multilabel"),
        (["a b;c", "c;d"], "multilabel"),
        (["1,2", "1", "2"], "multilabel"),
        ([["rust"], [], ["rust", "scab"]], "multilabel"),
        ([[0, 1], [1, 1]], "multilabel"),
        ([{"a": 0, "b": 1}, {"a": 0, "b": 0}], "multilabel"),
        (["1.5", "2", "-3e-2"], "regression"),
        ([{"a": 0, "b": 7}, {"a": 1, "b": 9}], "regression"),
    ],
)
def test_the_kind_follows_from_the_labels(labels, kind):
    assert kind_of(source(labels)) == kind


@pytest.mark.parametrize(
    "labels",
    [
        [18, 25, 61] * 4,
        list(range(50)),
        [count for count in range(30) for _ in range(31 - count)],
        ["cat dog", "cat bird", "dog bird"],
        ["Smith, John", "Smith, Jane"],
        [*(str(n / 4) for n in range(30)), "<0.1"],
        [[-1, 1], [0, 1]],
    ],
)
def test_two_readings_ask_for_the_kind(labels):
    with pytest.raises(TwoReadings, match=r"data\.kind"):
        kind_of(source(labels))


@pytest.mark.parametrize("seed", range(20))
def test_joined_tags_are_read_as_scikit_learn_reads_their_lists(seed):
    draw = random.Random(seed)
    mark = draw.choice([" ", ";", "; ", "|", ",", ", ", "+", "/"])
    words = ["rust", "0117", "117", "frog_eye", *([] if mark == " " else ["leaf spot"])]
    rows = [[word] for word in words] + [draw.sample(words, draw.randrange(4)) for _ in range(30)]
    joined = list(map(mark.join, rows))
    assert kind_of(source(joined)) == "multilabel"
    tags = target_of(Tags, joined)
    expected = MultiLabelBinarizer(classes=tags.classes).fit_transform(rows)
    assert sorted(tags.classes) == sorted(words) and (tags.read(source(joined)) == expected).all()


def test_mappings_bind_by_name():
    tags = target_of(Tags, [{"b": 1, "a": 0}, {"b": 0, "a": 1}])
    assert tags.classes == ["a", "b"]
    assert tags.read(source([{"a": 1, "b": 0}])).tolist() == [[True, False]]
    amounts = target_of(Amounts, [{"b": 1.5, "a": 2}])
    assert amounts.read(source([{"a": 3, "b": 4}])).tolist() == [[4, 3]]
    with pytest.raises(DataError, match="lack 'b'"):
        amounts.read(source([{"a": 3}]))
    with pytest.raises(DataError, match="missing"):
        tags.read(source([{"a": 1, "b": None}]))


def test_codes_stay_apart():
    both = source(["117", "0117", "5"])
    assert ClassMap.fit(both, {}).numbers(both).tolist() == [2, 1, 0]
    assert ClassMap.fit(both, {"117": "x"}).classes == ["5", "0117", "x"]
    with pytest.raises(DataError, match="lacks: '117'"):
        ClassMap(["0117", "5"], {}).numbers(both)
    with pytest.raises(DataError, match="lacks: '00117'"):
        ClassMap(["0117", "117"], {}).numbers(source(["00117"]))
    assert ClassMap(["0117", "5"], {}).numbers(source([117, 5])).tolist() == [0, 1]


def test_the_positive_class_is_saved_by_name():
    labels = ["defect", "fine", "fine"]
    assert target_of(Classes, labels).positive_class == "defect"
    assert target_of(Classes, labels, positive="fine").task(None, {}).positive == 1
    assert target_of(Classes, labels).task(None, {}).positive == 0
    old = from_json(Classes, {"classes": labels[:2], "labels": {}, "class_counts": [1, 2]})
    assert old.task(None, {}).positive == 1
    with pytest.raises(ConfigError, match="two classes"):
        target_of(Classes, ["a", "b", "c"], positive="a")


def test_a_family_of_ones_own_learns_tags():
    result, kept = train(
        [[tag for tag, x in zip("abc", row, strict=True) if x > 0] for row in POINTS]
    )
    true, said, chances = (kept.filter(like=name) for name in ("target", "predic", "probab"))
    assert (true.to_numpy() == (POINTS[kept.row] > 0)).all()
    scores = result.metrics["test"]
    assert scores["f1"] == pytest.approx(metrics.f1_score(true, said, average="macro"))
    assert scores["auc"] == pytest.approx(metrics.roc_auc_score(true, chances))
    found = stoker.load(result.directory).predict("points.json")
    np.testing.assert_allclose(found.filter(like="probab").iloc[kept.row], chances, atol=1e-5)


def test_a_family_of_ones_own_learns_named_amounts():
    labels = [{"mass": 5 * x + 20, "age": y if z < 1 else None} for x, y, z in POINTS.tolist()]
    result, kept = train(labels)
    error = metrics.mean_absolute_error(kept.target_mass, kept.prediction_mass)
    assert result.metrics["test"]["mae/mass"] == pytest.approx(error, rel=1e-4)
    found = stoker.load(result.directory).predict("points.json")
    assert list(found) == ["prediction_mass", "prediction_age"]

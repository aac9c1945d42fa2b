"""What sets two settings apart is shown, and keeps their scores apart where it must."""

import csv
import io
import json
import random
from pathlib import Path

import pytest
from support import cli

CHOICES = {
    "model.type": ["mlp", "ensemble"],
    "model.dropout": [None, "0.0", "0.1"],
    "model.members": [None, "4", "8"],
    "model.hidden": [None, ["8"], ["8", "8"], ["8, 8"], [str(n) for n in range(12)]],
    "loss.type": [None, "auto", "cross_entropy"],
    "loss.weight": [None, "null", "balanced", ["1.0", "2.0"]],
    "optimizer.lr": ["0.001", "0.01"],
    "data.train": ["digest:aaaaaaaa", "digest:cccccccc"],
    "data.labels.5": [None, "cat"],
    "ema": [None, "0.98"],
    "model.py": [None, "digest:11111111", "digest:22222222"],
}


def flat(config):
    lists = {key: value for key, value in config.items() if isinstance(value, list)}
    items = {f"{key}.{n}": item for key, value in lists.items() for n, item in enumerate(value)}
    return {key: value for key, value in config.items() if key not in lists} | items


@pytest.mark.parametrize("seed", range(25))
def test_every_key_that_differs_is_shown(write_run, seed):
    draw = random.Random(seed)
    one = {key: draw.choice(values) for key, values in CHOICES.items()}
    two = one | {key: draw.choice(CHOICES[key]) for key in draw.sample([*CHOICES], 6)}
    write_run("g/one", setting=flat(one))
    write_run("g/two", setting=flat(two))
    expected = {key for key in CHOICES if one[key] != two[key]}
    for command, name in (("compare", "settings"), ("list", "runs")):
        first, second = (each["config"] for each in json.loads(cli(command, "--json").stdout)[name])
        assert {key for key in first if first[key] != second[key]} == expected == {*first}
        assert expected <= {*next(csv.reader(io.StringIO(cli(command, "--format=csv").stdout)))}
    assert {*cli("compare").stdout.splitlines()[1].split()} & {*CHOICES} == expected
    listed = cli("list").stdout
    assert {key for key in CHOICES if f"{key}=" in listed} == expected
    if seed < 3:
        cli("report")
        changes = Path("report.html").read_text().partition("changes from")[2]
        assert {key for key in CHOICES if f">{key} <small>" in changes} == expected


def test_a_default_that_the_data_decided_is_shown_as_it_was(write_run, compared):
    usual = {"type": "cross_entropy", "label_smoothing": 0.05, "weight": None}
    write_run("g/one", auto={"loss": usual, "epochs": 7})
    own = {"loss.type": "auto", "loss.weight": "balanced", "epochs": "9"}
    write_run("g/two", seed=3, setting=own, auto={"loss": usual | {"weight": "balanced"}})
    one, two = (each["config"] for each in compared().values())
    assert one == {"loss.weight": "null", "epochs": "auto", "seed": None}
    assert two == {"loss.weight": "balanced", "epochs": 9, "seed": 3}


def test_a_name_stands_only_for_what_it_spells_out(write_run):
    write_run("g/base")
    write_run("g/optimizer.lr=0.1", setting={"optimizer.lr": "0.1", "data.train": "digest:cccccc"})
    assert cli("list").stdout.splitlines()[3].endswith("  data.train=#cccccc")


@pytest.fixture
def write_binary(write_run):
    def write(name, f1, header=None, rows="1", **entries):
        for seed in range(3):
            score = f1 + f1 * seed / 100
            scores = {split: {"f1": score, "accuracy": score} for split in ("valid", "test")}
            ways = {"f1": "max", "accuracy": "max"}
            folder = write_run(name, seed=seed, metrics=scores, directions=ways, **entries)
            (folder / "predictions").mkdir()
            names = header or "probability_ok,probability_sick"
            text = f"row,y,prediction,{names}\n{rows},ok,ok,1,0\n"
            (folder / "predictions" / "test.csv").write_text(text)

    return write


def test_binary_metrics_name_their_class(write_binary, compared):
    write_binary("g/new", 0.5, positive="sick", held_out={"test": "a"})
    write_binary("g/old", 0.6)
    assert " ".join(cli("compare").stdout.splitlines()[1].split()[-5:]) == (
        "test f1 (sick) test accuracy"
    )
    assert cli("list").stdout.count("f1 (sick)") == 6
    cli("report")
    assert "valid f1 (sick)" in Path("report.html").read_text()
    old = compared("--baseline", "new")["g/old"]
    assert (old["positive"], old["verdict"]) == ("sick", "better")


def test_three_classes_have_no_positive_one(write_binary, compared):
    write_binary("g/old", 0.6, header="probability_a,probability_b,probability_c")
    assert "positive" not in compared()["g/old"]


def test_scores_of_another_positive_class_are_neither_ranked_nor_paired(write_binary, compared):
    for name, f1, positive in (("a", 0.5, "sick"), ("b", 0.6, "sick"), ("c", 0.9, "ok")):
        write_binary(f"g/{name}", f1, positive=positive, setting={"data.positive": positive})
    found = compared("--baseline", "a")
    assert [(each["rank"], each["verdict"]) for each in found.values()] == [
        (1, "better"),
        (2, "baseline"),
        (None, "no verdict: another positive class"),
    ]
    even = compared("--baseline", "a", "--metric", "accuracy")["g/c"]
    assert (even["rank"], even["verdict"]) == (1, "better")


@pytest.mark.parametrize(
    ("entries", "is_paired"),
    [
        ({"held_out": {"test": "a"}}, True),
        ({"held_out": {"test": "b"}}, False),
        ({"rows": "1"}, True),
        ({"rows": "2"}, False),
    ],
)
def test_only_the_same_samples_are_paired(write_binary, compared, entries, is_paired):
    share = {"data.test.path": None, "data.test.share": "0.2"}
    write_binary("g/base", 0.5, setting=share, held_out={"test": "a"})
    write_binary("g/other", 0.6, setting=share, **entries)
    verdict = compared("--baseline", "base", "--metric", "accuracy")["g/other"]["verdict"]
    assert verdict == ("better" if is_paired else "no verdict: different test data")
    assert ("test set" in cli("compare").stdout) != is_paired

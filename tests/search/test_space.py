"""What a sweep stands for, before anything trains."""

import math
from itertools import islice
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from support import cli, write_config

from stoker.config.experiments import Range
from stoker.experiment.plan import Plan
from stoker.experiment.space import Space

OPTIMIZERS = [
    {"type": "sgd", "lr": {"min": 0.01, "max": 1.0}, "momentum": {"min": 0.5, "max": 0.9}},
    {"type": "adamw", "lr": {"min": 1e-4, "max": 1e-3}, "betas": [0.9, {"min": 0.9, "max": 0.99}]},
]


def planned(*overrides, **settings):
    return Plan(write_config(**settings), overrides, Path("runs"))


def test_ranges_inside_a_section_apply_only_where_it_is_chosen():
    plan = planned(sweep={"draws": 30, "search": "tpe", "optimizer": OPTIMIZERS})
    drawn = list(islice(plan.space.random(0), 16))
    proposed = plan.space.proposed(0, [(point, n) for n, point in enumerate(drawn)])
    sections = [point.values["optimizer"] for point in (*drawn, *islice(proposed, 8))]
    assert {section["type"] for section in sections} == {"sgd", "adamw"}
    for section in sections:
        if section["type"] == "sgd":
            assert 0.01 <= section["lr"] <= 1 and 0.5 <= section["momentum"] <= 0.9
        else:
            assert 1e-4 <= section["lr"] <= 1e-3 and "momentum" not in section
            assert section["betas"][0] == 0.9 <= section["betas"][1] <= 0.99


def test_tpe_goes_where_the_costs_are_low_and_repeats_itself():
    space = Space({"x": Range(min=1e-4, max=1.0, log=True), "n": Range(min=1, max=9)})
    drawn = list(islice(space.random(0), 32))
    drawn.sort(key=lambda point: abs(math.log10(point.values["x"]) + 3))
    standings = [(point, place) for place, point in enumerate(drawn)]
    first, again = ([p.values for p in islice(space.proposed(5, standings), n)] for n in (8, 3))
    assert first[:3] == again
    assert all(type(values["n"]) is int for values in first)
    assert sum(abs(math.log10(values["x"]) + 3) for values in first) / 8 < 0.5  # at random, 1.25


@pytest.mark.parametrize("best", [0.0, 0.3])
def test_tpe_finds_out_whether_a_part_is_best_switched_off(best):
    space = Space({"dropout": Range(min=0, max=0.5), "x": Range(min=1.0, max=2.0)})
    assert all(point.values["dropout"] for point in islice(space.random(0), 32))
    drawn = list(islice(space.random(0, tries_off=True), 32))
    assert 10 <= sum(repr(point.values["dropout"]) == "0.0" for point in drawn) <= 22
    drawn.sort(key=lambda point: abs(point.values["dropout"] - best))
    standings = [(point, place) for place, point in enumerate(drawn)]
    proposed = [point.values["dropout"] for point in islice(space.proposed(5, standings), 8)]
    assert min(proposed) >= 0 and sum(abs(each - best) for each in proposed) / 8 < 0.1


def test_draws_end_when_the_space_is_used_up():
    assert len(list(Space({"a": [1, 2, 3], "b": Range(min=0, max=3)}).random(0))) == 12


def test_auto_is_the_familys_space_and_takes_options_and_pins():
    plan = planned("sweep.draws=50", "model.dropout=0.1", sweep="auto")
    assert (plan.count, plan.sweep.search, plan.sweep.prune) == (50, "tpe", "halving")
    assert set(plan.space.axes) == {"optimizer.lr", "optimizer.weight_decay"}
    assert plan.jobs()[1].place.base.name == "model.dropout=0.1,lr=0.001,weight_decay=0.025"
    assert set(planned(sweep="auto", optimizer="sgd").space.axes) == {
        "optimizer.lr",
        "model.dropout",
    }


def test_an_override_moves_one_end_of_a_range():
    sweep = {"draws": 3, "optimizer.lr": {"min": 0.1, "max": 0.2}}
    plan = planned("sweep.optimizer.lr.max=0.5", sweep=sweep)
    assert plan.space.axes == {"optimizer.lr": Range(min=0.1, max=0.5)}


def test_check_spells_out_a_config_that_means_the_same():
    Path("checked.yaml").write_text(cli("check", write_config(sweep="auto")).stdout)
    assert "optimizer.lr" in YAML().load(Path("checked.yaml"))["sweep"]
    again = Plan("checked.yaml", (), Path("runs"))
    assert (again.space, again.count) == (planned(sweep="auto").space, 32)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sweep={search: tpe, optimizer.lr: {min: 0.1, max: 1}}", "needs `draws`"),
        ("sweep={prune: halving, optimizer: [{lr: {min: 0.1, max: 1}}]}", "needs `draws`"),
        ("sweep={search: tpee, draws: 3}", "Did you mean 'tpe'"),
        ("sweep={draws: 9, search: tpe, model.dropout: {min: 0.0, max: 1.5}}", "model.dropout"),
        ("sweep={draws: 9, optimizer: [{lr: {min: 2, max: 1}}]}", "below `max`"),
        ("sweep={search: random, data.split_seed: [1, 2]}", "ranks its trials on one score"),
        ("sweep={confirm: 3, epochs: [1, 2]}", "only a search is confirmed"),
        ("sweep={confirm: 2}", "from 3 to 100"),
        ("sweep=auto data.valid=null", "needs validation data"),
        ("sweep=best", "expected auto"),
    ],
)
def test_check_names_the_mistake(words, message):
    overrides = words.split() if "{" not in words else [words]
    done = cli("check", write_config(), *overrides)
    assert done.exit_code == 2 and message in done.stderr

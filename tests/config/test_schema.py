import copy
import inspect
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.config.optimization import optimizer_defaults, torch_optimizers
from stoker.config.schema import ExperimentConfig, TrainingConfig
from stoker.config.writing import plain_config, to_yaml
from stoker.errors import ConfigError
from stoker.experiment.plan import resolve
from stoker.tasks.tabular.spec import TabularData
from stoker.trainer import TrainingKeywords

LEAST = {"task": "tabular", "data": {"train": "houses.csv", "target": "price"}}


@pytest.fixture(autouse=True)
def table(own_folders):
    Path("houses.csv").touch()


def test_all_mistakes_at_once_in_the_order_of_the_file():
    Path("base.yaml").write_text("task: tabular\nepoch: 3\n")
    Path("main.yaml").write_text(
        "extends: base.yaml\n"
        "data:\n"
        "  train: house.csv\n"
        "  targt: price\n"
        "model: {type: mlp, hiden: [8]}\n"
        "optimizer:\n"
        "  type: adamw\n"
        "  lr: fast\n"
        "schedule: {type: cosin}\n"
    )
    with pytest.raises(ConfigError) as caught:
        resolve("main.yaml", ["batch_size=0"])
    head, *lines = str(caught.value).splitlines()
    expected = [
        r"base.yaml:2: .*Did you mean 'epochs'",
        r"main.yaml:2: data.target: this key is required",
        r"main.yaml:3: data.train: .*Did you mean 'houses.csv'",
        r"main.yaml:4: .*Did you mean 'target'",
        r"main.yaml:5: .*Did you mean 'hidden'",
        r"main.yaml:8: optimizer.lr: expected a number",
        r"main.yaml:9: .*Did you mean 'cosine'",
        r"override 'batch_size=0': batch_size: expected a whole number above 0",
    ]
    assert head.startswith("8 mistakes")
    for line, pattern in zip(lines, expected, strict=True):
        assert re.search(pattern, line)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("task=tabulr", "Did you mean 'tabular'"),
        ("lr=0.1", "Did you mean 'optimizer.lr'"),
        ("optimizer.learning_rate=0.1", "Did you mean 'lr'"),
        ("optimizer=adamv", "Did you mean 'adam"),
        ("optimizer=sgd optimizer.betas=[0.9,0.9]", "unknown key 'betas'"),
        ("optimizer.groups=[{params:\ta,\tmomentum:\t0.9}]", "groups.0.momentum: unknown key"),
        ("optimizer.betas=[0.9,1]", "two numbers"),
        ("optimizer.lr=.nan", "expected a number"),
        ("epochs=2 steps=3", "not both"),
        ("epochs=true", "whole number"),
        ("epochs=2.5", "whole number"),
        ("shuffle=no", "true, false or auto"),
        ("eval_every=5", "needs a unit"),
        ("log_every=1min", "depend on the machine"),
        ("schedule=step", "takes `every"),
        ("schedule=constant schedule.floor=0.1", "unknown key 'floor'"),
        ("metrics=[rmes]", "Did you mean 'rmse'"),
        ("loss=mse loss.delta=2", "unknown key 'delta'"),
        ("precision=fp61", "Did you mean 'fp16'"),
        ("data.valid=0", "write null"),
        ("data.valid=1.5", "less than 1"),
        ("data.drop=price", "is the target"),
        ("data.train=~nobody-here.csv", "does not exist"),
        (f"data.train={'x' * 300}", "cannot be read"),
        ("target_dtype=int64", "Remove this"),
        ("model=mlp model.batch_norm=true batch_size=1", "at least 2 rows"),
        ("model=gone.py:Net", "gone.py does not exist"),
        ("name=../up", "one folder"),
    ],
    ids=lambda value: value[:30],
)
def test_a_value_that_cannot_take_effect_is_an_error(overrides, message):
    with pytest.raises(ConfigError, match=message):
        resolve(LEAST, overrides.split(" "))


def test_a_path_starts_from_the_file_that_names_it():
    Path("far").mkdir()
    Path("far/base.yaml").write_text("task: tabular\ndata: {train: a.csv, target: y}")
    Path("far/a.csv").touch()
    data = resolve({"extends": "far/base.yaml"}, ["data.test=houses.csv"]).data
    assert (data.train, data.test.path) == (Path.cwd() / "far/a.csv", Path.cwd() / "houses.csv")


def test_a_typed_section_takes_nothing_from_the_defaults():
    recipe = resolve(LEAST).optimizer.arguments
    assert resolve(LEAST, ["optimizer.lr=0.1"]).optimizer.arguments == recipe | {"lr": 0.1}
    assert resolve(LEAST, ["optimizer=adamw"]).optimizer.arguments == {}


def test_null_clears_a_key():
    full = LEAST | {"optimizer": "sgd", "model": "mlp", "trackers": "tensorboard"}
    cleared = resolve(full, ["optimizer=null", "model=null", "trackers=null"])
    assert plain_config(cleared) == plain_config(resolve(LEAST))
    assert resolve(LEAST, ["ema=null"]).ema is None


def test_a_count_may_have_an_exponent():
    assert repr(resolve(LEAST, ["steps=1e5"]).steps) == "100000"


def test_nothing_leaks_from_one_config_into_the_next():
    source, before = copy.deepcopy(LEAST), plain_config(resolve(LEAST))
    resolve(source, ["optimizer.betas=[0.1,0.2]", "model.hidden=[3]", "data.drop=[a]"])
    first = resolve(source)
    for values in (first.model.arguments["hidden"], first.optimizer.arguments["betas"]):
        values.clear()
    first.data.drop.append("area")
    first.callbacks.append("stray")
    assert source == LEAST
    assert plain_config(resolve(LEAST)) == before


def test_the_resolved_config_resolves_to_itself():
    overrides = ["schedule=plateau", "early_stopping=10%", "data.test.where.town=1", "freeze=a"]
    overrides += ["eval_every=2 epochs", "metrics=[mae]", "checkpoint.every=90 s", "loss=huber"]
    written = plain_config(resolve(LEAST, overrides))
    Path("again.yaml").write_text(to_yaml(written))
    assert plain_config(resolve("again.yaml")) == written


@pytest.mark.parametrize("key", ["data.train", "data", "epochs", "seed", "model"])
def test_a_long_wrong_value_is_cut_short(key):
    with pytest.raises(ConfigError, match="…") as caught:
        resolve(LEAST, {key: [[0.5] * 50] * 50})
    assert len(str(caught.value)) < 300


def test_the_keywords_of_trainer_are_the_fields_of_the_schema():
    assert TrainingKeywords.__annotations__.keys() == TrainingConfig.model_fields.keys()


def test_what_is_read_from_the_source_of_torch_is_what_torch_has():
    classes = {
        name.lower(): member
        for name, member in inspect.getmembers(torch.optim, inspect.isclass)
        if name != "Optimizer"
    }
    assert torch_optimizers().keys() == classes.keys()
    for name, member in classes.items():
        _, *arguments = inspect.signature(member).parameters
        assert list(optimizer_defaults(name)) == arguments


INNER = ["type", "lr", "groups", "params", "warmup", "at", "every", "hidden", "share", "where"]
KEYS = [*ExperimentConfig.model_fields, *(f"data.{key}" for key in TabularData.model_fields)]
anything = st.recursive(
    st.sampled_from([None, True, 0, 1, -1, 0.5, 1e400, "", "auto", "sgd", "step", "mlp", "5%"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(INNER), inner),
    max_leaves=5,
)


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from(KEYS), anything, min_size=1, max_size=3))
def test_any_value_is_accepted_or_refused(overrides):
    try:
        config = resolve(LEAST, overrides)
    except ConfigError as error:
        assert str(error)
    else:
        assert to_yaml(plain_config(config))

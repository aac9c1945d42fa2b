"""The JSON Schema, as the jsonschema library reads it, against Stoker's own validation."""

import json
import re
from pathlib import Path

import pytest
from jsonschema import Draft7Validator
from ruamel.yaml import YAML
from support import ROOT, cli, houses

from stoker.config.components import Component
from stoker.config.keys import keys_of, sections_in
from stoker.config.section import problems_of
from stoker.experiment.plan import resolve
from stoker.tasks.catalog import schemas

TABLE = "task: tabular\ndata: {train: houses.csv, target: price}\n"
IMAGE = "task: image\ndata: {train: ., %s}\n"
BOXES = "task: detection\ndata: {train: ., %s}\n"
OWN = "task: own.py:Task\nmodel: own.py:Net\ndata: {train: own.py:rows, %s}\n"

GOOD = [
    *(
        TABLE + line
        for line in [
            "model: mlp",
            "model: MLP",
            "model: null",
            "model: {dropout: 0.1, hidden: 64}",
            "model: {type: own.py:Net, anything: [1]}",
            "optimizer: SGD",
            "optimizer: {lr: 1e-3}",
            "optimizer: {type: AdamW, betas: [0.9, 0.99], groups: {params: head, lr: 0}}",
            "optimizers: {a: {type: sgd, params: a}, b: {type: adam, params: [b, '!b.c']}}",
            "schedule: {type: step, at: [50%, 3 epochs], warmup: 0}",
            "schedule: {type: step, at: 50%}",
            "schedule: {type: torch.optim.lr_scheduler:ExponentialLR, gamma: 0.9}",
            "schedule: {warmup: 1_000 steps}",
            "loss: {type: cross_entropy, weight: balanced}",
            "metrics: top3",
            "metrics: [rmse, {type: f1, average: macro, name: f}, own.py:score]",
            "metrics: {error: mae, other: {type: auc, per_class: true}}",
            "steps: 1e5",
            "ema: null",
            "freeze: '*.bias'",
            "freeze: {params: [a, b], until: 0.5 epochs}",
            "monitor: mae\nearly_stopping: 5 epochs\neval_every: 10%",
            "checkpoint: {every: 90s, keep: all}",
            "device: cuda:1",
            "callbacks: profiler\ntrackers: [tensorboard]",
            "callbacks: null",
            "seeds: [1, 2]\nfolds: 5\nname: 2024",
            "folds: {by: town}",
            "sweep: {optimizer.lr: [1e-3], model: {dropout: [0.1]}, epochs: [1, 2]}",
            "sweep: {draws: 3, optimizer.lr: {min: 1e-4, max: 1, log: true}}",
            "ref: {n: 3, m: {type: mlp}}\nepochs: {same_as: ref.n}\nmodel: {same_as: ref.m}",
            "ref: {n: 3}\nmodel: {type: mlp, hidden: [{same_as: ref.n}]}",
        ]
    ),
    "task: Tabular\ndata: {train: houses.csv, target: [0, 1], drop: id, missing: -999}",
    "task: {type: tabular}\ndata: {same_as: ref.d}\nref: {d: {train: houses.csv, target: a}}",
    "task: tabular\ndata: {train: houses.csv, target: a, valid: null, test: {where: {a: 1}}}",
    "extends: base.yaml\nmodel: {width: 3}\ndata: {valid: {by: town}}",
    "extends: [base.yaml]\ntask: tabular\nmodel: {width: 3}",
    IMAGE % "augment: false, labels: [cat, dog], size: [32, 48]",
    IMAGE % "augment: [flip, {type: crop, padding: 2}]" + "model: {type: timm/a.b, drop_rate: 0}",
    IMAGE % "augment: flip, channels: 3, valid: houses.csv" + "loss: {weight: balanced}",
    BOXES % "augment: strong, scales: 320" + "model: facebook/detr-resnet-50",
    BOXES % "augment: {flip: 0}" + "model: {backbone: resnet50}",
    BOXES % "augment: none" + "clip_norm: null",
    "task: skeleton\ndata: {train: ., layout: utd20, augment: none}",
    "task: skeleton\ndata: {train: ., layout: [[0, 1]], augment: {crop: 0}}",
    "task: retrieval\ndata: {train: {views: {a: houses.csv, b: 'houses.csv:0'}, keys: houses.csv}}",
    "task: text\ndata: {train: houses.csv, text: a, target: b}\nmodel: owner/name\nlora: 4",
    "task: crystal\ndata: {train: houses.csv}\nswa: 50%",
    OWN % "valid: null" + "collate: {type: own.py:join, padding: null}",
    OWN % "valid: 0.1, test: {type: own.py:rows, count: 3}",
    OWN % "valid: {share: 0.1, by: subject}, test: houses.csv",
]

BAD = [
    "data: {train: houses.csv, target: price}",
    "task: tabular",
    "task: tabulr\ndata: {train: houses.csv, target: price}",
    "task: tabular\ndata: {train: houses.csv}",
    "task: tabular\ndata: {train: houses.csv, target: a, vaild: 0.1}",
    "task: tabular\ndata: {train: houses.csv, target: a, valid: {shar: 0.1}}",
    "task: tabular\ndata: {train: houses.csv, target: a, valid: 1.5}",
    "task: tabular\ndata: {train: houses.csv, target: a, types: {a: numbr}}",
    "task: tabular\ndata: {train: houses.csv, target: a, augment: light}",
    "extends: base.yaml\nepoch: 3",
    "extends: base.yaml\ndata: {trian: a.csv}",
    *(
        TABLE + line
        for line in [
            "epoch: 3",
            "epochs: 0",
            "epochs: three",
            "model: mpl",
            "model: cnn",
            "model: {type: mlp, hiden: [8]}",
            "model: {type: mlp, members: 2}",
            "model: {droput: 0.1}",
            "optimizer: adamm",
            "optimizer: {lrr: 1}",
            "optimizer: {type: adam, momentum: 0.9}",
            "optimizer: {type: adam, lr: fast}",
            "optimizers: {a: {type: sgd}}",
            "schedule: {type: cosine, warmup: 5}",
            "schedule: {type: cosine, warmup: 5 epoches}",
            "eval_every: 5 min",
            "metrics: [rsme]",
            "metrics: {error: rsme}",
            "metrics: [{average: macro}]",
            "early_stopping: {min_delta: 0.1}",
            "precision: fp8",
            "device: gpu",
            "trackers: [tensorbord]",
            "folds: 1",
            "sweep: {optimiser.lr: [1e-3]}",
            "sweep: {optimizer.lr: 1e-3}",
            "sweep: {draws: 2, optimizer.lr: {min: 1, max: 2, logg: true}}",
        ]
    ),
    IMAGE % "augment: [flipp]",
    IMAGE % "augment: [own.py:blur]",
    IMAGE % "augment: [{type: crop, pading: 2}]",
    BOXES % "size: 100",
    BOXES % "augment: heavy",
    OWN % "valid: {share: 0.1, bye: subject}",
]


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(cli("schema").stdout)
    Draft7Validator.check_schema(schema)
    return Draft7Validator(schema)


def verdicts(validator, text):
    """Of the JSON Schema, and of `stoker check`."""
    Path("houses.csv").touch()
    Path("own.py").touch()
    Path("base.yaml").write_text(TABLE.replace("}", ", valid: 0.1}") + "model: own.py:Net")
    Path("config.yaml").write_text(text)
    return validator.is_valid(YAML(typ="safe").load(text)), cli("check", "config.yaml").exit_code


@pytest.mark.parametrize("text", GOOD)
def test_every_way_to_write_a_config_is_accepted(validator, text):
    assert verdicts(validator, text) == (True, 0)
    Path("printed.yaml").write_text(cli("check", "config.yaml").stdout)  # without the unset keys
    assert resolve("printed.yaml").written() == resolve("config.yaml").written()


@pytest.mark.parametrize("text", BAD)
def test_a_mistake_is_rejected(validator, text):
    assert verdicts(validator, text) == (False, 2)


@pytest.mark.parametrize(
    "file", sorted(ROOT.glob("examples/**/*.yaml")), ids=lambda file: file.name
)
def test_the_examples_are_accepted(validator, file):
    validator.validate(YAML(typ="safe").load(file))


@pytest.mark.parametrize("task", schemas())
def test_a_starter_points_to_a_schema_beside_it_which_accepts_it(task):
    assert cli("init", task, "-o", "new/first.yaml").exit_code == 0
    text = Path("new/first.yaml").read_text()
    schema = Path("new", re.match(r"# yaml-language-server: \$schema=(\./.*)", text)[1]).read_text()
    assert all(link.startswith("#") for link in re.findall(r'"\$ref": "(.*?)"', schema))
    Draft7Validator(json.loads(schema)).validate(YAML(typ="safe").load(text))


def test_what_check_prints_is_accepted(validator):
    houses().to_csv("houses.csv")
    Path("config.yaml").write_text(TABLE + "schedule: plateau\nfolds: 3\nmetrics: [f1]")
    validator.validate(YAML(typ="safe").load(cli("check", "config.yaml", "--all").stdout))


def all_sections():
    found, waiting = {}, list(schemas().values())
    while waiting:
        if (section := waiting.pop()) not in found:
            found[section] = keys_of(section)
            waiting += [s for key in found[section].values() for s in sections_in(key.forms)]
            if issubclass(section, Component):
                waiting += [*section.built_in.values(), *section.open_names.values()]
    return found


def test_every_key_says_what_it_means():
    keys = [
        (s.__name__, name, key) for s, keys in all_sections().items() for name, key in keys.items()
    ]
    assert [f"{section}.{name}" for section, name, key in keys if not key.meaning] == []


VALUES = [None, False, 0, 1, 32, 0.5, "auto", "none", "light", ".", "2 epochs", "flip"]
VALUES += [[], [32], [32, 64], [0.5, 1.0], ["."], [[0, 1]], {"a": "b"}, {"a": 1}, {"share": 0.5}]


@pytest.mark.parametrize("task", schemas())
def test_no_value_that_a_data_key_takes_is_rejected(validator, task):
    """A validator that takes more than its annotation says needs a `WrittenAs`."""
    data = schemas()[task].model_fields["data"].annotation
    wrongly_rejected = []
    for key in data.model_fields:
        for value in VALUES if task != "custom" else VALUES[:12]:  # Python's lists are data
            try:
                data.model_validate({key: value})
                refused = []
            except ValueError as error:
                refused = [place for place, _ in problems_of(error) if place[:1] in [(key,)]]
            config = {"extends": "base.yaml", "task": task, "data": {key: value}}
            is_data = isinstance(value, dict) and "path" in str(keys_of(data)[key].forms)
            if not (refused or is_data or validator.is_valid(config)):
                wrongly_rejected.append((key, value))
    assert wrongly_rejected == []

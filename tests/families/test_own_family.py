"""The families of examples/sounds, as files and as an installed package."""

import ast
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from clips import write_clips, write_examples, write_tone
from jsonschema import Draft7Validator
from ruamel.yaml import YAML
from stopping import stops_anywhere, training
from support import cli, record, weights_bytes

import stoker
from stoker.family.data import Files, Part
from stoker.tasks.discovery import names_a_family

ALONE = {"folds": None, "epochs": 2}
NOTING = """
from pathlib import Path
from sounds import Sounds

class Noting(Sounds):
    @classmethod
    def open(cls, data, source, split, labelled):
        with open("opened.txt", "a") as file:
            file.write(f"{split}\\n")
        files = super().open(data, source, split, labelled)
        files.columns = {"third": [place % 3 for place in range(len(files))]}
        return files
"""


@pytest.fixture(autouse=True)
def project(own_folders):
    write_clips()
    write_examples()


@pytest.fixture(params=["file", "installed"])
def task(request, tmp_path, monkeypatch):
    yield "sounds.py:Sounds" if request.param == "file" else install(tmp_path, monkeypatch)
    sys.modules.pop("sounds", None)


def install(tmp_path, monkeypatch, version="1.0"):
    site = tmp_path / f"installed-{version}"
    (info := site / f"sounds-{version}.dist-info").mkdir(parents=True)
    write_examples(site)
    Path("sounds.py").unlink(missing_ok=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: sounds\nVersion: {version}\n")
    (info / "entry_points.txt").write_text("[stoker.families]\nsounds = sounds:Sounds\n")
    (info / "RECORD").write_text("sounds.py,,\n")
    monkeypatch.syspath_prepend(site)
    return "sounds"


def train(overrides, config="sounds.yaml", **how):
    return stoker.train(config, overrides, verbose=0, **how)


def test_the_example_is_short_and_its_imports_are_public():
    text = Path("sounds.py").read_text()
    assert len(text.splitlines()) <= 150
    modules = [n.module for n in ast.walk(ast.parse(text)) if isinstance(n, ast.ImportFrom)]
    assert all(name.startswith("stoker.family.") for name in modules if name.startswith("stoker"))


def test_it_gets_folds_compare_report_and_predict(task):
    results = train({"task": task})
    assert [result.metrics["test"]["accuracy"] for result in results] == [1, 1, 1]
    out_of_fold = pd.read_csv("runs/sounds/" + results[0].directory.parent.name + "/oof.csv")
    assert sorted(out_of_fold.row) == list(range(30))
    assert (out_of_fold.target == out_of_fold.path.str.partition("/")[0]).all()
    assert all(result.reused for result in train({"task": task}))

    train({"task": task, "epochs": 1})
    assert len(stoker.compare("sounds")) == 2
    assert cli("report", "sounds", "-o", "report.html").exit_code == 0
    assert "high" in Path("report.html").read_text()
    found = stoker.load(results[0].directory.parent).predict("new")
    assert found.path.tolist() == ["0.wav", "1.wav", "2.wav", "3.wav"]
    assert found.prediction.tolist() == ["low", "high", "low", "high"]
    model = stoker.load(results[0].directory)
    assert model.evaluate() == pytest.approx(results[0].metrics["test"])
    assert model.predict("new/1.wav").prediction.tolist() == ["high"]
    assert model.extract("new").shape == (4, 16)


def test_it_stops_anywhere(task, device):
    job = training("sounds.yaml", ALONE | {"task": task, "device": device})
    (result,) = stops_anywhere(job)
    assert result.exact
    assert len(stoker.load(result.directory, {"device": device}).predict("new")) == 4


def test_a_data_set_that_draws_stops_anywhere():
    Path("noisy.py").write_text("""
import torch
from sounds import Sounds

class Jittered(torch.utils.data.Dataset):
    def __init__(self, clips):
        self.clips = clips
    def __len__(self):
        return len(self.clips)
    def __getitem__(self, place):
        inputs, target = self.clips[place]
        return inputs + torch.randn_like(inputs), target

class Noisy(Sounds):
    def dataset(self, part):
        return Jittered(super().dataset(part)) if part.training else super().dataset(part)
""")
    (result,) = stops_anywhere(training("sounds.yaml", ALONE | {"task": "noisy.py:Noisy"}))
    model = stoker.load(result.directory)
    assert model.evaluate(split="train") == model.evaluate(split="train")


def test_the_state_is_fitted_on_the_training_clips_alone():
    (first,) = train(ALONE | {"data.test": 0.3})
    held_out = pd.read_csv(first.directory / "predictions/test.csv").path
    write_tone(Path("clips", held_out[0]), 900)
    (second,) = train(ALONE | {"data.test": 0.3})
    assert not second.reused
    saved = [json.loads((each.directory / "inputs.json").read_text()) for each in (first, second)]
    assert saved[0] == saved[1] and saved[0]["rate"] == 2000
    assert weights_bytes(first.directory) == weights_bytes(second.directory)


@pytest.mark.parametrize("folds", [3, {"column": "third"}], ids=str)
def test_the_data_is_opened_once(folds):
    Path("noting.py").write_text(NOTING)
    assert len(train({"task": "noting.py:Noting", "folds": folds, "seeds": 2, "epochs": 1})) == 6
    assert Path("opened.txt").read_text() == "train\n"


def test_a_clip_in_two_splits_is_noted():
    shutil.copytree("clips", "copy")
    done = cli(
        "train", "sounds.yaml", "folds=null", "epochs=1", "data.test=copy", "data.valid=null"
    )
    assert "30 file(s) of test are also in train" in done.stderr


def test_amounts_are_scored_and_predicted_in_their_own_units():
    (result,) = train({"epochs": 60, "optimizer.lr": 0.01}, "pitch.yaml")
    truth, kept = pd.read_csv("pitch.csv"), pd.read_csv(result.directory / "predictions/test.csv")
    assert kept.target.tolist() == truth.hertz[kept.row].tolist()
    assert truth.room[kept.row].nunique() == 1
    error = np.sqrt(np.mean((kept.prediction - kept.target) ** 2))
    assert result.metrics["test"]["rmse"] == pytest.approx(error, rel=1e-3) and error < 50
    found = stoker.load(result.directory).predict("pitch.csv", interval=0.8)
    assert list(found) == ["path", "prediction", "lower", "upper"]
    np.testing.assert_allclose(found.prediction[kept.row], kept.prediction, rtol=1e-5)


def test_a_missing_amount_is_named():
    pd.read_csv("pitch.csv").replace({702: np.nan}).to_csv("pitch.csv", na_rep="nan")
    with pytest.raises(stoker.DataError, match=r"1 of the labels .* clips/high/2\.wav"):
        train({}, "pitch.yaml")


def test_the_file_counts_is_copied_and_needs_trust(tmp_path, monkeypatch):
    (first,) = train(ALONE)
    source = Path("sounds.py").read_text()
    assert (first.directory / "code/sounds.py").read_text() == source
    Path("sounds.py").write_text(source + "open('ran.txt', 'w').close()\n")
    (second,) = train(ALONE)
    assert not second.reused

    Path("ran.txt").unlink()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    for words in (["list"], ["compare", "sounds"], ["report", "sounds"], ["check", "sounds.yaml"]):
        assert cli(*words).exit_code == 0
    assert "never runs" in cli("check", "sounds.yaml", "--data").stderr
    for words in (["predict", second.directory, "new"], ["resume", second.directory, "epochs=3"]):
        assert "--trust-code" in cli(*words).stderr
    assert not Path("ran.txt").exists()
    Path("sounds.py").unlink()
    assert len(stoker.load(second.directory, trust_code=True).predict("new")) == 4
    assert stoker.resume(second.directory, {"epochs": 3}, trust_code=True, verbose=0).steps == 6


def test_an_installed_family_needs_no_trust_and_its_version_counts(tmp_path, monkeypatch):
    settings = ALONE | {"task": install(tmp_path, monkeypatch)}
    (first,) = train(settings)
    assert record(first.directory)["code"] is None
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    model = pickle.loads(pickle.dumps(stoker.load(first.directory)))
    assert len(model.predict("new")) == 4
    assert cli("init", "sounds", "clips").exit_code == 0
    schema = json.loads(Path(".stoker.schema.json").read_text())
    Draft7Validator(schema).validate(YAML().load(cli("check", "sounds.yaml", "task=sounds").stdout))
    assert "sounds" in cli("schema", "--markdown").stdout
    assert "class low" in cli("check", "clips.yaml", "--data").stdout
    install(tmp_path, monkeypatch, "1.1")
    assert not train(settings)[0].reused
    del sys.modules["sounds"]


def test_checking_an_installed_family_imports_no_torch(tmp_path, monkeypatch):
    install(tmp_path, monkeypatch)
    script = (
        "import sys; sys.path.insert(0, 'installed-1.0'); from stoker.cli.main import main\n"
        "for words in ['check', 'sounds.yaml', 'task=sounds'], ['schema']:\n"
        "    main(words, standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_a_file_that_a_key_names_counts():
    Path("hum.py").write_text("""
from sounds import SoundData, Sounds
from stoker.family.config import PathOrData

class HumData(SoundData):
    noise: PathOrData

class Hum(Sounds):
    Data = HumData
""")
    settings = ALONE | {"task": "hum.py:Hum", "data.noise": "./new"}
    train(settings)
    assert train(settings)[0].reused
    write_tone("new/0.wav", 50)
    assert not train(settings)[0].reused


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("data.second=2", "data.second: unknown key 'second'. Did you mean 'seconds'?"),
        ("data.window=0", "data.window: should be greater than 0"),
        ("model=cn", "unknown model 'cn'. Did you mean 'cnn'?"),
        ("model.depth=2", "unknown argument 'depth'"),
        ("task=sounds.py:Sound", "unknown name 'Sound'. Did you mean 'Sounds'?"),
        ("loss=mse", "does not suit classes"),
        ("data.train=new", "have no labels"),
    ],
)
def test_a_mistake_stops_it_before_anything_is_written(word, message):
    done = cli("train", "sounds.yaml", word)
    assert done.exit_code == 2 and message in done.stderr
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("State = None", r"fit returned a Levels"),
        ("fit = classmethod(lambda *_: Levels(1, [float('nan')], []))", "finite numbers"),
        (
            "State = dataclass(type('S', (), {'__annotations__': {'m': np.ndarray}}))\n"
            "    fit = classmethod(lambda cls, *_: cls.State(np.ones(2)))",
            "texts, lists and dicts",
        ),
        ("Target = None", "needs a `Target`"),
        ("open = classmethod(lambda *_: ['a.wav'])", r"open returned a list"),
        ("dataset = lambda self, part: [(0.0, 0)]", r"1 samples for the 27"),
    ],
)
def test_a_mistake_in_the_family_is_explained(body, message):
    Path("faulty.py").write_text(f"from sounds import *\nclass Faulty(Sounds):\n    {body}\n")
    with pytest.raises(stoker.ConfigError, match=message):
        train(ALONE | {"task": "faulty.py:Faulty", "model.out_features": 2})


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import stoker as s\nclass A(s.Family): ...", True),
        ("from stoker import Family as F\nclass B(F[int]): ...\nA = B", True),
        ("import pack.base\nclass A(dict, pack.base.Base): ...", True),
        ("from pack import Base as A", True),
        ("import stoker, torch\nclass A(stoker.Task, torch.nn.Module): ...", False),
        ("class Family: ...\nclass A(Family): ...", False),
        ("from mine import A", False),
        ("def A(): ...", False),
    ],
)
def test_the_source_shows_a_family(source, expected, tmp_path):
    Path("pack").mkdir()
    Path("pack/__init__.py").write_text("from .base import Base")
    Path("pack/base.py").write_text("import stoker\nclass Base(stoker.Family): ...")
    Path("mine.py").write_text(source)
    assert names_a_family("mine", "A", [tmp_path]) is expected


def test_a_family_from_python(monkeypatch):
    monkeypatch.syspath_prepend(".")
    from sounds import Sounds

    (result,) = train(ALONE | {"task": Sounds})
    assert train(ALONE | {"task": Sounds})[0].reused
    assert len(stoker.load(result.directory, {"task": Sounds}).predict("new")) == 4
    del sys.modules["sounds"]


def test_two_processes_train_what_one_does():
    (one,) = train(ALONE)
    (two,) = train(ALONE | {"devices": 2}, runs="two")
    assert two.metrics["valid"] == pytest.approx(one.metrics["valid"], rel=1e-4)


def test_a_broken_package_fails_only_those_who_use_it(tmp_path, monkeypatch):
    install(tmp_path, monkeypatch)
    Path("installed-1.0/sounds.py").write_text("import not_installed")
    assert cli("init", "tabular").exit_code == 0
    assert "not_installed" in cli("check", "sounds.yaml", "task=sounds").stderr


def test_labels_and_paths_may_be_columns_of_a_frame():
    table = pd.read_csv("pitch.csv").iloc[::-1]
    files = Files(title="the table", paths=table.file, labels=table.hertz)
    assert Part(files, np.array([0])).take(files.paths) == ["clips/low/29.wav"]
    many = [Files(title="a", paths=[], labels=np.arange(2000) == place) for place in (900, 901)]
    assert many[0].digest() != many[1].digest()


def test_a_package_with_a_config_of_its_own(tmp_path, monkeypatch):
    install(tmp_path, monkeypatch)
    site = Path("installed-1.0")
    (site / "sounds-1.0.dist-info/entry_points.txt").write_text(
        "[stoker.families]\nsounds = sound_config:SoundConfig\n"
    )
    (site / "sound_config.py").write_text("""
from stoker.family.config import *

class SoundData(SplitData):
    seconds: Positive = 0.5
    window: Count = 256

class SoundModel(ModelSpec):
    built_in = {"cnn": AnyOptions}

class SoundConfig(FamilyConfig):
    family = "sure:Sure"
    defaults = {"model": "cnn", "optimizer": {"type": "adamw"}}
    options = {"only": Option("keep the clips of this class.")}
    data: SoundData
    model: SoundModel
""")
    (site / "sure.py").write_text("""
from sounds import Sounds

class Sure(Sounds):
    def answer(self, table, options):
        return table[table.prediction == options["only"]] if options else table
""")
    assert (
        "Did you mean 'window'" in cli("check", "sounds.yaml", "task=sounds", "data.widow=1").stderr
    )
    (result,) = train({"task": "sounds", "folds": None})
    assert stoker.load(result.directory).predict("new", only="low").path.tolist() == [
        "0.wav",
        "2.wav",
    ]
    assert cli("predict", result.directory, "new", "--only", "high").stdout.count(".wav") == 2
    for module in ("sounds", "sound_config", "sure"):
        del sys.modules[module]

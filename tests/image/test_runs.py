import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn import metrics
from support import cli, logged, process, record, weights_bytes
from torch import nn

import stoker
from stoker.data.cache import cache_folder
from stoker.errors import ConfigError
from stoker.experiment.plan import resolve

KILLER = """
import os, signal, stoker
class Killer(stoker.Callback):
    def on_log(self, event):
        if str(event.step) == os.environ.get("KILL_AT"):
            os.kill(os.getpid(), signal.SIGKILL)
"""


class Viewing(nn.Module):
    def __init__(self, in_channels, image_size, num_classes):
        super().__init__()
        self.conv = nn.Conv2d(in_channels, 2, 3, padding=1)
        self.head = nn.Linear(2 * image_size[0] * image_size[1], num_classes)

    def forward(self, images):
        return self.head(self.conv(images).view(len(images), -1))


def test_a_run_learns_and_predicts_from_its_folder_alone(write_folder, train, arrays):
    write_folder()
    result = train(epochs=12, optimizer={"lr": 0.02})
    assert result.metrics["valid"]["accuracy"] == 1
    new = write_folder("new", range(40, 46), shape=(30, 21))
    shutil.move(result.directory, "moved")
    for gone in ("photos", cache_folder()):
        shutil.rmtree(gone)
    assert cli("predict", "moved", new, "-o", "out.csv").exit_code == 0
    table = pd.read_csv("out.csv")
    assert list(table)[:3] == ["path", "prediction", "probability_blue"] and len(table) == 6
    assert (table["path"].str.split("/").str[0] == table["prediction"]).all()
    model, file = stoker.load("moved"), new / "green/40.png"
    for source in (file, str(file), [file], Image.open(file), arrays[0][1:2]):
        assert model.predict(source)["prediction"].tolist() == ["green"]
    for array in (arrays[0][1], torch.from_numpy(arrays[0][1]).permute(2, 0, 1)):
        assert model.predict(array)["prediction"].tolist() == ["green"]
    assert model.evaluate(new)["accuracy"] == 1
    assert cli("extract", "moved", new, "-o", "out.npz").exit_code == 0
    assert np.load("out.npz")["embeddings"].shape == (6, 4 * 6 * 6)
    assert np.load("out.npz")["keys"].tolist() == table["path"].tolist()
    assert not cache_folder().exists()


def test_scores_and_the_confusion_matrix_are_scikit_learns(arrays, train):
    np.savez("a.npz", x=np.concatenate([arrays[0], arrays[0][:, ::-1]]), y=np.arange(60) % 10 * 3)
    result = train("a.npz", data={"test": 0.5})
    table = pd.read_csv(result.directory / "predictions/test.csv")
    truth, guess, scores = table["target"], table["prediction"], result.metrics["test"]
    assert (truth == table["row"] % 10 * 3).all()
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(truth, guess))
    assert scores["f1"] == pytest.approx(metrics.f1_score(truth, guess, average="macro"))
    top5 = metrics.top_k_accuracy_score(truth, table.filter(like="probability_"), k=5)
    assert scores["top5"] == pytest.approx(top5)
    confusion = pd.read_csv(result.directory / "predictions/test-confusion.csv", index_col=0)
    assert (confusion.to_numpy() == metrics.confusion_matrix(truth, guess)).all()
    assert stoker.load(result.directory).evaluate() == pytest.approx(scores)


def test_the_loss_is_torchs_with_smoothing_and_balanced_weights(write_folder, train):
    write_folder(numbers=[*range(12), *range(12, 48, 3)])
    write_folder("test", range(50, 57))
    loss = {"type": "cross_entropy", "label_smoothing": 0.2, "weight": "balanced"}
    result = train(data={"valid": None, "test": "test", "augment": "strong"}, loss=loss)
    logits = torch.from_numpy(stoker.load(result.directory).predict("test", "raw"))
    labels, weight = torch.tensor([0, 0, 0, 1, 1, 2, 2]), 24 / (3 * torch.tensor([4, 4, 16]))
    expected = nn.functional.cross_entropy(logits, labels, weight, label_smoothing=0.2)
    assert result.metrics["test"]["loss"] == pytest.approx(float(expected), rel=1e-5)


def test_a_killed_run_ends_in_the_same_bits_with_augmentation_on(write_folder, config, monkeypatch):
    write_folder()
    Path("killer.py").write_text(KILLER)
    settings = config(data={"augment": "strong"}, epochs=4, callbacks=["killer.py:Killer"], ema=0.9)
    settings |= {"model": {"type": "resnet", "width": 4, "dropout": 0.2}, "log_every": "1 step"}
    Path("c.yaml").write_text(json.dumps(settings | {"checkpoint": {"every": "2 steps"}}))
    (whole,) = stoker.train("c.yaml", runs="whole", verbose=0)
    for step in ("5", "11"):
        monkeypatch.setenv("KILL_AT", step)
        assert process("train", "c.yaml").returncode == -9
        shutil.rmtree(cache_folder())
    monkeypatch.delenv("KILL_AT")
    (resumed,) = stoker.train("c.yaml", verbose=0)
    assert "Continuing from step 10" in (resumed.directory / "log.txt").read_text()
    assert weights_bytes(resumed.directory) == weights_bytes(whole.directory)
    assert logged(resumed.directory) == logged(whole.directory)
    assert record(resumed.directory)["exact"]


@pytest.mark.parametrize("source", ["photos", "list.csv"])
def test_identity_follows_the_images_and_nothing_else(write_folder, train, source):
    files = sorted(write_folder().rglob("*.png"))
    rows = [(file.relative_to(Path.cwd()), file.parent.name) for file in files]
    pd.DataFrame(rows, columns=["path", "label"]).to_csv("list.csv", index=False)
    first = train(source)
    Path("photos/red/notes.txt").write_text("stray")
    files[0].touch()
    assert train(source).reused
    Image.open(files[0]).rotate(90).save(files[0])
    second = train(source)
    assert not second.reused and second.metrics != first.metrics


def test_identity_follows_the_label_file_beside_idx_images(arrays, train):
    header = b"\0\0\x08\x03" + np.array([30, 12, 12], ">u4").tobytes()
    Path("images-idx3-ubyte").write_bytes(header + arrays[0][..., 0].tobytes())
    for labels, reused in ((arrays[1], False), (arrays[1], True), (2 - arrays[1], False)):
        Path("labels-idx1-ubyte").write_bytes(b"\0\0\x08\x01\0\0\0\x1e" + bytes(labels.tolist()))
        assert train("images-idx3-ubyte").reused == reused


def test_folds_test_each_image_once_and_share_one_cache(write_folder, config):
    write_folder()
    results = stoker.train(config(folds=3, epochs=1), verbose=0)
    tables = [pd.read_csv(result.directory / "predictions/test.csv") for result in results]
    assert sorted(pd.concat(tables)["row"]) == list(range(30))
    assert len(list(cache_folder().glob("decoded/*.rows"))) == 1


def test_two_devices_train_as_one_does(write_folder, train):
    write_folder()
    shared = {"data": {"augment": "strong"}, "optimizer": {"type": "sgd", "lr": 0.05}}
    one, two = (train(name=f"on{n}", devices=n, sync_bn=n > 1, **shared) for n in (1, 2))
    weights = [load_file(result.directory / "model.safetensors") for result in (one, two)]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


def test_channels_last_is_used_only_where_the_model_allows_it(write_folder, train):
    write_folder()
    own, built_in = train(model=Viewing, name="own"), train()
    assert stoker.load(own.directory, model=Viewing).model.conv.weight.is_contiguous()
    assert not stoker.load(built_in.directory).model.features[0][0].weight.is_contiguous()


@pytest.mark.parametrize("model", ["cnn", "resnet"])
@pytest.mark.parametrize("size", [[5, 3], [17, 40]])
def test_the_small_models_take_any_size(write_folder, train, model, size):
    write_folder()
    assert train(model=model, data={"size": size}, epochs=1).steps == 3


def test_the_default_model_suits_the_data_and_is_found_without_torch(write_folder):
    write_folder("little")
    write_folder("photos", range(3), shape=(90, 120))
    little = resolve({"task": "image", "data": {"train": "little"}})
    assert (little.model.type, little.data.like) == ("resnet", None)
    Path("c.yaml").write_text("task: image\ndata: {train: photos}\noptimizer: {lr: 0.5}")
    code = (
        "import sys; from stoker.experiment.plan import resolve; c = resolve('c.yaml');"
        "print(c.model.type, c.optimizer.arguments['lr'], 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.split() == ["timm/resnet18.a1_in1k", "0.5", "False"]


def test_init_writes_a_config_that_trains(write_folder):
    write_folder("set/train")
    write_folder("set/val", range(30, 36))
    assert cli("init", "image", "set").exit_code == 0
    assert resolve("set.yaml").data.valid.path.name == "val"
    assert cli("train", "set.yaml", "--smoke").exit_code == 0


def test_a_pretrained_model_brings_its_inputs_and_predicts_offline(
    write_folder, train, monkeypatch
):
    import timm

    write_folder(shape=(40, 40))
    name = "resnet18.a1_in1k"
    result = train(model=f"timm/{name}", data={"size": 32}, epochs=1, freeze=["*", "!fc.*"])
    original = timm.create_model(name, pretrained=True, num_classes=0).eval()
    inputs = json.loads((result.directory / "inputs.json").read_text())
    assert inputs["mean"] == list(original.pretrained_cfg["mean"])
    monkeypatch.setattr("timm.models._builder.load_pretrained", None)
    image = Image.open("photos/red/0.png")
    settings = timm.data.resolve_data_config({"input_size": (3, 32, 32)}, model=original)
    transform = timm.data.create_transform(**settings | {"crop_pct": 32 / 34})
    with torch.no_grad():
        expected = original(transform(image)[None]).numpy()
    np.testing.assert_allclose(stoker.load(result.directory).extract(image), expected, atol=1e-4)


def test_a_transformer_is_built_for_the_size_of_the_data(write_folder, train):
    write_folder()
    model = {"type": "timm/vit_tiny_patch16_224", "pretrained": False, "depth": 1}
    assert train(model=model, data={"size": 32}, epochs=1).steps == 3
    with pytest.raises(ConfigError, match="Did you mean timm/resnet18"):
        train(model="timm/resnett18")

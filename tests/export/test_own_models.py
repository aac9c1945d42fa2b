import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from support import classification, cli, mlp, regression
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import stoker
from stoker.errors import ConfigError, StokerError


def run(path="model.onnx", **inputs):
    session = onnxruntime.InferenceSession(path)
    outputs = session.run(None, {name: np.asarray(value) for name, value in inputs.items()})
    return dict(zip([output.name for output in session.get_outputs()], outputs, strict=True))


def fitted(model, data, **settings):
    trainer = stoker.Trainer(model, steps=2, verbose=0, **settings)
    trainer.fit(data)
    return trainer


def test_a_frame_with_text_labels():
    inputs, labels = classification()
    frame = pd.DataFrame(inputs.numpy(), columns=list("abcd"))
    model = mlp(4, 3, nn.BatchNorm1d(8), nn.Dropout(0.5))
    trainer = fitted(model, (frame, np.array(["x", "y", "z"])[labels]))
    model.train()
    state = torch.get_rng_state()
    contract = trainer.export("model.onnx")
    assert model.training and torch.equal(state, torch.get_rng_state())
    assert contract["inputs"] == {
        "input": {"dtype": "float32", "shape": ["batch", 4], "columns": list("abcd")}
    }
    found = run(input=inputs)
    expected = model.eval()(inputs).softmax(1).detach()
    np.testing.assert_allclose(found["probabilities"], expected, atol=1e-6)
    assert np.array(contract["classes"])[found["prediction"]].tolist() == list(
        trainer.predict(frame)
    )


def test_several_labels_a_sample_and_several_seeds():
    inputs, _ = regression()
    config = {"task": "custom", "data": {"train": (inputs, (inputs[:, :3] > 0).float())}}
    build = lambda: nn.Linear(4, 3)  # noqa: E731
    results = stoker.train(
        config | {"model": build, "loss": "bce", "seeds": 2, "steps": 2}, verbose=0
    )
    ensemble = stoker.load(results[0].directory.parent, model=build)
    ensemble.export("model.onnx")
    expected = sum(member.model(inputs).sigmoid() for member in ensemble.members).detach() / 2
    np.testing.assert_allclose(run(input=inputs)["probabilities"], expected, atol=1e-6)
    np.testing.assert_array_equal(run(input=inputs)["prediction"], expected > 0.5)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.memory = nn.Embedding(20, 4), nn.LSTM(4, 4, batch_first=True)
        self.head = nn.Linear(4, 1)

    def forward(self, words):
        return self.head((self.memory(self.words(words))[0] * (words > 0)[..., None]).sum(1))[:, 0]


def padded(samples):
    if isinstance(samples[0], tuple):
        words, targets = zip(*samples, strict=True)
        return padded(words), torch.tensor(targets)
    return pad_sequence(samples, batch_first=True)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="it fixes the length of an LSTM's sequence")
@pytest.mark.parametrize("has_loader", [False, True])
def test_padded_text_may_have_any_length(has_loader):
    texts = [torch.arange(1, 3 + n % 7) for n in range(20)]
    samples, model = [(text, float(len(text))) for text in texts], Reader()
    if has_loader:
        trainer = fitted(model, DataLoader(samples, 4, collate_fn=padded))
        with pytest.raises(ConfigError, match="--example"):
            trainer.export("model.onnx")
        contract = trainer.export("model.onnx", DataLoader(texts, 4, collate_fn=padded))
    else:
        contract = fitted(model, samples, collate=padded).export("model.onnx")
    assert contract["inputs"]["input"]["shape"] == ["batch", "input_axis1"]
    for words in (torch.randint(20, (9, 31)), torch.ones(1, 1, dtype=torch.int64)):
        np.testing.assert_allclose(run(input=words)["prediction"], model(words).detach(), atol=1e-5)


class Attentive(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 1), nn.Linear(4, 1)

    def forward(self, steps, is_padding):
        first = self.encoder(steps, src_key_padding_mask=is_padding)[:, :1]
        return self.head(first.reshape(len(steps), -1)).squeeze()


def test_masked_attention_with_len_and_squeeze():
    steps, is_padding = torch.randn(12, 5, 4), torch.arange(5) > torch.arange(12)[:, None] % 5
    trainer = fitted(Attentive(), (steps, is_padding, torch.randn(12)))
    trainer.export("model.onnx")
    assert "len" not in globals()
    found = run(input_0=steps[:1], input_1=is_padding[:1])["prediction"]
    expected = trainer.predict((steps, is_padding))[:1]
    np.testing.assert_allclose(found, expected, atol=1e-5, strict=True)


OWN = """
import torch
import stoker

def data():
    return {"user": torch.arange(40) % 5, "item": torch.arange(40), "target": torch.ones(40)}

class Tastes(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = torch.nn.Embedding(5, 3), torch.nn.Embedding(40, 3)

    def forward(self, user, item):
        return (self.users(user) * self.items(item)).sum(1)

class Rating(stoker.Task):
    def loss(self, model, batch):
        return stoker.Loss(model(batch["user"], batch["item"]).square().sum(), len(batch["user"]))

    def predict(self, model, batch):
        score = model(**batch)
        return {"stars": 5 * score.sigmoid(), "likes": score > 0}
"""


def test_your_own_task_from_a_strangers_folder(monkeypatch, tmp_path):
    Path("own.py").write_text(OWN)
    config = {"task": "own.py:Rating", "model": "own.py:Tastes", "data": {"train": "own.py:data"}}
    shutil.move(stoker.train(config | {"steps": 1}, verbose=0)[0].directory, "moved")
    Path("own.py").unlink()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "stranger"))
    result = cli("export", "moved", "-o", "model.onnx")
    assert result.exit_code == 2 and "--trust-code" in result.stderr
    assert cli("export", "moved", "-o", "model.onnx", "--trust-code").exit_code == 0
    inputs = {"user": torch.arange(11) % 5, "item": torch.arange(11)}
    score, found = stoker.load("moved", trust_code=True).model(**inputs).detach(), run(**inputs)
    np.testing.assert_allclose(found["stars"], 5 * score.sigmoid(), atol=1e-5)
    np.testing.assert_array_equal(found["likes"], score > 0)


class Words(stoker.Task):
    def loss(self, model, batch):
        return stoker.Loss(model(batch[0]).square().sum(), len(batch[0]))

    def predict(self, model, batch):
        return ["yes" if score > 0 else "no" for score in model(batch)]


def test_raw_leaves_out_a_predict_that_is_python_and_a_stream_needs_an_example():
    (inputs, target), model = regression(), mlp()
    trainer = fitted(model, iter([(inputs, target)] * 2), task=Words())
    with pytest.raises(ConfigError, match=r"stream.*example"):
        trainer.export("model.onnx")
    with pytest.raises(ConfigError, match="raw=True"):
        trainer.export("model.onnx", inputs)
    assert trainer.export("model.onnx", inputs[:1], raw=True)["check"]["batch_sizes"] == [1, 2]
    np.testing.assert_allclose(run(input=inputs)["raw"], model(inputs).detach(), atol=1e-6)


class Odd(nn.Linear):
    def __init__(self, after):
        super().__init__(4, 1)
        self.after = after

    def forward(self, x):
        return self.after(super().forward(x))


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (lambda y: y + 0.1 * torch.rand_like(y), "`prediction` is off by"),
        (lambda y: y - y.mean(), "mix the samples"),
        (lambda y: torch.stack(list(y)), "batch"),
        (lambda y: y if y.sum() > 0 else -y, r"test_own_models.py, line \d+: \(lambda y: y if"),
    ],
)
def test_a_failure_is_loud_and_leaves_the_earlier_file(after, message, capfd):
    Path("model.onnx").write_text("earlier")
    with pytest.raises(StokerError, match=message):
        fitted(Odd(after), regression()).export("model.onnx")
    assert [path.read_text() for path in Path().iterdir()] == ["earlier"]
    assert capfd.readouterr() == ("", "")


@pytest.mark.gpu
def test_a_model_on_the_gpu_is_exported_and_stays_there():

    (inputs, target), model = regression(), mlp()
    trainer = fitted(model, (inputs, target), device="cuda")
    trainer.export("model.onnx")
    assert next(model.parameters()).is_cuda
    np.testing.assert_allclose(run(input=inputs)["prediction"], trainer.predict(inputs), atol=1e-5)

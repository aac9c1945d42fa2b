"""The loss, the metrics and `predict` read an output as plain PyTorch and scikit-learn do."""

import json
from collections import UserDict, namedtuple
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from sklearn.utils.class_weight import compute_class_weight
from torch import nn
from torch.nn import functional as F

import stoker
from stoker.errors import ConfigError

STILL = {"optimizer": {"type": "sgd", "lr": 0.0}, "steps": 1, "verbose": 0}
RANDOM = torch.Generator().manual_seed(0)
X = torch.randn(40, 4, generator=RANDOM)
FLAGS = (torch.rand(40, 3, generator=RANDOM) < 0.4).float()
CLASSES = torch.randint(3, (40,), generator=RANDOM)
Pair = namedtuple("Pair", "logits hidden")


class Then(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x):
        return self.function(self.layer(x))


class Own(stoker.Task):
    def __init__(self, function):
        self.function = function

    def loss(self, model, batch):
        output = model(batch[0])
        return stoker.Loss(
            self.function(output, batch[1]) * len(batch[1]), len(batch[1]), None, output
        )


def fitted(model, data, **settings):
    trainer = stoker.Trainer(model, **STILL | settings)
    return trainer, trainer.fit(data, data).metrics["valid"]


@pytest.mark.parametrize("length", [3, 5])
@pytest.mark.parametrize("layout", ["last", "first", "turned"])
@pytest.mark.parametrize("is_own", [False, True])
def test_the_class_axis_is_found_and_saved(length, layout, is_own):
    inputs, labels = torch.randn(12, length, 4), torch.randint(3, (12, length))
    model, axis = nn.Linear(4, 3), -1
    if layout == "first":
        model, axis, inputs = nn.Conv1d(4, 3, 1), 1, inputs.mT
    if layout == "turned":
        model, axis = Then(model, lambda x: x.mT.contiguous()), 1

    def loss(output, target):
        return F.cross_entropy(output.movedim(axis, 1), target)

    how = {"loss": loss if is_own else "cross_entropy", "metrics": ["accuracy", sk.accuracy_score]}
    trainer, scores = fitted(model, (inputs, labels), directory="run", **how)
    logits = model(inputs).detach()
    right = (logits.argmax(axis) == labels).float().mean().item()
    expected = {"loss": loss(logits, labels).item(), "accuracy": right, "accuracy_score": right}
    assert scores == pytest.approx(expected, rel=1e-5)
    for each in (trainer, stoker.load("run", model=model)):
        assert np.array_equal(each.predict(inputs), logits.argmax(axis))
        assert np.allclose(each.predict(inputs, "probabilities"), logits.softmax(axis), atol=1e-6)


def test_a_square_output_that_shows_nothing_is_asked_about():
    model, labels = Then(nn.Linear(4, 9), lambda x: x.view(-1, 3, 3)), FLAGS.long()
    with pytest.raises(ConfigError, match="class_axis"):
        fitted(model, (X, labels), loss="cross_entropy")
    scores = fitted(model, (X, labels), loss="cross_entropy", output={"class_axis": -1})[1]
    assert scores["loss"] == pytest.approx(F.cross_entropy(model(X).mT, labels).item())


@pytest.mark.parametrize("head", [partial(F.softmax, dim=1), partial(F.log_softmax, dim=1), F.relu])
def test_a_softmax_is_taken_once(head):
    model = Then(nn.Linear(4, 3), head)
    trainer, scores = fitted(model, (X, CLASSES))
    logits = (model if head is F.relu else model.layer)(X).detach()
    assert scores["loss"] == pytest.approx(F.cross_entropy(logits, CLASSES).item())
    assert np.allclose(trainer.predict(X, "probabilities"), logits.softmax(1), atol=1e-6)


def test_a_softmax_in_eval_mode_alone_trains_as_logits_do():
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x) if self.training else super().forward(x).softmax(1)

    model, plain = Net(4, 3), nn.Linear(4, 3)
    plain.load_state_dict(model.state_dict())
    scores = [fitted(each, (X, CLASSES), optimizer="adam", steps=3)[1] for each in (model, plain)]
    assert scores[0] == pytest.approx(scores[1])


@pytest.mark.parametrize(
    "head", [torch.sigmoid, lambda x: x.sigmoid()[:, 0], lambda x: x.tanh().abs()]
)
def test_a_sigmoid_is_taken_once(head):
    model, flags = Then(nn.Linear(4, 1), head), FLAGS[:, 0]
    trainer, scores = fitted(model, (X, flags), loss="bce")
    chances = model(X).detach().flatten()
    if torch.equal(chances, model.layer(X).tanh().abs().flatten()):  # bounded, but logits
        chances = chances.sigmoid()
    assert scores["loss"] == pytest.approx(F.binary_cross_entropy(chances, flags).item())
    assert scores["accuracy"] == pytest.approx(sk.accuracy_score(flags, chances > 0.5))
    assert np.allclose(trainer.predict(X, "probabilities")[:, 1], chances, atol=1e-6)


def focal(output, target):
    chances = output.sigmoid()
    right = chances * target + (1 - chances) * (1 - target)
    return (-((1 - right) ** 2) * right.log()).mean()


@pytest.mark.parametrize("how", ["loss", "task"])
@pytest.mark.parametrize("loss", [focal, lambda o, y: F.binary_cross_entropy_with_logits(o, y)])
def test_several_labels_with_ones_own_loss(how, loss):
    model = nn.Linear(4, 3)
    scores = fitted(
        model, (X, FLAGS), metrics=["f1", "auc"], **{how: loss if how == "loss" else Own(loss)}
    )[1]
    logits = model(X).detach()
    assert scores["f1"] == pytest.approx(sk.f1_score(FLAGS, logits > 0, average="macro"))
    assert scores["auc"] == pytest.approx(sk.roc_auc_score(FLAGS, logits))


def test_what_the_loss_does_not_show_is_asked_for():
    model, data = nn.Linear(4, 1), (X, FLAGS[:, 0])
    how = {"loss": lambda o, y: ((o - y) ** 2).mean(), "metrics": ["accuracy"]}
    with pytest.raises(ConfigError, match="Set `output`"):
        fitted(model, data, **how)
    scores = fitted(model, data, output={"kind": "binary", "values": "probabilities"}, **how)[1]
    assert scores["accuracy"] == pytest.approx(sk.accuracy_score(data[1], model(X) > 0.5))


@pytest.mark.parametrize(
    "loss",
    [
        {"type": "cross_entropy", "ignore_index": 255},
        nn.CrossEntropyLoss(ignore_index=255),
        lambda o, y: F.cross_entropy(o, y, ignore_index=255),
        lambda o, y: F.cross_entropy(o.movedim(1, -1)[y != 255], y[y != 255]),
    ],
)
def test_every_metric_passes_over_the_ignored_label(loss):
    tm = pytest.importorskip("torchmetrics")
    model, images, masks = nn.Conv2d(2, 3, 1), torch.randn(8, 2, 4, 4), torch.randint(3, (8, 4, 4))
    masks[:, 0] = 255
    theirs = (
        partial(sk.jaccard_score, average="macro"),
        tm.JaccardIndex("multiclass", num_classes=3),
    )
    scores = fitted(model, (images, masks), loss=loss, metrics=["iou", *theirs])[1]
    expected = theirs[0](masks[masks != 255], model(images).argmax(1)[masks != 255])
    assert [v for k, v in scores.items() if k != "loss"] == pytest.approx([expected] * 3)


@pytest.mark.parametrize("head", [lambda x: x, lambda x: x[:, 0]])
def test_a_binary_mask_is_one_class(head):
    model, images = Then(nn.Conv2d(2, 1, 1), head), torch.randn(8, 2, 4, 4)
    masks = head((images[:, :1] > 0).float())
    scores = fitted(model, (images, masks), loss="bce", metrics=["dice"])[1]
    assert scores["dice"] == pytest.approx(
        sk.f1_score(masks.flatten(), model(images).flatten() > 0)
    )


@pytest.mark.parametrize("loss", ["cross_entropy", lambda o, y: F.cross_entropy(o.logits, y)])
def test_the_scored_part_of_an_output(loss):
    model = Then(nn.Linear(4, 8), lambda x: Pair(x[:, :3], x[:, None, 3:]))
    trainer, scores = fitted(model, (X, CLASSES), loss=loss, metrics=["accuracy"])
    chosen = model(X).logits.argmax(1)
    assert scores["accuracy"] == pytest.approx(sk.accuracy_score(CLASSES, chosen))
    assert np.array_equal(trainer.predict(X), chosen)
    assert np.allclose(trainer.predict(X, "raw").hidden, model(X).hidden.detach(), atol=1e-6)


@pytest.mark.parametrize(("count", "size"), [(8, 2), (7, 2), (8, 4), (3, 1)])
def test_outputs_are_joined_along_their_own_batch_axis(count, size):
    table = torch.rand(size, 3)
    model = Then(nn.GRU(2, 4, 2, batch_first=True), lambda o: (o[0].transpose(0, 1), o[1], table))
    inputs = torch.randn(count, 4, 2)
    found = stoker.Trainer(model, eval_batch_size=size).predict(inputs)
    for part, expected in zip(found, model(inputs), strict=True):
        assert part.shape == expected.shape
        assert np.allclose(part, expected.detach(), atol=1e-6)


class Encoding(UserDict):
    x = property(lambda self: self["x"])


class Fields(dict):
    x = property(lambda self: self["x"])


@dataclass
class Record:
    x: torch.Tensor


@pytest.mark.parametrize("kind", [Encoding, Fields, Record, namedtuple("Row", "x")])
def test_a_batch_keeps_its_type(kind):
    class Shrink(stoker.Task):
        def loss(self, model, batch):
            return stoker.Loss(model(batch.x).square().sum(), len(batch.x))

    model = nn.Linear(4, 1)
    before = model(X).square().mean().item()
    trainer = stoker.Trainer(model, task=Shrink(), micro_batch=8, **STILL | {"steps": 12})
    batches = type("Batches", (), {"__iter__": lambda _: iter([kind(x=X.double())])})()
    assert trainer.fit(batches, batches).metrics["valid"]["loss"] == pytest.approx(before)


def test_a_metric_may_get_text():
    class Spell(Own):
        def outcome(self, output, batch):
            return [str(n) for n in output.argmax(1).tolist()], tuple(map(str, batch[1].tolist()))

    def match(target, prediction):
        return np.mean([a == b for a, b in zip(target, prediction, strict=True)])

    model = nn.Linear(4, 3)
    scores = fitted(
        model, (X, CLASSES), task=Spell(F.cross_entropy), metrics=[match], eval_batch_size=16
    )[1]
    assert scores["match"] == pytest.approx(sk.accuracy_score(CLASSES, model(X).argmax(1)))


@pytest.mark.parametrize("named", [None, "pass"])
@pytest.mark.parametrize("loss", ["cross_entropy", "bce"])
def test_every_binary_metric_is_about_the_positive_class(named, loss):
    tm = pytest.importorskip("torchmetrics")
    labels, positive = (
        np.where(FLAGS[:, 0] * FLAGS[:, 1] + FLAGS[:, 2] > 0.5, "pass", "fail"),
        named or "fail",
    )
    labels[:10] = "pass"
    metrics = [
        "f1",
        sk.f1_score,
        tm.F1Score("binary"),
        "average_precision",
        sk.average_precision_score,
        sk.roc_auc_score,
    ]
    model = nn.Linear(4, 1 if loss == "bce" else 2)
    trainer, scores = fitted(
        model, (X, labels), loss=loss, metrics=metrics, positive=named, directory="run"
    )
    chances = trainer.predict(X, "probabilities")[:, int(positive == "pass")]
    expected = [sk.f1_score(labels == positive, chances > 0.5)] * 3
    expected += [sk.average_precision_score(labels == positive, chances)] * 2
    expected += [sk.roc_auc_score(labels == positive, chances)]
    assert [v for k, v in scores.items() if k != "loss"] == pytest.approx(expected)
    assert json.loads(Path("run/run.json").read_text())["positive"] == positive


def test_balanced_weights():
    def weights(labels):
        return torch.tensor(
            compute_class_weight("balanced", classes=np.arange(3), y=labels.numpy())
        ).float()

    model = nn.Linear(4, 3)
    scores = fitted(model, (X, CLASSES), loss={"weight": "balanced"})[1]
    assert scores["loss"] == pytest.approx(
        F.cross_entropy(model(X), CLASSES, weights(CLASSES)).item()
    )

    scores = fitted(model, (X, FLAGS), loss={"type": "bce", "weight": "balanced"})[1]
    odds = (1 - FLAGS).sum(0) / FLAGS.sum(0)
    expected = F.binary_cross_entropy_with_logits(model(X), FLAGS, pos_weight=odds)
    assert scores["loss"] == pytest.approx(expected.item())

    model, images, masks = nn.Conv1d(2, 3, 1), torch.randn(8, 2, 5), CLASSES.view(8, 5).clone()
    masks[:, 0] = 255
    loss = {"type": "cross_entropy", "weight": "balanced", "ignore_index": 255}
    expected = F.cross_entropy(model(images), masks, weights(masks[masks != 255]), ignore_index=255)
    assert fitted(model, (images, masks), loss=loss)[1]["loss"] == pytest.approx(expected.item())


def test_a_class_beyond_the_margin_is_still_scored():
    model = nn.Linear(4, 3)
    model.bias.data[0] = 50
    how = {"loss": lambda o, y: F.multi_margin_loss(o, y), "metrics": ["accuracy"]}
    expected = (CLASSES == 0).float().mean().item()
    assert fitted(model, (X, CLASSES), **how)[1]["accuracy"] == pytest.approx(expected)


def test_whole_amounts_are_not_taken_for_classes():
    config = {"task": "custom", "data": {"train": (X, CLASSES * 9 + 20)}, "model": nn.Linear}
    with pytest.raises(ConfigError, match="amounts or classes"):
        stoker.train(config)


@pytest.mark.parametrize("noise", [0, 1])
def test_an_augmented_share_is_named(noise, capsys):
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return len(X)

        def __getitem__(self, index):
            return X[index] + noise * torch.randn(4), CLASSES[index]

    stoker.Trainer(nn.Linear(4, 3), steps=1).fit(Noisy(), valid=0.2)
    assert ("augmentation" in "".join(capsys.readouterr())) == bool(noise)


def test_an_ensemble_of_taggers_votes_along_the_class_axis():
    inputs, labels = X.view(8, 5, 4), CLASSES.view(8, 5)
    config = {"task": "custom", "data": {"train": (inputs, labels)}, "loss": "cross_entropy"}
    build = partial(nn.Linear, 4, 3)
    stoker.train(config | {"model": build, "seeds": 2, "steps": 1, "name": "tagger"})
    ensemble = stoker.load("default/tagger", model=build)
    mean = sum(each.model(inputs).softmax(-1) for each in ensemble.members)
    assert np.array_equal(ensemble.predict(inputs), mean.argmax(-1))


@pytest.mark.parametrize(
    "loss",
    [
        lambda output, target: F.cross_entropy(output[:, :-1].mT, target[:, 1:]),
        lambda output, target: F.cross_entropy(output.mT, (target + 1) % 3),
        lambda output, target: F.cross_entropy(-output.mT, target),
    ],
    ids=["shifted", "renumbered", "distances"],
)
def test_labels_that_the_loss_reads_otherwise_are_not_scored_as_they_are(loss):
    tokens = CLASSES.reshape(8, 5)
    with pytest.raises(ConfigError, match="shifts or renumbers"):
        fitted(nn.Embedding(3, 3), (tokens, tokens), loss=loss, metrics=["accuracy"])


def test_an_embedding_that_labels_only_compare_is_predicted_as_it_is():
    def contrastive(output, target):
        return (torch.cdist(output, output) * ((target[:, None] == target).float() - 0.5)).mean()

    trainer, _ = fitted(model := nn.Linear(4, 8), (X, CLASSES), loss=contrastive)
    assert np.allclose(trainer.predict(X), model(X).detach(), atol=1e-6)


def test_a_sure_model_under_a_smoothed_and_tempered_loss_has_classes_and_padding():
    def loss(output, target):
        return F.cross_entropy(output.mT / 2, target, ignore_index=0, label_smoothing=0.1)

    tokens = CLASSES.reshape(8, 5)
    model = nn.Embedding.from_pretrained(500 * torch.eye(3)[[1, 1, 2]], freeze=False)
    assert fitted(model, (tokens, tokens), loss=loss, metrics=["accuracy"])[1]["accuracy"] == 1


def test_text_labels_keep_their_rows_from_another_run():
    first, second = nn.Linear(4, 3), nn.Linear(4, 3)
    stoker.Trainer(first, directory="first", **STILL).fit((X, np.array([*"bcd"])[CLASSES]))
    stoker.Trainer(second, weights="first", **STILL).fit((X, np.array([*"abc"])[CLASSES]))
    assert torch.equal(second.weight[1:], first.weight[:2])

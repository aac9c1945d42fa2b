"""`device: auto` on a Mac. No test here runs on an Apple GPU."""

import ast
import copy

import pytest
import torch
from by_hand import assert_equal, fit
from support import ROOT, mlp, record, regression, write_config
from torch import nn

import stoker
from stoker.experiment.build import build_model, prepare_data
from stoker.experiment.mps import CPU, DeviceTrial
from stoker.experiment.plan import resolve
from stoker.tasks.layers import may_be_laid_out
from stoker.tasks.skeleton.model import Norm

pytestmark = pytest.mark.skipif(torch.backends.mps.is_available(), reason="stands in for MPS")


@pytest.fixture
def mac(monkeypatch):
    """Torch offers MPS, and can run nothing on it."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda device: None)
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda state, device: None)


def trial_of(model, data=None, **settings):
    """With the CPU on both sides."""
    given = {"task": "custom", "data": {"train": data or regression()}, "model": model}
    config = resolve(given | {"batch_size": 16, "loss": "mse"} | settings)
    prepared = prepare_data(config)
    model = build_model(config, prepared.family)
    return DeviceTrial(config, prepared.family, model, prepared.splits["train"], CPU)


class Faulty(nn.Module):
    """Right on the first device that it meets, and not on the second."""

    def __init__(self, fault):
        super().__init__()
        faults = iter([lambda x: x, fault])
        self.change = lambda x: next(faults)(x)

    def forward(self, x):
        return self.change(x)


def lacking(x):
    raise NotImplementedError("The operator 'aten::odd' is not implemented. Please comment.")


def test_a_model_that_fails_there_trains_and_predicts_on_the_cpu(mac, capsys):
    (result,) = stoker.train(write_config())
    assert record(result.directory)["auto"]["device"] == "cpu"
    line = "Using the CPU and not mps: torch cannot run this model there"
    assert (result.directory / "log.txt").read_text().count(line) == 1
    (plain,) = stoker.train("houses.yaml", {"device": "cpu"}, runs="plain")
    assert result.metrics == plain.metrics
    assert len(stoker.load(result.directory).predict("houses.csv")) == 120


def test_the_trial_leaves_the_users_objects_alone(mac):
    class Counting(stoker.Task):
        calls = 0

        def loss(self, model, batch):
            self.calls += 1
            return stoker.Loss(model(batch[0]).square().sum(), len(batch[0]))

    models = [mlp(4, 1, nn.BatchNorm1d(8), nn.Dropout()) for _ in range(2)]
    tasks = Counting(), Counting()
    for device, model, task in zip(("auto", "cpu"), models, tasks, strict=True):
        fit(model, regression(), task=task, device=device)
    assert_equal(*models)
    assert tasks[0].calls == tasks[1].calls


def test_a_stream_is_not_used_up(mac):
    inputs, targets = regression()
    stream = iter([(inputs, targets)] * 2)
    fit(mlp(), stream, device="auto", steps=2, loss="mse", batch_size=None, directory="run")
    assert record("run")["hardware"]["device"] == "cpu"


def test_equal_results_pass_in_spite_of_noise_and_lazy_layers():
    class Noise(nn.Module):
        def forward(self, x):
            return x + torch.randn_like(x)

    trial = trial_of(mlp(4, 1, nn.LazyLinear(8), nn.BatchNorm1d(8), nn.Dropout(), Noise()))
    assert trial.of_training() is None


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (lambda x: 3 * x - 2 * x.detach(), "the gradient of 0.bias comes out differently"),
        (lambda x: x * torch.nan, "comes out differently"),
        (lacking, "there (The operator 'aten::odd' is not implemented)"),
    ],
)
def test_a_fault_is_named_even_behind_a_layer_of_zeros(fault, told):
    model = mlp(4, 1, Faulty(fault))
    nn.init.zeros_(model[-1].weight)
    assert told in trial_of(model).of_training()


def test_a_wrong_output_keeps_prediction_on_the_cpu():
    assert trial_of(mlp()).of_inference(labelled=True) is None
    assert "output comes out" in trial_of(mlp(4, 1, Faulty(torch.neg))).of_inference(labelled=True)


@pytest.mark.parametrize(("device", "laid_out"), [("auto", False), ("mps", False), ("cpu", True)])
def test_no_channels_last_is_chosen_for_it(mac, device, laid_out):
    model = nn.Conv2d(3, 4, 3)
    config = resolve({"task": "custom", "data": {"train": regression()}, "model": model})
    assert may_be_laid_out(config.model_copy(update={"device": device}), model) is laid_out


@pytest.mark.parametrize("training", [True, False])
def test_the_skeleton_models_norm_gets_plain_input_there(training):
    class OnMps(torch.Tensor):
        is_mps = True

    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    norm = Norm(3).train(training)
    output = copy.deepcopy(norm)(x.as_subclass(OnMps))
    assert output.is_contiguous() and not norm(x).is_contiguous()
    torch.testing.assert_close(output.as_subclass(torch.Tensor), Norm(3).train(training)(x))


def test_only_pinned_memory_is_copied_without_waiting():
    """Pinning is CUDA's, which keeps the source until the copy is done. MPS does not."""
    copies = [
        f"{path.name}: {ast.unparse(node.func)}"
        for path in (ROOT / "src").rglob("*.py")
        if "non_blocking" in (text := path.read_text())
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Call) and any(word.arg == "non_blocking" for word in node.keywords)
    ]
    assert copies and [each for each in copies if "pin" not in each] == []

"""On a CUDA device, or its emulation."""

import copy
import json
from pathlib import Path

import pytest
import torch
from by_hand import assert_close, assert_equal, by_hand, fit, values
from stopping import fitting, stops_anywhere
from support import classification, mlp, regression
from torch import nn

import stoker

pytestmark = pytest.mark.gpu
DATA = regression(101)


@pytest.mark.parametrize("data", [DATA, list(zip(*DATA, strict=True))])
def test_training_agrees_with_the_cpu(data):
    fit(model := mlp(), data, device="cuda", micro_batch=20, workers=1, directory="run")
    assert model[0].weight.is_cuda
    assert_close(model.cpu(), by_hand(mlp(), DATA), 1e-4)
    row = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])
    assert row["system"]["gpu_memory_mb"] > 0


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_stops_anywhere(precision):
    def build():
        return mlp(4, 1, nn.BatchNorm1d(8), nn.Dropout(0.2))

    stops_anywhere(fitting(build, DATA, 0.2, device="cuda", precision=precision, ema=0.9, steps=7))


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_learns(name, dtype):
    model, dtypes = mlp(4, 3), set()
    model.register_forward_hook(lambda _, inputs, output: dtypes.add(output.dtype))
    losses = values(fit(model, classification(), device="cuda", precision=name, epochs=30), "loss")
    assert dtypes == {dtype} and losses[-1] < losses[0] / 2


def test_a_step_never_waits_for_the_gpu(monkeypatch):
    class Strict(stoker.Callback):
        def on_step(self, event):
            torch.cuda.set_sync_debug_mode("error" if 10 <= event.step < 15 else "default")

        def close(self):
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr("stoker.engine.loop._CHECK_SECONDS", 600)  # which fetches the losses
    settings = {"optimizer": "adamw", "schedule": "cosine", "clip_norm": 1, "ema": 0.9}
    data = classification(640)
    result = fit(mlp(4, 3), data, device="cuda", steps=20, callbacks=[Strict()], **settings)
    assert result.steps == 20


@pytest.mark.parametrize("width", [4, 20_000])
def test_data_that_does_not_fit_gives_the_same_run(width, monkeypatch):
    data, models = regression(200, width), [mlp(width), mlp(width)]
    fit(models[0], data, data, device="cuda", optimizer="adamw", shuffle=True, epochs=3)
    monkeypatch.setattr("stoker.data.resident._DEVICE_SHARE", 0)
    fit(models[1], data, data, device="cuda", optimizer="adamw", shuffle=True, epochs=3)
    assert_equal(*models)


@pytest.mark.emulated(skip="its memory is the host's")
def test_running_out_of_memory_suggests_a_micro_batch():
    class Greedy(nn.Linear):
        def forward(self, x):
            return super().forward(x) + x.new_ones(len(x), 1 << 36).mean()

    with pytest.raises(stoker.TrainingError, match="micro_batch=16"):
        fit(Greedy(4, 1), DATA, device="cuda")


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.Unflatten(1, (2, 4)), nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.Flatten()],
        lambda: [Recurrent(0.0)],
        lambda: [Recurrent(0.2)],
        lambda: [HostNoise()],
    ],
)
def test_a_graph_never_changes_the_run(layers):
    def weights(**settings):
        torch.manual_seed(0)
        fit(model := mlp(4, 1, *layers()), DATA, DATA, device="cuda", epochs=8, **settings)
        return model

    assert_equal(weights(), weights(compile=False))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.emulated(skip="it is about the real kernels of attention")
def test_attention_over_long_sequences_is_exact(precision):
    def build():
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(64, 1, 64, batch_first=True)
        return nn.Sequential(layer, nn.Flatten(), nn.Linear(1024 * 64, 1))

    data = torch.randn(12, 1024, 64), torch.randn(12)
    job = fitting(build, data, device="cuda", precision=precision, batch_size=2, steps=6)
    assert stops_anywhere(job)[0].exact


@pytest.mark.emulated(inexact="that is the point")
def test_a_kernel_with_no_exact_form_trains_on_and_says_so():
    def build():
        pooling = nn.Unflatten(1, (1, 2, 4)), nn.AdaptiveAvgPool2d((4, 2)), nn.Flatten()
        return mlp(4, 1, nn.BatchNorm1d(8), *pooling)

    result = fit(model := build(), DATA, device="cuda", epochs=4)
    assert not result.exact and not torch.are_deterministic_algorithms_enabled()
    assert_close(model.cpu(), by_hand(build(), DATA, epochs=4), 1e-4)


class Recurrent(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.lstm = nn.LSTM(2, 2, 2, batch_first=True, dropout=dropout)

    def forward(self, x):
        return self.lstm(x.view(-1, 4, 2))[0].flatten(1)


class HostNoise(nn.Module):
    def forward(self, x):
        return x * torch.rand(())


@pytest.mark.emulated(waits="that is how it fails")
def test_a_capture_that_fails_half_way_leaves_the_run_whole():
    class Waits(nn.Dropout):
        def forward(self, x):
            torch.cuda.synchronize()
            return super().forward(x)

    models = [mlp(4, 1, Waits(0.2)) for _ in range(2)]
    fit(models[0], DATA, device="cuda", epochs=5)
    fit(models[1], DATA, device="cuda", epochs=5, compile=False)
    assert_equal(*models)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_agree_with_one():
    models = [mlp(4, 1, nn.BatchNorm1d(8)) for _ in range(2)]
    settings = {"device": "cuda", "sync_bn": True, "metrics": "rmse"}
    one, two = (fit(m, DATA, DATA, devices=n, **settings) for n, m in enumerate(models, start=1))
    assert_close(*models, 1e-4)
    assert two.metrics["valid"] == pytest.approx(one.metrics["valid"], rel=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "adamw", "schedule": "cosine", "ema": 0.9, "clip_norm": 0.1},
        {"micro_batch": 8, "loss": {"type": "cross_entropy", "weight": [1, 2, 3]}},
        {"optimizer": "rmsprop", "precision": "fp16"},
    ],
    ids=str,
)
def test_a_run_on_graphs_is_the_eager_run(settings, plays):
    def run(**more):
        model, data = mlp(4, 3, nn.BatchNorm1d(8), nn.Dropout(0.2)), classification(104)
        result = fit(model, data, data, device="cuda", epochs=9, **settings, **more)
        return model.state_dict(), values(result, "loss")

    torch.testing.assert_close(run(), run(compile=False), rtol=0, atol=0)
    assert len(plays) > 20


def test_a_step_that_fills_the_gpu_is_not_captured(monkeypatch, plays):
    monkeypatch.setattr("torch.cuda.memory_reserved", lambda _: 1 << 50)
    assert fit(mlp(), regression(), device="cuda", epochs=4).steps == 12
    assert not plays


@pytest.mark.parametrize("classes_last", [True, False])
@pytest.mark.parametrize("options", [{}, {"weight": torch.rand(9), "label_smoothing": 0.1}])
def test_cross_entropy_over_positions_is_exact(classes_last, options):
    class Tagger(nn.Embedding):
        def forward(self, tokens):
            return super().forward(tokens) if classes_last else super().forward(tokens).mT

    def plainly(model, inputs, labels):
        return loss(model(inputs).mT if classes_last else model(inputs), labels)

    tokens, loss = torch.randint(9, (64, 5)), nn.CrossEntropyLoss(ignore_index=2, **options)
    expected = by_hand(copy.deepcopy(model := Tagger(9, 9)), (tokens, tokens), plainly)
    assert fit(model, (tokens, tokens), loss=loss, device="cuda").exact
    assert_close(model.cpu(), expected)


@pytest.mark.parametrize(
    "gauge",
    [
        "torch.cuda.utilization",
        "torch.cuda.max_memory_allocated",
        "psutil.cpu_freq",
        "psutil.Process.memory_info",
    ],
)
def test_a_gauge_that_refuses_costs_only_its_own_reading(gauge, monkeypatch):
    class NotSupported(Exception):
        """As NVML's errors, it is of none of the usual classes."""

    def refuse(*_):
        raise NotSupported

    monkeypatch.setattr(gauge, refuse)
    assert fit(mlp(), DATA, device="cuda", directory="run").status == "finished"
    system = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])["system"]
    assert ("memory_mb" in system) != gauge.endswith("memory_info")
    assert ("gpu_memory_mb" in system) != gauge.endswith("allocated")

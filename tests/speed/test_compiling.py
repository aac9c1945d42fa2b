"""A compiled step trains as plain PyTorch does and resumes exactly, or the run goes on eagerly."""

import random
import shutil
from pathlib import Path

import pytest
import torch
from by_hand import assert_close, assert_equal, by_hand, fit
from stopping import Crash, Stopper, assert_same_runs, crash, fitting, training
from support import mlp, record, regression, write_config
from torch import nn
from torch.utils.checkpoint import checkpoint

import stoker

DATA = regression(101)
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
needs_triton = pytest.mark.emulated(skip="Inductor's kernels")


@pytest.fixture
def compiler(monkeypatch):
    """Stands in for Inductor, which takes many seconds, and counts the graphs that it is given."""
    graphs = []
    monkeypatch.setattr("torch._inductor.compile", lambda graph, *_: graphs.append(graph) or graph)
    return graphs


def noisy():
    return mlp(4, 1, nn.BatchNorm1d(8), nn.Dropout(0.2))


def normalised():
    return mlp(4, 1, nn.BatchNorm1d(8), nn.LeakyReLU(0.2))


def assert_resumes(job, at):
    unbroken = job("unbroken", [Stopper])
    with pytest.raises(Crash):
        job("crashed", [lambda: Stopper(at + 1, crash)], checkpoint={"every": f"{at} steps"})
    assert_same_runs(job("crashed", [Stopper]), unbroken)
    return unbroken


@needs_compiler
@needs_triton
def test_inductor_agrees_with_the_eager_step_and_resumes_on_a_short_batch(device, capsys):
    settings = {"ema": 0.9, "schedule": "cosine", "clip_norm": 1, "epochs": 6, "device": device}
    settings |= {"optimizer": {"type": "sgd", "lr": 0.1}}
    (resumed,) = assert_resumes(fitting(noisy, DATA, compile=True, **settings), at=3)
    assert record(resumed.directory)["auto"]["compile"] and resumed.exact
    (compiled,) = fitting(normalised, DATA, compile=True, **settings)("compiled")
    (eager,) = fitting(normalised, DATA, compile=False, **settings)("eager")
    assert "not compiled" not in capsys.readouterr().err
    assert compiled.history.value.tolist() == pytest.approx(eager.history.value.tolist(), 1e-4)


@needs_compiler
@needs_triton
@pytest.mark.slow
def test_inductor_on_attention_with_dropout(device, capsys):
    layer = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)
    model = nn.Sequential(layer, nn.Flatten(), nn.Linear(256, 1))
    fit(model, (torch.randn(64, 4, 64), torch.randn(64)), compile=True, device=device)
    assert "not compiled" not in capsys.readouterr().err


@needs_compiler
@needs_triton
def test_inductor_on_a_stack(device):
    config = {"task": "custom", "data": {"train": DATA}, "model": lambda: nn.Linear(4, 1)}
    config |= {"seeds": 3, "stack": True, "epochs": 3, "device": device}
    compiled = assert_resumes(training(config, {"compile": True}), at=3)
    for one, other in zip(compiled, training(config)("eager"), strict=True):
        assert "not compiled" not in (one.directory / "log.txt").read_text()
        assert one.history.value.tolist() == pytest.approx(other.history.value.tolist(), 1e-4)


@pytest.mark.parametrize("settings", [{}, {"micro_batch": 16}])
def test_neither_a_short_batch_nor_a_new_rate_compiles_again(compiler, settings):
    fit(model := mlp(), DATA, compile=True, epochs=8, **settings)
    assert_close(model, by_hand(mlp(), DATA, epochs=8))
    fit(mlp(), DATA, compile=True, schedule="cosine", **settings)
    assert len(compiler) == 2


def test_wrong_numbers_from_the_compiler_are_not_used(monkeypatch, capsys):
    def doubling(graph, *_):
        return lambda *tensors: [2 * each for each in graph(*tensors)]

    monkeypatch.setattr("torch._inductor.compile", doubling)
    fit(model := mlp(), DATA, compile=True)
    fit(eager := mlp(), DATA, compile=False)
    assert_equal(model, eager)
    assert "gave other numbers" in capsys.readouterr().err


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("error", [0.05, 0.15])
def test_mixed_precision_excuses_no_more_than_rounding(precision, error, monkeypatch, capsys):
    def off(graph, *_):
        return lambda *tensors: [each * (1 + error * bool(each.ndim)) for each in graph(*tensors)]

    monkeypatch.setattr("torch._inductor.compile", off)
    fit(model := mlp(), DATA, compile=True, precision=precision)
    fit(eager := mlp(), DATA, compile=False, precision=precision)
    assert_equal(model, eager)
    assert "gave other numbers" in capsys.readouterr().err


def test_a_compiler_that_rounds_less_than_the_eager_step_is_trusted(monkeypatch, capsys):
    def unrounded(graph, *_):
        for node in graph.graph.nodes:
            if node.kwargs.get("dtype") == torch.bfloat16:
                node.update_kwarg("dtype", torch.float32)
        graph.recompile()
        return graph

    def gradient(precision):
        fit(model := line(), data, compile=False, precision=precision, steps=1)
        return model.weight.item() - 1

    def line():
        model = nn.Linear(1, 1, bias=False)
        nn.init.ones_(model.weight)
        return model

    inputs = torch.full((32, 1), 1.003)  # which bf16 takes for 1
    data = inputs, inputs - 0.06
    assert 0.03 < abs(gradient("bf16") / gradient("fp32") - 1) < 0.1
    monkeypatch.setattr("torch._inductor.compile", unrounded)
    fit(model := line(), data, compile=True, precision="bf16", steps=1)
    assert "not compiled" not in capsys.readouterr().err
    assert model.weight.item() - 1 == pytest.approx(gradient("fp32"), rel=1e-3)


def test_a_machine_without_a_compiler_trains_eagerly(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("torch._inductor.config.cpp.cxx", ("no-such-compiler",))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    fit(model := mlp(), DATA, compile=True)
    assert_close(model, by_hand(mlp(), DATA))
    assert capsys.readouterr().err.count("no C++ compiler") == 1


def test_state_in_python_is_not_compiled(compiler, capsys):
    class Counts(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    fit(model := Counts(4, 1), DATA, compile=True)
    assert model.calls == 8 and not compiler
    assert capsys.readouterr().err.count("model.calls changes in Python") == 1


def test_a_change_by_a_callback_ends_the_compiled_step(compiler):
    class Lighten(stoker.Callback):
        def on_step(self, event):
            event.model[2].negative_slope = 0.2 if event.step < 3 else 0.5

    fit(model := normalised(), DATA, compile=True, callbacks=[Lighten()])
    fit(eager := normalised(), DATA, compile=False, callbacks=[Lighten()])
    assert_close(model, eager)


@pytest.mark.parametrize(
    ("width", "steps", "compiles"),
    [(8, 10**8, False), (20_000, 20_000, False), (20_000, 10**7, True)],
)
def test_auto_compiles_only_where_fusing_repays_it(compiler, width, steps, compiles):
    model = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 1))
    with pytest.raises(Crash):
        fit(model, DATA, steps=steps, callbacks=[Stopper(2, crash)], directory="run")
    assert record("run")["auto"]["compile"] is compiles
    assert len(compiler) == compiles


def test_resuming_with_another_setting_is_not_exact(compiler):
    job = fitting(mlp, DATA, epochs=2, checkpoint={"every": "2 steps"})
    with pytest.raises(Crash):
        job(".", [Stopper(3, crash)], compile=True)
    assert not job(".", compile=False)[0].exact


@pytest.mark.parametrize("at", [3, 4, 5])
def test_thawing_compiles_again_and_resumes_exactly(compiler, at):
    freeze = {"params": "0.*", "until": "4 steps"}
    (result,) = assert_resumes(fitting(mlp, DATA, compile=True, freeze=freeze, epochs=3), at)
    assert "not compiled" not in (result.directory / "log.txt").read_text()


def test_the_compiled_step_gets_the_strides_that_it_was_compiled_for(monkeypatch):
    def strict(graph, examples, _):
        def run(*tensors):
            assert [each.stride() for each in tensors] == [each.stride() for each in examples]
            calls.append(None)
            return graph(*tensors)

        return run

    calls, rows = [], torch.randn(6, 8, 5)
    monkeypatch.setattr("torch._inductor.compile", strict)
    stream = ((each[:, :4], each[:, 4]) for each in rows)
    stoker.Trainer(mlp(), loss="mse", steps=6, compile=True, device="cpu").fit(stream)
    assert len(calls) == 7


class Skips(nn.Module):
    def forward(self, x):
        return x * (random.random() < 2)


class Tallies(nn.Module):
    def forward(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return x


@pytest.mark.parametrize(
    ("layer", "reason"), [(Skips, "it calls random"), (Tallies, "calls changes")]
)
def test_code_is_not_trusted_for_a_librarys_name(layer, reason, compiler, monkeypatch):
    monkeypatch.setattr(layer, "__module__", "timm.layers")
    fit(mlp(4, 1, layer()), DATA, compile=True, directory="run")
    assert reason in Path("run/log.txt").read_text()


def test_a_long_run_of_a_library_that_recomputes_its_activations(monkeypatch):
    class Recomputes(nn.Linear):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=True)

    monkeypatch.setattr(Recomputes, "__module__", "timm.layers")
    with pytest.raises(Crash):
        fit(mlp(4, 1, Recomputes(8, 8)), DATA, steps=20_000, callbacks=[Stopper(8, crash)])


@pytest.mark.parametrize(("before", "after"), [({"seeds": 2}, {}), ({}, {"micro_batch": 16})])
def test_a_fork_with_other_batches_compiles_for_those(compiler, before, after):
    parent, *_ = stoker.train(write_config(compile=True, **before), verbose=0)
    stoker.resume(parent.directory, {"epochs": 3} | after, verbose=0)
    assert len(compiler) == 2

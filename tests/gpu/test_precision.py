"""Mixed precision with the user's own model, under CUDA's rules."""

import copy

import numpy as np
import pytest
import torch
from by_hand import assert_close, by_hand, fit, values
from stopping import Stopper, fitting, interrupt
from support import mlp, record, regression, write_config
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import stoker

pytestmark = pytest.mark.gpu
INPUTS = regression()[0]
BINARY = INPUTS, (INPUTS[:, :1] > 0).float()


@pytest.fixture
def every_model_is_large(monkeypatch):
    monkeypatch.setattr("stoker.experiment.resolve.SMALL_MODEL", 0)


def test_auto_leaves_the_users_model_in_fp32(every_model_is_large):
    line, inputs = nn.Linear(1, 1), torch.linspace(-1, 1, 256)[:, None]
    line.load_state_dict({"weight": torch.tensor([[10.0]]), "bias": torch.tensor([2000.0])})
    trainer = stoker.Trainer(line, steps=1, optimizer={"type": "sgd", "lr": 1e-12}, device="cuda")
    trainer.fit((inputs, 2000 + 10 * inputs))
    np.testing.assert_allclose(trainer.predict(inputs), 2000 + 10 * inputs, atol=1e-3)


def test_auto_leaves_the_users_model_in_fp32_in_a_family_too(every_model_is_large):
    np.savez("images.npz", images=np.zeros((8, 4, 4), np.uint8), labels=np.arange(8) % 2)
    config = {"task": "image", "data": {"train": "images.npz", "valid": 0.25}, "device": "cuda"}
    config |= {"model": lambda: nn.Sequential(nn.Flatten(), nn.LazyLinear(2)), "epochs": 1}
    assert record(stoker.train(config, verbose=0)[0].directory)["auto"]["precision"] == "fp32"


def test_a_run_goes_on_in_the_precision_that_it_recorded():
    """Earlier versions took bf16 for any large model."""

    class Notes(nn.Tanh):
        def forward(self, x):
            dtypes.append(x.dtype)
            return super().forward(x)

    dtypes = []
    job = fitting(lambda: mlp(4, 1, Notes()), regression(), device="cuda", epochs=1)
    with pytest.MonkeyPatch.context() as earlier, pytest.raises(KeyboardInterrupt):
        earlier.setattr("stoker.experiment.resolve._suits_bf16", lambda *_: True)
        job(".", [Stopper(1, interrupt)])
    dtypes.clear()
    (result,) = job(".", [stopper := Stopper()])
    assert stopper.starts == [1] and set(dtypes) == {torch.bfloat16}
    assert record(result.directory)["auto"]["precision"] == "bf16"


class InATask(stoker.Task):
    def loss(self, model, batch):
        total = nn.BCELoss(reduction="sum")(model(batch[0]), batch[1])
        return stoker.Loss(total, len(batch[1]))


@pytest.mark.parametrize("name", ["bf16", "fp16"])
@pytest.mark.parametrize(
    "how",
    [
        {"loss": nn.BCELoss()},
        {"loss": F.binary_cross_entropy},
        {"loss": lambda output, target: F.binary_cross_entropy(input=output, target=target)},
        {"task": InATask()},
    ],
    ids=["module", "function", "own", "task"],
)
def test_bce_on_probabilities_trains_as_it_does_outside_autocast(name, how):
    def plainly(model, inputs, target):
        with torch.autocast("cuda", torch.bfloat16 if name == "bf16" else torch.float16):
            output = model(inputs)
        return F.binary_cross_entropy(output.float(), target)

    model = nn.Sequential(mlp(), nn.Sigmoid()).cuda()
    expected = by_hand(copy.deepcopy(model), [each.cuda() for each in BINARY], plainly, epochs=3)
    fit(model, BINARY, BINARY, device="cuda", precision=name, epochs=3, **how)
    assert_close(model, expected, 1e-4)


def test_a_stack_takes_bce_on_probabilities(plays):
    def losses(**more):
        config = {"task": InATask(), "data": {"train": BINARY}, "seeds": 2, "epochs": 4}
        config |= {"model": lambda: nn.Sequential(mlp(), nn.Sigmoid()), "device": "cuda"}
        results = stoker.train(config | more, runs=str(len(more)), verbose=0)
        return [values(result, "loss")[-1] for result in results]

    stacked = losses(precision="bf16", stack=True)
    assert plays and stacked == pytest.approx(losses(stack=False), rel=0.01)


def test_a_loss_of_the_users_own_computes_in_fp32():
    def loss(output, target):
        product = output.T @ (output - target)
        dtypes.update({output.dtype, product.dtype})
        return product.abs().mean()

    dtypes = set()
    stoker.train(write_config(device="cuda", precision="bf16"), {"loss": loss}, verbose=0)
    assert dtypes == {torch.float32}


class Recurrent(nn.Module):
    def __init__(self, kind, how):
        super().__init__()
        self.first, self.layer, self.how = nn.Linear(2, 2), kind(2, 3, batch_first=True), how
        self.dtypes = set()

    def states(self, steps):
        if self.how == "packed":
            steps = pack_padded_sequence(steps, [2] * len(steps), batch_first=True)
        last = self.layer(steps)[1][0]
        self.dtypes.add(last.dtype)
        return last

    def forward(self, x):
        steps = self.first(x.view(-1, 2, 2))
        if self.how == "recomputed":
            return checkpoint(self.states, steps, use_reentrant=True).reshape(-1, 3).sum(1)
        return self.states(steps).reshape(-1, 3).sum(1)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("how", ["plain", "packed", "recomputed"])
def test_under_bf16_a_recurrent_layer_never_runs_in_fp16(kind, how):
    fit(model := Recurrent(kind, how), regression(), device="cuda", precision="bf16", steps=2)
    assert model.dtypes == {torch.float32}

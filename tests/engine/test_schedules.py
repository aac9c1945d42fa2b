"""The rate of every update, against torch's own schedulers."""

import pytest
import torch
from support import mlp, regression
from torch.optim import lr_scheduler as torchs
from torch.testing import assert_close

import stoker
from stoker.errors import ConfigError

DATA = regression(32)
STEPS, RATE = 40, 0.1  # 4 steps an epoch


def rates(schedule, model=None, valid=None, **settings):
    settings = {"optimizer": {"type": "sgd", "lr": RATE}, "log_every": "1 step"} | settings
    trainer = stoker.Trainer(
        model or mlp(), schedule=schedule, steps=STEPS, batch_size=8, verbose=0, **settings
    )
    history = trainer.fit(DATA, valid).history
    return history[history.metric == "lr"].value.tolist()


def torchs_rates(build):
    optimizer = torch.optim.SGD(mlp().parameters(), lr=RATE)
    scheduler, found = build(optimizer), []
    for _ in range(STEPS):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return found


def warmup(optimizer):
    """Over 8 updates, of which the last has the full rate."""
    return torchs.LinearLR(optimizer, 1 / 8, total_iters=7)


def one_cycle(optimizer, **options):
    return torchs.OneCycleLR(optimizer, RATE, STEPS, cycle_momentum=False, **options)


@pytest.mark.parametrize(
    ("schedule", "build"),
    [
        (None, lambda o: torchs.ConstantLR(o, 1.0)),
        ({"type": "constant", "warmup": "2 epochs"}, warmup),
        ({"type": "step", "every": "3 epochs"}, lambda o: torchs.StepLR(o, 12)),
        (
            {"type": "step", "at": ["75%", "10 steps"], "factor": 0.5, "warmup": "8 steps"},
            lambda o: torchs.ChainedScheduler([warmup(o), torchs.MultiStepLR(o, [10, 30], 0.5)]),
        ),
        ("cosine", lambda o: torchs.CosineAnnealingLR(o, STEPS)),
        (
            {"type": "cosine", "warmup": "20%", "floor": 0.1},
            lambda o: torchs.SequentialLR(
                o, [warmup(o), torchs.CosineAnnealingLR(o, STEPS - 8, RATE / 10)], [8]
            ),
        ),
        ("onecycle", one_cycle),
        (
            {"type": "onecycle", "warmup": "25%", "start": 0.1, "floor": 0.01},
            lambda o: one_cycle(o, pct_start=0.25, div_factor=10, final_div_factor=10),
        ),
        ({"type": torchs.ExponentialLR, "gamma": 0.9}, lambda o: torchs.ExponentialLR(o, 0.9)),
        ("torch.optim.lr_scheduler:CosineAnnealingLR", lambda o: torchs.CosineAnnealingLR(o, 40)),
        (lambda optimizer: torchs.StepLR(optimizer, 7), lambda o: torchs.StepLR(o, 7)),
        (lambda step: 0.9**step, lambda o: torchs.ExponentialLR(o, 0.9)),
        (lambda step, total: 1 - step / total, lambda o: torchs.PolynomialLR(o, STEPS)),
    ],
)
def test_rates_are_those_of_torch(schedule, build):
    assert rates(schedule) == pytest.approx(torchs_rates(build))


def test_the_weights_follow_the_rates_in_every_group():
    found, model = mlp(), mlp()
    optimizer = {"type": "adamw", "lr": 0.01, "groups": [{"params": "2", "lr": 0.05}]}
    rates("cosine", found, optimizer=optimizer, shuffle=False)
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.05}]
    optimizer = torch.optim.AdamW(groups, lr=0.01)
    scheduler = torchs.CosineAnnealingLR(optimizer, STEPS)
    for inputs, target in [*zip(*(part.split(8) for part in DATA), strict=True)] * 10:
        optimizer.zero_grad()
        (model(inputs)[:, 0] - target).square().mean().backward()
        optimizer.step()
        scheduler.step()
    assert_close(found.state_dict(), model.state_dict())


@pytest.mark.parametrize("rise", [1, 8])
def test_plateau_advances_on_evaluations(rise):
    scores = [5, 4, 4.5, 3.95, 3, 3.1, 3.2, 3.3, 3.4, 3.5]
    options = {"patience": "2 epochs", "factor": 0.5, "min_delta": 0.1, "floor": 0.2}
    feed = iter(scores)
    found = rates(
        {"type": "plateau", "warmup": f"{rise} steps"} | options,
        valid=DATA,
        metrics={"score": lambda target, prediction: next(feed)},
        monitor={"metric": "score", "mode": "min"},
    )
    optimizer, expected = torch.optim.SGD(mlp().parameters(), lr=RATE), []
    # torch waits for one evaluation more than its patience.
    scheduler = torchs.ReduceLROnPlateau(optimizer, "min", 0.5, 1, 0.1, "abs", min_lr=RATE / 5)
    for score in scores:
        expected += [optimizer.param_groups[0]["lr"]] * 4
        scheduler.step(score)
    assert len(set(expected)) == 4
    assert found == pytest.approx([r * min((n + 1) / rise, 1) for n, r in enumerate(expected)])


def test_a_warm_up_that_never_ends_is_reported(capsys):
    rates({"type": "cosine", "warmup": "11 epochs"})
    assert "longer than the whole run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ("plateau", "needs validation data"),
        (torchs.ReduceLROnPlateau, "use `plateau`"),
        ({"type": torchs.StepLR, "step_size": 2, "warmup": "5%"}, "warmup cannot be added"),
        ({"type": torchs.StepLR, "stepsize": 2}, "Did you mean 'step_size'"),
        (torchs.StepLR(torch.optim.SGD(mlp().parameters()), 2), "already built"),
    ],
)
def test_refusals(schedule, message):
    with pytest.raises(ConfigError, match=message):
        rates(schedule)

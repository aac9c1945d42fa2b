"""A run that is stopped at each step, and resumed, ends with the bytes of the unbroken run."""

import pytest
import torch
from stopping import Crash, Stopper, assert_same_runs, crash, fitting, stops_anywhere, training
from support import classification, logged, mlp, regression, weights_bytes, write_config
from torch import nn

import stoker

# The rate is high enough for the validation loss to turn, so that both patiences run out.
RECIPE = {
    "epochs": 30,
    "eval_every": "2 steps",
    "log_every": "5 steps",
    "schedule": {"type": "plateau", "patience": "2 steps", "factor": 0.5},
    "early_stopping": {"patience": "6 steps", "min_delta": 0.02},
}


def noisy():
    return mlp(4, 1, nn.BatchNorm1d(8), nn.Dropout(0.3))


def rates(result):
    return [row["metrics"]["lr"] for row in logged(result.directory) if row["split"] == "train"]


def short_job(**settings):
    settings = RECIPE | {"optimizer": {"type": "adamw", "lr": 0.2}, "batch_size": 16} | settings
    return fitting(noisy, regression(75), 0.2, 0.1, **settings)


def test_a_trainer_stops_anywhere():
    (result,) = stops_anywhere(short_job())
    assert 8 < result.steps < 30  # it stopped early, after several epochs of four steps
    assert result.best_step < result.steps
    assert len(set(rates(result))) > 1


def test_a_tabular_config_stops_anywhere():
    model = {"type": "mlp", "hidden": [8], "dropout": 0.2}
    settings = RECIPE | {"model": model, "optimizer": {"type": "adamw", "lr": 0.2}}
    config = write_config(data={"valid": 0.2, "test": 0.1}, **settings)
    (result,) = stops_anywhere(training(config), save_every=4)
    assert 6 < result.steps < 30
    assert len(set(rates(result))) > 1
    assert (result.directory / "predictions" / "test.csv").exists()


def test_a_live_optimiser_and_scheduler_stop_anywhere():
    def live(model):
        optimizer = torch.optim.RMSprop(model.parameters(), lr=0.01, momentum=0.5)
        schedule = {"type": torch.optim.lr_scheduler.StepLR, "step_size": 2, "gamma": 0.5}
        return {"optimizer": optimizer, "schedule": schedule}

    job = fitting(noisy, regression(48), live=live, epochs=2, batch_size=16, log_every="1 step")
    assert len(set(rates(*stops_anywhere(job)))) > 1


def test_an_average_accumulation_and_thawing_stop_anywhere():
    settings = {
        "ema": 0.8,
        "micro_batch": 5,
        "clip_norm": 0.5,
        "freeze": {"params": "0.*", "until": "4 steps"},
        "schedule": {"type": "cosine", "warmup": "2 steps"},
    }
    data = classification(60)
    stops_anywhere(fitting(lambda: mlp(4, 3), data, 0.2, epochs=2, batch_size=16, **settings))


def test_tied_weights_stop_anywhere_and_stay_tied():
    built = []

    def tied():
        built.append(model := mlp(4, 1, nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)))
        nn.init.eye_(model[1].weight)
        model[3].weight, model[3].bias = model[1].weight, model[1].bias
        nn.init.zeros_(model[1].bias)
        return model

    stops_anywhere(fitting(tied, regression(40), 0.2, epochs=2, batch_size=16))
    assert built[-1][3].weight is built[-1][1].weight


class LossHistory(stoker.Callback):
    def __init__(self):
        self.losses = []

    def on_log(self, event):
        self.losses.append((event.step, event.metrics["loss"]))

    def state_dict(self):
        return {"losses": self.losses}

    def load_state_dict(self, state):
        self.losses = state["losses"]


def test_a_callback_with_state_stops_anywhere():
    made = []

    def live(model):
        made.append(LossHistory())
        return {"callbacks": made[-1:]}

    stops_anywhere(fitting(mlp, regression(64), live=live, steps=5, log_every="1 step"))
    assert made[-1].losses == made[0].losses
    assert len(made[0].losses) == 5


@pytest.mark.parametrize(("log_every", "save_every"), [(1, 7), (3, 2), (7, 1), (100, 5)])
def test_log_and_checkpoint_intervals_change_no_weight(log_every, save_every):
    (usual,) = short_job()("usual")
    job = short_job(log_every=f"{log_every} steps", checkpoint={"every": f"{save_every} steps"})
    with pytest.raises(Crash):
        job("broken", [Stopper(9, crash)])
    resumed = job("broken")
    assert_same_runs(resumed, job("unbroken"))
    assert weights_bytes(resumed[0].directory) == weights_bytes(usual.directory)
    assert resumed[0].metrics == usual.metrics


def test_the_intervals_may_change_on_the_way():
    (usual,) = short_job()("usual")
    with pytest.raises(Crash):
        short_job(log_every="3 steps")(
            "broken", [Stopper(8, crash)], checkpoint={"every": "7 steps"}
        )
    watcher = Stopper()
    (resumed,) = short_job(log_every="2 steps")("broken", [watcher])
    assert watcher.starts == [7]
    assert weights_bytes(resumed.directory) == weights_bytes(usual.directory)

import numpy as np
import pytest
import torch
from by_hand import assert_close, by_hand, fit
from safetensors.torch import load_file
from stopping import stops_anywhere, training
from support import assert_not_rounded, mlp, record, regression
from torch.nn import functional as F

import stoker
from stoker.errors import ConfigError


def contrastive():
    class Contrastive(stoker.Task):  # local, so that it is sent whole to another process
        compares_samples = True

        def loss(self, model, batch):
            rows = self.gather(model(batch[0]))
            mean = F.cross_entropy(rows[:, :2] @ rows[:, 2:].T, torch.arange(len(rows)))
            return stoker.Loss(mean * len(rows), len(rows))

    return Contrastive()


def test_your_own_task_gathers_from_uneven_shares():
    def plain(model, inputs, _):
        first, second = model(inputs).chunk(2, 1)
        return F.cross_entropy(first @ second.T, torch.arange(len(inputs)))

    data = regression(3 * 11 + 3)
    fit(model := mlp(4, 4), data, task=contrastive(), devices=2, batch_size=11)
    assert_close(model, by_hand(mlp(4, 4), data, plain, size=11))


def test_a_task_that_compares_samples_is_not_cut_up():
    with pytest.raises(ConfigError, match=r"micro_batch: .* fewer negatives"):
        fit(mlp(4, 4), regression(), task=contrastive(), micro_batch=8)
    (undeclared := contrastive()).compares_samples = False
    with pytest.raises(ConfigError, match="set compares_samples = True in Contrastive"):
        fit(mlp(4, 4), regression(), task=undeclared)


@pytest.mark.parametrize("any_config", ["vectors", "coot"], indirect=True)
def test_two_devices_train_as_one(any_config, train):
    """The last batch has one pair too few to go round, and so joins the one before."""
    size = 13 if any_config["data"]["train"] == "planted" else 29
    plain = {"model.dropout": 0, "optimizer": {"type": "sgd", "lr": 0.01}, "device": "cpu"}
    plain |= {"batch_size": size, "epochs": 3, "eval_batch_size": 4}
    one, two = (train(any_config, plain | {"devices": n, "name": f"on{n}"}) for n in (1, 2))
    assert record(two.directory)["hardware"]["devices"] == 2
    weights = [load_file(f"{each.directory}/model.safetensors") for each in (one, two)]
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)
    assert two.metrics["test"] == pytest.approx(one.metrics["test"], rel=1e-3)
    assert two.history["value"].to_numpy() == pytest.approx(one.history["value"], rel=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "precision",
    [
        pytest.param("fp32", marks=pytest.mark.emulated(skip="slow, and bf16 runs the same code")),
        "bf16",
    ],
)
def test_it_stops_anywhere_on_a_gpu(any_config, precision):
    settings = {"device": "cuda", "precision": precision, "workers": 0}
    (result,) = stops_anywhere(training(any_config, settings))
    assert result.exact


@pytest.mark.gpu
def test_a_gpu_embeds_and_ranks_as_the_cpu_does(any_config, train):
    result = train(any_config, {"device": "cuda", "precision": "fp32"})
    gpu, cpu = (stoker.load(result.directory, {"device": name}) for name in ("cuda", "cpu"))
    torch.testing.assert_close(gpu.extract(), cpu.extract(), atol=5e-3, rtol=0)
    assert cpu.evaluate()["loss"] == pytest.approx(result.metrics["test"]["loss"], rel=0.02)
    queries = {"text": np.ones((2, 3, 14))} if "planted" in str(any_config) else np.ones((2, 7))
    assert gpu.predict(queries, top=2)["rank"].tolist() == [1, 2, 1, 2]


@pytest.mark.gpu
def test_embeddings_are_not_rounded_to_bf16(any_config, train):
    result = train(any_config, {"device": "cuda", "precision": "bf16", "epochs": 1})
    trained, outputs = stoker.load(result.directory, {"device": "cuda"}), []
    trained.model.register_forward_hook(lambda _, inputs, output: outputs.append(output))
    trained.extract()
    for output in outputs:
        assert_not_rounded(getattr(output, "whole", output).cpu())
    assert outputs

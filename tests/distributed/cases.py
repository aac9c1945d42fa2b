"""Trainings whose result must not depend on the number of processes. A launch runs them all."""

import json
import os
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from by_hand import fit, values
from stopping import Stopper, fitting, interrupt
from support import classification, cli, mlp, regression, write_config
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler

import stoker
from stoker.distributed import world
from stoker.engine.gradients import Strictness
from stoker.family.training import LoaderFactory, Placement, Shard

TRAIN, VALID = regression(97), regression(101, seed=1)  # the last batch is of one sample


class Count(stoker.Metric):
    count = 0

    def update(self, output, target):
        self.count += len(target)

    def merge(self, other):
        self.count += other.count

    def compute(self):
        return self.count


class Noisy(Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, index):
        return TRAIN[0][index] + torch.randn(4), TRAIN[1][index]


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*VALID, strict=True)


class Tokens(stoker.Task):
    def loss(self, model, batch):
        inputs, labels = batch
        total = F.cross_entropy(model(inputs).mT, labels, reduction="sum")
        return stoker.Loss(total, (labels >= 0).sum(), {"twice": 2 * total})


class Rivalry(stoker.Task):
    def loss(self, model, batch, phase):
        score = model["critic"](model["maker"](batch[0]))
        return stoker.Loss(F.softplus(score if phase == "critic" else -score).sum(), len(score))


class Branches(nn.Module):
    """One branch is for rare samples, and one for none."""

    def __init__(self):
        super().__init__()
        self.usual, self.rare, self.never = (mlp(seed=seed) for seed in range(3))
        self.register_buffer("positions", torch.arange(3).expand(2, 3), persistent=False)
        self.register_buffer("mask", torch.ones(2, dtype=torch.bool))

    def forward(self, inputs):
        output, is_rare = self.usual(inputs), inputs[:, :1] > 1.8
        return output + is_rare * self.rare(inputs) if is_rare.any() else output


class Twice(nn.Module):
    """Under reentrant checkpointing, the layer's gradient arrives in two parts."""

    def __init__(self, *, is_reentrant):
        super().__init__()
        self.layer, self.is_reentrant = mlp(8, 8), is_reentrant

    def forward(self, values):
        for _ in range(2):
            if self.training:
                values = checkpoint(self.layer, values, use_reentrant=self.is_reentrant)
            else:
                values = self.layer(values)
        return values


class Trap(nn.Module):
    """Calls `spring` in the middle of each backward pass, after later layers have been sent."""

    def __init__(self, spring):
        super().__init__()
        self.spring = spring

    def forward(self, values):
        if values.requires_grad:
            values.register_hook(self.spring)
        return values


def run_out_of_memory(gradient):
    if os.environ.get("RANK") == "1" and len(gradient) > 4:
        raise torch.OutOfMemoryError


def refuse_to_be_exact(gradient):
    is_strict = not torch.is_deterministic_algorithms_warn_only_enabled()
    if os.environ.get("RANK") == "1" and is_strict:
        raise RuntimeError("this kernel has no deterministic implementation")


def channels_last():
    torch.manual_seed(0)
    image = [nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 8, 2), nn.Flatten()]
    return mlp(4, 1, *image).to(memory_format=torch.channels_last)


class NormAndGate(nn.BatchNorm2d):
    def forward(self, values):
        return super().forward(values).sigmoid()


def normalised():
    image = [nn.Unflatten(1, (2, 2, 2)), NormAndGate(2, momentum=None), nn.Flatten()]
    return mlp(4, 1, nn.BatchNorm1d(8), *image, nn.BatchNorm1d(8, affine=False))


def tokens(rows):
    inputs, labels = classification(rows * 6)
    labels = labels.view(rows, 6)
    labels[torch.arange(6) > torch.arange(rows)[:, None] % 6] = -100
    return inputs.view(rows, 6, 4), labels


def cases():
    """name: (model, train, valid, settings)"""
    scores = {"metrics": ["rmse", "r2", Count], "eval_batch_size": 16}
    rich = {"optimizer": "adamw", "schedule": "cosine", "ema": 0.9, "clip_norm": 0.5}
    classes = {
        "loss": nn.CrossEntropyLoss(torch.tensor([1.0, 9.0, 0.2])),
        "metrics": ["f1", "auc", "accuracy"],
        "eval_batch_size": 60,  # so the third process has nothing to score
    }
    phases = {
        name: {"type": "sgd", "lr": 0.1, "params": f"{name}.*"} for name in ("critic", "maker")
    }
    rivalry = {"task": Rivalry(), "optimizer": None, "optimizers": phases}
    sampled = DataLoader(Noisy(), 8, sampler=WeightedRandomSampler(range(50), 26))
    lbfgs = {"optimizer": {"type": "lbfgs", "max_iter": 3}, "batch_size": 97}
    unused = {"find_unused_parameters": True, "optimizer": {"type": "adamw", "lr": 0.01}}
    stream = {"steps": 5, "loss": "mse", **scores}
    return {
        "plain": (mlp(), TRAIN, VALID, scores),
        **{f"pieces of {n}": (mlp(), TRAIN, VALID, scores | {"micro_batch": n}) for n in (1, 7)},
        "rich": (mlp(), TRAIN, VALID, rich | {"shuffle": True, "micro_batch": 5}),
        "class weights": (mlp(4, 3), classification(98), classification(101, seed=1), classes),
        "tokens": (mlp(4, 3), tokens(41), tokens(101), {"task": Tokens(), "micro_batch": 4}),
        "augmented": (mlp(), Noisy(), Noisy(), {"shuffle": True, "workers": 1}),
        "sampled": (mlp(), sampled, VALID, {"batch_size": None, "shuffle": None}),
        "stream": (mlp(), Stream(), Stream(), stream),
        "batches": (mlp(), DataLoader(Stream(), 50), Stream(), stream | {"batch_size": None}),
        "lbfgs": (mlp().double(), TRAIN, VALID, lbfgs),
        "rivals": (nn.ModuleDict({"maker": mlp(4, 4), "critic": mlp()}), TRAIN, VALID, rivalry),
        "sync_bn": (normalised().double(), regression(101), VALID, {"sync_bn": True}),
        "unused": (Branches(), TRAIN, VALID, unused),
        "twice": (mlp(4, 1, Twice(is_reentrant=False)), TRAIN, VALID, {}),
        "reentrant": (mlp(4, 1, Twice(is_reentrant=True)), TRAIN, VALID, {"micro_batch": 7}),
        "halved": (mlp(4, 1, Trap(run_out_of_memory)), TRAIN, VALID, {"micro_batch": "auto"}),
        "redone": (
            mlp(4, 1, Trap(refuse_to_be_exact), Twice(is_reentrant=True)),
            TRAIN,
            VALID,
            {"micro_batch": 7},
        ),
        "channels last": (channels_last(), TRAIN, VALID, {"optimizer": "adamw"}),
        "frozen": (mlp(), TRAIN, VALID, {"freeze": {"params": "0.*", "until": "3 steps"}}),
    }


def outcomes():
    found = {}
    for name, (model, train, valid, settings) in cases().items():
        # As on a GPU, where a pass that is refused is done again.
        attempts = Strictness._strictly_first if name == "redone" else Strictness.attempts
        with mock.patch.object(Strictness, "attempts", attempts):
            result = fit(model, train, valid, **settings)
        logs = {metric: values(result, metric) for metric in ("loss", "lr")}
        found[name] = {"weights": model.state_dict(), "valid": result.metrics["valid"], **logs}
    return found


def moved_between_machines(*, stop_at=None):
    """BatchNorm, and a last batch of 3, which not every number of processes can share."""
    model, stopper = mlp(4, 1, nn.BatchNorm1d(8)), Stopper(stop_at, interrupt)
    return fit(model, regression(99), directory="moved", callbacks=[stopper], epochs=3), stopper


def dropout_masks():
    masks, model = [], mlp(4, 1, nn.Dropout())
    model[1].register_forward_hook(lambda _, inputs, output: masks.append(output == 0))
    fit(model, TRAIN, steps=2, batch_size=30)
    return masks


def buckets_sent_in_mid_pass():
    counts, begin = [], world.World.begin_adding_up
    with mock.patch.object(world.World, "begin_adding_up", autospec=True, side_effect=begin) as spy:
        fit(mlp(4, 1, Trap(lambda _: counts.append(spy.call_count))), TRAIN, steps=1, micro_batch=9)
    return counts


def stops_anywhere_with_everything():
    def build():
        return mlp(4, 1, nn.BatchNorm1d(8), nn.Dropout(0.2))

    settings = {"steps": 5, "batch_size": 16, "micro_batch": 4, "ema": 0.9, "workers": 1}
    job = fitting(build, Noisy(), VALID, **settings)
    job("unbroken", [Stopper()])
    for step in range(1, 6):
        with pytest.raises(KeyboardInterrupt):
            job("broken", [Stopper(step, interrupt)])
    job("broken", [Stopper()])


def gathered(value):
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def main():
    rank = int(os.environ["RANK"])
    world._BUCKET_BYTES = 40  # so that these small models overlap their exchange
    found = {"outcomes": outcomes(), "masks": dropout_masks(), "sent": buckets_sent_in_mid_pass()}

    torch.manual_seed(rank)
    fit(unlike := nn.Linear(4, 1), TRAIN, precision="fp16", epochs=3)
    found["started apart"] = unlike.state_dict()

    sharded = LoaderFactory(Placement(torch.device("cpu")), Shard(rank, 2), 0, gather=gathered)
    with pytest.raises(stoker.DataError, match="the stream differs between the processes"):
        next(sharded.evaluation(iter(list(Stream())[rank::3]), 6).once())

    with pytest.raises(KeyboardInterrupt):
        moved_between_machines(stop_at=8)
    stops_anywhere_with_everything()

    Path(f"rank{rank}").mkdir()
    outcome = cli("train", write_config(f"rank{rank}/houses.yaml"), "--json")
    found["printed"] = outcome.stdout and json.loads(outcome.stdout)
    family = [psutil.Process(), psutil.Process().parent()]
    sockets = [each for process in family for each in process.net_connections()]
    found["addresses"] = {each.laddr.ip for each in sockets}
    torch.save(found, f"rank{rank}.pt")

    def failing(output, target):
        return F.mse_loss(output, target) if rank != 1 else {}["lost in process 1"]

    fit(mlp(), TRAIN, loss=failing, directory="failed")


if __name__ == "__main__":
    main()

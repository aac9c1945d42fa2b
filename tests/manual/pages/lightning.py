import torch
from support import classification, record
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def prepare():
    net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))
    torch.save({"epoch": 3, "state_dict": net.state_dict(prefix="net.")}, "last.ckpt")
    train, valid = (TensorDataset(*classification(320, 8, seed=seed)) for seed in (0, 1))
    return {"train_loader": DataLoader(train, 32, True), "valid_loader": DataLoader(valid, 32)}


def check(names):
    assert record("runs/classifier")["metrics"]["valid"]["accuracy"] > 0.8
    assert names["scores"].keys() == {"loss", "loss/fit", "accuracy"}

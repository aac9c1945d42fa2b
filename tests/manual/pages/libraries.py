from pathlib import Path

import torch
from datasets import Dataset
from sklearn.datasets import load_wine
from support import classification, record
from tiny_text import reviews, save_checkpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoTokenizer


def prepare():
    save_checkpoint("bert")
    tokenizer = AutoTokenizer.from_pretrained("bert")
    data = Dataset.from_pandas(reviews()).class_encode_column("topic")
    data = data.rename_column("topic", "label").map(lambda row: tokenizer(row["text"]))
    net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))
    torch.save({"epoch": 3, "state_dict": net.state_dict(prefix="net.")}, "last.ckpt")
    train, valid = (TensorDataset(*classification(320, 8, seed=seed)) for seed in (0, 1))
    X, y = load_wine(return_X_y=True)
    loaders = {"train_loader": DataLoader(train, 32, True), "valid_loader": DataLoader(valid, 32)}
    return loaders | {"name": "bert", "tokenizer": tokenizer, "data": data, "X": X, "y": y}


def check(names):
    assert "accuracy" in names["result"].metrics["valid"]
    assert Path("topics/model.safetensors").exists()
    assert names["search"].best_score_ > 0.9
    assert record("runs/classifier")["metrics"]["valid"]["accuracy"] > 0.8

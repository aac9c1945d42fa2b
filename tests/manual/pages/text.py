from pathlib import Path

from tiny_text import reviews, save_checkpoint

QUICK = {"epochs": 1}


def prepare():
    save_checkpoint("sentence-transformers/all-MiniLM-L6-v2")  # a folder comes before the hub
    reviews().to_csv("reviews.csv", index=False)
    Path("new.txt").write_text("the soup\nmore rain\n")


def check(names):
    assert len(names["table"]) == 2
    assert Path("classifier/model.safetensors").exists()
    assert len(Path("topics.csv").read_text().splitlines()) == 3

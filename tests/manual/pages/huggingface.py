from pathlib import Path

from tiny_text import reviews, save_checkpoint


def prepare():
    save_checkpoint("sentence-transformers/all-MiniLM-L6-v2")  # a folder comes before the hub
    save_checkpoint("distilbert/distilgpt2", "gpt2")
    reviews().to_csv("reviews.csv", index=False)


def check(names):
    assert names["classes"].shape == (48,) and "accuracy" in names["result"].metrics["valid"]
    assert Path("adapter/adapter_model.safetensors").exists()

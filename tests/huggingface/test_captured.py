"""Models of transformers read their masks, and are replayed all the same, to the bit."""

import pytest
import torch
import transformers as tf
from by_hand import assert_equal, fit
from tiny_hub import bert, causal, classes, gpt2, padding, rows
from torch import nn

import stoker

pytestmark = pytest.mark.emulated(waits="transformers reads its masks")


def vit():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 8, "image_size": 4, "patch_size": 2}
    return tf.ViTForImageClassification(tf.ViTConfig(**sizes, hidden_dropout_prob=0.1))


def pictures():
    pixels = torch.randn(16, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    return [{"pixel_values": each, "labels": n % 2} for n, each in enumerate(pixels)]


def texts():
    """In batches of four, of which every other one has padding."""
    tokens, mask = torch.tensor(rows(16, 6)["input_ids"][:]), torch.ones(16, 6).long()
    mask[::8, 3:] = 0
    return tokens, mask, tokens.sum(1) % 3


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.bert = bert(dropout=0.1)

    def forward(self, tokens, mask):
        return self.bert(tokens, attention_mask=mask).logits


class NextToken(stoker.Task):
    def loss(self, model, batch):
        tokens, mask, _ = batch
        return stoker.Loss(model(tokens, attention_mask=mask, labels=tokens).loss * 4, 4)


JOBS = {
    "wrapped": lambda: (Wrapper(), texts(), {"loss": "cross_entropy"}),
    "task": lambda: (gpt2(0.1), texts(), {"task": NextToken()}),
    "bert": lambda: (bert(dropout=0.1), rows(8, label=classes), {"collate": padding()}),
    "gpt2": lambda: (gpt2(0.1), rows(8), {"collate": causal()}),
    "vit": lambda: (vit(), pictures(), {}),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_model_is_replayed_with_the_eager_bits(job, device, plays):
    if device == "cuda" and job not in ("wrapped", "task"):
        pytest.skip("two jobs do")
    models = []
    for setting in ("auto", False):
        model, data, settings = JOBS[job]()
        fit(model, data, steps=14, batch_size=4, device=device, compile=setting, **settings)
        models.append(model)
    assert_equal(*models)
    assert len(plays) >= 4

import numpy as np
import pytest
import torch
import transformers
from tiny_text import ARCHITECTURES, reviews
from torch.nn import functional as F

from stoker.tasks.text.kernels import CpuKernels
from stoker.tasks.text.model import Checkpoint, text_classifier
from stoker.tasks.text.packing import TokenDataset, layout_of
from stoker.tasks.text.texts import Texts

PADDED = {"deberta-v2": "takes no mask of pairs", "mistral": "has a sliding window"}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_gradients_are_those_of_transformers_on_the_padded_batch(checkpoint, architecture):
    folder, table = checkpoint(architecture), reviews(9)
    columns = [list(table["text"]), list(table["title"])]
    columns[0][1] = "the <pad> soup"  # which RoBERTa does not count
    found = Checkpoint.fetch(folder, None)
    tokens = Texts(title="", texts=columns).tokens(found.tokenizer)
    model = text_classifier(
        name=folder,
        checkpoint=found,
        outputs="abc",
        seen_tokens=np.unique(tokens.ids).tolist(),
        lora=None,
        saved=None,
    ).eval()
    assert (model.packing is None) == (architecture in PADDED)
    every, targets = np.arange(9), torch.arange(9) % 3
    inputs, layout = TokenDataset(tokens, every, None, found.tokenizer).batch(every)
    shapes = []
    embedding = model.network.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, given: shapes.append(given[0].numel()))
    F.cross_entropy(logits := model(inputs, layout), targets).backward()
    assert (shapes[0] < inputs["input_ids"].numel()) == (architecture not in PADDED)

    plain = transformers.AutoModelForSequenceClassification.from_config(found.config("abc")).eval()
    plain.load_state_dict(model.plain_weights(model.state_dict(), 0))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    expected = plain(**tokenizer(*columns, padding=True, return_tensors="pt"), labels=targets)
    expected.loss.backward()

    torch.testing.assert_close(logits, expected.logits)
    own = {
        k: torch.zeros_like(p) if p.grad is None else p.grad for k, p in model.named_parameters()
    }
    gradients = model.plain_weights(model.state_dict() | own, 0)
    for name, parameter in plain.named_parameters():
        torch.testing.assert_close(gradients[name], parameter.grad, atol=2e-6, rtol=1e-4, msg=name)


def test_a_layout_holds_every_token_once_and_each_text_in_one_row():
    random, slack = np.random.default_rng(0), []
    for _ in range(200):
        lengths = random.geometric(random.uniform(0.03, 0.9), random.integers(1, 40)).clip(1, 64)
        sources, places = (each.numpy() for each in layout_of(lengths, 64))
        is_token = np.arange(lengths.max()) < lengths[:, None]
        assert sorted(sources[sources >= 0]) == np.flatnonzero(is_token).tolist()
        assert (sources.ravel()[places[is_token]] == np.flatnonzero(is_token)).all()
        rows = places // sources.shape[1]
        assert (rows == rows[:, :1])[is_token].all()
        assert sources.shape[1] <= 64
        assert sources.size <= is_token.size
        slack.append(sources.size / lengths.sum() - 1 if len(lengths) > 15 else 0)
    assert np.mean(slack) < 0.04


def test_quick_dropout_drops_the_share_that_was_asked_for_and_keeps_the_mean():
    torch.manual_seed(0)
    with CpuKernels():
        dropped = torch.nn.Dropout(0.1)(torch.ones(999, 1001))
        assert torch.equal(torch.nn.Dropout(0.1).eval()(dropped), dropped)
    assert dropped.unique().tolist() == pytest.approx([0, 1 / 0.9])
    for quarter in range(4):  # of each word that is drawn
        assert (dropped.flatten()[quarter::4] == 0).float().mean() == pytest.approx(0.1, abs=0.003)


def test_attention_with_quick_dropout_is_torch_s_on_average():
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 1, 2, 5, 4).expand(-1, 20_000, -1, -1, -1)
    named = {"attn_mask": torch.randn(5, 5), "scale": 0.3}
    with CpuKernels():
        found = F.scaled_dot_product_attention(query, key, value, dropout_p=0.2, **named)
    expected = F.scaled_dot_product_attention(query, key, value, dropout_p=0.2, **named)
    torch.testing.assert_close(found.mean(0), expected.mean(0), atol=0.04, rtol=0)
    torch.testing.assert_close(found.std(0), expected.std(0), atol=0.04, rtol=0)

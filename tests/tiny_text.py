"""Tiny checkpoints of transformers with their tokenizers, and tables of texts to train them on."""

import numpy as np
import pandas as pd
import tokenizers
import torch
import transformers

TOPICS = {"food": "soup bread cheese", "sport": "ball goal team", "weather": "rain snow wind"}
FILLERS = "the a is very not today and with some more of it".split()  # noqa: SIM905
WORDS = ["<s>", "<pad>", "</s>", "<unk>", *FILLERS, *" ".join(TOPICS.values()).split(), "rare"]

_USUAL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_USUAL |= {"intermediate_size": 24, "max_position_embeddings": 34, "initializer_range": 0.2}
ARCHITECTURES = {
    "bert": _USUAL,
    "roberta": _USUAL,
    "mpnet": _USUAL,
    "albert": _USUAL | {"embedding_size": 8},
    "electra": _USUAL | {"embedding_size": 8},
    "distilbert": _USUAL | {"hidden_dim": 24},
    "gpt2": _USUAL,
    "llama": _USUAL | {"num_key_value_heads": 1},
    "deberta-v2": _USUAL | {"pooler_hidden_size": 16},
    "mistral": _USUAL | {"num_key_value_heads": 1, "sliding_window": 12},
}


def save_checkpoint(folder, architecture="bert", *, labels=None, **settings):
    """The bare model, or with `labels` a classifier."""
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": "</s>", "unk_token": "<unk>"}
    if architecture not in ("gpt2", "llama", "mistral"):
        backend.post_processor = tokenizers.processors.BertProcessing(("</s>", 2), ("<s>", 0))
        special["pad_token"] = settings["pad_token"] = "<pad>"
    types = ["token_type_ids"] if architecture in ("bert", "albert", "electra") else []
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=["input_ids", *types, "attention_mask"],
        **special,
    )
    tokenizer.save_pretrained(folder)
    ids = {"pad_token_id": 1 if settings.pop("pad_token", None) else None}
    ids |= {"vocab_size": len(WORDS), "bos_token_id": 0, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        architecture, **ARCHITECTURES[architecture] | ids | settings
    )
    if labels:
        config.id2label = dict(enumerate(labels))
    torch.manual_seed(0)
    kind = transformers.AutoModelForSequenceClassification if labels else transformers.AutoModel
    kind.from_config(config).save_pretrained(folder)
    return folder


def reviews(count=48, seed=0):
    """Each text has a word of its topic. Its length is an amount, and its fillers give tags."""
    random = np.random.default_rng(seed)
    topics = [list(TOPICS)[n % len(TOPICS)] for n in range(count)]
    texts = [
        [*random.choice(FILLERS, random.integers(2, 14)), random.choice(TOPICS[topic].split())]
        for topic in topics
    ]
    return pd.DataFrame(
        {
            "key": [f"r{n:03}" for n in range(count)],
            "text": list(map(" ".join, texts)),
            "title": [" ".join(random.choice(FILLERS, 1 + n % 3)) for n in range(count)],
            "topic": topics,
            "price": [100 + 2.5 * len(text) for text in texts],
            "tags": [
                ";".join([topic, *sorted({"not", "very"} & {*text})])
                for topic, text in zip(topics, texts, strict=True)
            ],
        }
    )

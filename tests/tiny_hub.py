"""Tiny models of transformers with a head for each job, their collators, and rows for them."""

import datasets
import numpy as np
import peft
import tokenizers
import torch
import transformers as tf
from tiny_text import WORDS

datasets.disable_progress_bars()

SIZES = {"vocab_size": len(WORDS) + 1, "hidden_size": 8, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}


def tokenizer():
    words = {word: n for n, word in enumerate([*WORDS, "<mask>"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        mask_token="<mask>",
        model_input_names=["input_ids", "attention_mask"],
    )


def bert(head=tf.BertForSequenceClassification, dropout=0.0, **settings):
    torch.manual_seed(0)
    settings = {"num_labels": 3, "intermediate_size": 8, "initializer_range": 0.3} | settings
    settings |= {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return head(tf.BertConfig(**SIZES, **settings, max_position_embeddings=16))


def gpt2(dropout=0.0):
    torch.manual_seed(0)
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    return tf.GPT2LMHeadModel(
        tf.GPT2Config(**SIZES, **drops, n_positions=16, initializer_range=0.3)
    )


def t5():
    torch.manual_seed(0)
    more = {"d_ff": 8, "d_kv": 4, "dropout_rate": 0.0, "decoder_start_token_id": 1}
    return tf.T5ForConditionalGeneration(tf.T5Config(**SIZES, **more, num_decoder_layers=1))


def lora(base):
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True, lora_dropout=0.0)
    return peft.get_peft_model(base, config)


def prompted():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(gpt2(), config)


def rows(count=12, width=None, **columns):
    """Each of the `columns` is a function of a row's tokens."""
    random = np.random.default_rng(0)
    ids = [random.integers(4, len(WORDS), width or random.integers(3, 9)) for _ in range(count)]
    ids = [each.tolist() for each in ids]
    return datasets.Dataset.from_dict(
        {
            "idx": list(range(count)),
            "text": [" ".join(WORDS[n] for n in each) for each in ids],
            "input_ids": ids,
            "attention_mask": [[1] * len(each) for each in ids],
        }
        | {name: list(map(make, ids)) for name, make in columns.items()}
    )


def classes(ids):
    return sum(ids) % 3


def padding():
    return tf.DataCollatorWithPadding(tokenizer())


def causal():
    return tf.DataCollatorForLanguageModeling(tokenizer(), mlm=False)


def joined(data, collate):
    """All the rows as one batch."""
    return collate(list(data.remove_columns(["idx", "text"])))

"""A text model for ONNX, and as a folder that transformers opens."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers

from stoker.errors import ConfigError
from stoker.family.export import NamedArrays, NamedTensors, TargetExport, likeliest, tagged
from stoker.family.hub import loading_from
from stoker.family.training import Batch, Samples
from stoker.tasks.text.model import Checkpoint, Classifiers, bare_network, last_layer

_PROBLEMS = {
    "multiclass": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}


@dataclass(frozen=True)
class TextExport(TargetExport):
    target: Any
    checkpoint: Checkpoint
    names: Sequence[Any]
    """Of the outputs."""
    columns: Sequence[str]
    calibration: Any = None
    threshold: Any = None

    def examples(self, count: int, random: np.random.Generator) -> Any:
        tokenizer = tokenizers.Tokenizer.from_str(self.checkpoint.tokenizer.definition)

        def text() -> str:
            ids = random.integers(tokenizer.get_vocab_size(), size=random.integers(3, 12))
            return str(tokenizer.decode(ids.tolist()))

        return {name: [text() for _ in range(count)] for name in self.columns}

    def inputs(self, data: Any, samples: Samples) -> NamedArrays:
        return dict(samples.data.padded(np.arange(len(samples.data))))

    def axes(self) -> Mapping[str, Mapping[int, str]]:
        return {name: {1: "tokens"} for name in ("input_ids", "attention_mask", "token_type_ids")}

    def batch(self, inputs: NamedTensors) -> Batch:
        return (inputs,)

    def files(self) -> Mapping[str, str]:
        tokenizer = tokenizers.Tokenizer.from_str(self.checkpoint.tokenizer.definition)
        pad_id = self.checkpoint.tokenizer.pad_id
        tokenizer.enable_padding(pad_id=pad_id, pad_token=tokenizer.id_to_token(pad_id))
        return {"tokenizer.json": tokenizer.to_str()}

    def contract(self) -> dict[str, Any]:
        return super().contract() | {
            "text": list(self.columns),
            "max_length": self.checkpoint.tokenizer.max_length,
            "steps": [
                "Open FILE.tokenizer.json, beside the model, with the library `tokenizers`.",
                "Give the texts, or pairs, to its `encode_batch`, which cuts and pads them.",
                "The inputs are the `ids`, `attention_mask` and any `type_ids` of the result.",
            ],
        }

    def save_pretrained(self, model: Any, folder: Path) -> None:
        config = self.checkpoint.config(self.names)
        config.problem_type = _PROBLEMS[self.target.kind]
        network = bare_network(config)
        network.load_state_dict(model.plain_weights(model.state_dict(), model.lora_scale))
        if self.target.kind == "regression":  # the layer learned standardised amounts
            _rescale(network, self.target.target_scale, self.target.target_mean)
        elif hasattr(self.calibration, "scale"):
            _rescale(network, self.calibration.scale, self.calibration.offset)
        if self.threshold:
            network.config.threshold = self.threshold
        with loading_from(folder, "a text model"):
            network.save_pretrained(folder)
        (folder / "tokenizer.json").write_text(self.checkpoint.tokenizer.definition, "utf-8")
        settings = json.dumps(self.checkpoint.tokenizer_config, indent=2)
        (folder / "tokenizer_config.json").write_text(settings, "utf-8")

    def pretrained_outputs(self, folder: Path, samples: Samples) -> NamedArrays:
        with loading_from(folder, "a text model"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            network = Classifiers.from_pretrained(folder, trust_remote_code=False)
        each = zip(*samples.origin.source.texts, strict=True)
        inputs = (tokenizer(*texts, truncation=True, return_tensors="pt") for texts in each)
        with torch.no_grad():
            logits = torch.cat([network(**tokens).logits for tokens in inputs])
        outputs = {
            "multiclass": likeliest(logits.softmax(1)),
            "multilabel": tagged(logits.sigmoid()),
            "regression": {"prediction": logits},
        }
        return {name: values.numpy() for name, values in outputs[self.target.kind].items()}


def _rescale(network: Any, scale: Sequence[float], offset: Sequence[float]) -> None:
    """The last layer comes to give its outputs × `scale` + `offset`."""
    layer = last_layer(network)[1]
    layer.weight.data *= torch.tensor(scale)[:, None]
    if layer.bias is not None:
        layer.bias.data = layer.bias.data * torch.tensor(scale) + torch.tensor(offset)
    elif any(offset):
        raise ConfigError(
            f"transformers' head for {network.config.model_type} has no bias, so it cannot give "
            "amounts in their own units, or undo class weights. Export to ONNX."
        )

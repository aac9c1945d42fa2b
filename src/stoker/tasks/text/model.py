"""A sequence classifier of transformers, from its checkpoint to what trains, and back."""

import json
import logging
import re
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

from stoker.errors import ConfigError, needs_extra
from stoker.family.config import unknown
from stoker.family.hub import commit_of, load_pretrained, loading_from, without_code
from stoker.family.training import places_among
from stoker.tasks.text.config import Lora
from stoker.tasks.text.kernels import CpuKernels
from stoker.tasks.text.packing import Inputs, Layout, Packing, observed_packing
from stoker.tasks.text.texts import Tokenizer

Classifiers = transformers.AutoModelForSequenceClassification
State = dict[str, Tensor]

_WHAT = "a text model"
_USUAL_LENGTH = 512
_ADAPTER = "lora_{}.default.weight"  # as peft names them

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    """All of a pretrained model but its weights, so that a run's folder needs nothing else."""

    name: str
    commit: str | None
    """For one on the hub."""
    architecture: dict[str, Any]
    """Its config.json."""
    tokenizer: Tokenizer
    tokenizer_config: dict[str, Any]

    @classmethod
    def fetch(cls, name: str | Path, max_length: int | None) -> Self:
        place, commit = name, None
        with loading_from(name, _WHAT), tempfile.TemporaryDirectory() as folder:
            if isinstance(name, str):
                from huggingface_hub import hf_hub_download

                place, _, revision = name.partition("@")
                file = hf_hub_download(place, "config.json", revision=revision or None)
                commit = commit_of(Path(file))
            options = {"revision": commit, "trust_remote_code": False}
            config = without_code(transformers.AutoConfig.from_pretrained(place, **options))
            own = transformers.AutoTokenizer.from_pretrained(place, **options)
            if not hasattr(own, "backend_tokenizer") or len(own) <= len(own.all_special_ids):
                raise ValueError("it has no tokenizer that the library `tokenizers` can run")
            if own.pad_token is None:  # as a language model has none
                own.pad_token = own.eos_token or own.unk_token
            config.update({"pad_token_id": int(own.pad_token_id), "use_cache": False})
            limit = min(own.model_max_length, _positions(config))
            own.model_max_length = length = max_length or min(limit, _USUAL_LENGTH)
            own.padding_side = "right"
            own.save_pretrained(folder)
            settings = json.loads(Path(folder, "tokenizer_config.json").read_text("utf-8"))
        settings.pop("auto_map", None)
        if length > _positions(config):
            raise ConfigError(f"data.max_length: {name} takes at most {_positions(config)} tokens")
        backend = own.backend_tokenizer
        backend.no_padding()
        backend.enable_truncation(length, direction=own.truncation_side)
        has_types = "token_type_ids" in own.model_input_names
        tokenizer = Tokenizer(backend.to_str(), length, own.pad_token_id, has_types)
        architecture = json.loads(config.to_json_string(use_diff=False))
        architecture.pop("_name_or_path", None)
        return cls(str(name), commit, architecture, tokenizer, settings)

    def vocabulary(self) -> Any:
        return json.loads(self.tokenizer.definition)["model"]

    def size(self) -> tuple[int, int]:
        """The model's width, and its number of layers."""
        config = self.config()
        return config.hidden_size, config.num_hidden_layers

    def last_layer(self) -> str:
        with loading_from(self.name, _WHAT), torch.device("meta"):
            return last_layer(bare_network(self.config()))[0]

    def config(self, outputs: Sequence[Any] | None = None) -> Any:
        config = without_code(transformers.AutoConfig.for_model(**self.architecture))
        if outputs is not None:
            config.id2label = dict(enumerate(map(str, outputs)))
            config.label2id = {label: number for number, label in config.id2label.items()}
        return config


def _positions(config: Any) -> int:
    """RoBERTa and its kin have 514 for 512 tokens, as they count from the id of padding."""
    count = getattr(config, "max_position_embeddings", None) or 0
    return 1 << 30 if count <= 0 else count - 2 if count % 16 == 2 else count


class SeenTokens(nn.Embedding):
    """An embedding of which only the training texts' tokens learn, as no other has a gradient.

    So the backward pass, the optimiser and checkpoints are spared most of the largest matrix.
    """

    slots: Tensor

    def __init__(self, table: nn.Embedding, seen: Sequence[int]) -> None:
        count, width = table.weight.shape
        super().__init__(count, width, _weight=table.weight.detach(), _freeze=True)
        self.padding_idx = table.padding_idx
        tokens = torch.tensor([token for token in seen if token != table.padding_idx]).long()
        self.seen = nn.Parameter(self.weight[tokens])
        slots = torch.full((len(self.weight),), -1).index_put((tokens,), torch.arange(len(tokens)))
        self.register_buffer("slots", slots)

    def forward(self, input: Tensor) -> Tensor:
        slots = self.slots[input]
        learned = F.embedding(slots.clamp(min=0), self.seen)
        return torch.where(slots[..., None] >= 0, learned, F.embedding(input, self.weight))


class TextClassifier(nn.Module):
    def __init__(self, network: Any, packing: Packing | None, lora_scale: float) -> None:
        super().__init__()
        self.network = network
        self.packing = packing
        self.lora_scale = lora_scale

    def forward(self, inputs: Inputs, layout: Layout | None = None) -> Tensor:
        """From a tokenizer's padded tensors, (texts, outputs)."""
        with ExitStack() as stack:
            if self.packing and layout and (self.training or not self._is_watched()):
                stack.enter_context(self.packing.applied(self.network, inputs, layout))
            if layout and layout.places.is_cpu:  # an export has none, and keeps torch's operators
                stack.enter_context(CpuKernels())
            logits: Tensor = self.network(**inputs).logits
        return logits

    def extract_features(self, inputs: Inputs, layout: Layout | None = None) -> Tensor:
        """What the last layer makes a text's outputs from."""
        seen: list[Tensor] = []
        with last_layer(self.network)[1].register_forward_pre_hook(lambda _, x: seen.append(x[0])):
            self(inputs, layout)
        if seen[0].ndim == 2:
            return seen[0]
        # A decoder's head sees every token, and takes the last that is not padding.
        ids = inputs["input_ids"]
        counted = torch.arange(ids.shape[1], device=ids.device)
        last = (counted * (ids != self.network.config.pad_token_id)).argmax(1)
        return seen[0][torch.arange(len(ids), device=ids.device), last]

    def _is_watched(self) -> bool:
        """Whoever extracts a layer's output expects a row for each text."""
        return any(module._forward_hooks for module in self.network.modules())

    def plain_weights(self, weights: Mapping[str, Tensor], lora_scale: float) -> State:
        """Those of a run of this architecture, under transformers' keys, with all merged in."""
        plain = {
            k.removeprefix("network.").replace(".base_layer", ""): v for k, v in weights.items()
        }
        for layer in _layers_with(plain, "slots"):
            slots, seen = plain.pop(f"{layer}.slots"), plain.pop(f"{layer}.seen")
            table = plain[f"{layer}.weight"] = plain[f"{layer}.weight"].clone()
            table[slots >= 0] = seen
        for layer in _layers_with(plain, _ADAPTER.format("A")):
            down, up = (plain.pop(f"{layer}.{_ADAPTER.format(side)}") for side in "AB")
            module = self.network.get_submodule(layer)
            is_transposed = isinstance(getattr(module, "base_layer", module), Conv1D)
            change = (up @ down * lora_scale).T if is_transposed else up @ down * lora_scale
            plain[f"{layer}.weight"] = plain[f"{layer}.weight"] + change
        return plain

    def own_weights(self, plain: Mapping[str, Tensor]) -> State:
        """The other way round. Adapters stay as they start, and so change nothing."""
        own = self.network.state_dict()
        names = {key: key.replace(".base_layer", "") for key in own}
        for key in own.keys() & {key for key, name in names.items() if name in plain}:
            own[key] = plain[names[key]]
        for layer in _layers_with(own, "slots"):
            own[f"{layer}.seen"] = own[f"{layer}.weight"][own[f"{layer}.slots"].cpu() >= 0]
        return {f"network.{key}": value for key, value in own.items()}


def _layers_with(weights: Mapping[str, Tensor], name: str) -> list[str]:
    return [key.removesuffix(f".{name}") for key in weights if key.endswith(f".{name}")]


def last_layer(network: Any) -> tuple[str, nn.Linear]:
    return [(name, each) for name, each in network.named_modules() if isinstance(each, nn.Linear)][
        -1
    ]


def bare_network(config: Any) -> Any:
    """With random weights."""
    return Classifiers.from_config(config, trust_remote_code=False, dtype=torch.float32)


def text_classifier(
    *,
    name: str | Path,
    checkpoint: Checkpoint,
    outputs: Sequence[Any],
    seen_tokens: Sequence[int],
    lora: Lora | None,
    saved: Mapping[str, Any] | None,
) -> TextClassifier:
    """For a run that was `saved`, this reads nothing: the weights follow."""
    if saved is not None:
        network, packing = bare_network(checkpoint.config(outputs)), saved["packing"]
        packing = packing and Packing(*packing)
    else:
        network = _pretrained(name, checkpoint, outputs)
        if (packing := observed_packing(network, checkpoint.tokenizer)) is None:
            log.info("Batches are padded, as this model gives other outputs for packed texts.")
    if lora:
        _add_adapters(network, lora)
    elif type(table := network.get_input_embeddings()) is nn.Embedding:
        holders = [p for _, p in network.named_parameters(remove_duplicate=False)]
        if sum(each is table.weight for each in holders) == 1:
            network.set_input_embeddings(SeenTokens(table, seen_tokens))
    return TextClassifier(network, packing, lora.scale if lora else 0.0)


def _pretrained(name: str | Path, checkpoint: Checkpoint, outputs: Sequence[Any]) -> Any:
    place = name.partition("@")[0] if isinstance(name, str) else name
    with loading_from(name, _WHAT):
        config = checkpoint.config(outputs)
        network, fresh = load_pretrained(Classifiers, place, config, revision=checkpoint.commit)
    if lost := [key for key in fresh if _is_in_body(network, key)]:
        raise ConfigError(f"model: {name} has no weights that fit {lost[0]}, which it needs")
    title, layer = last_layer(network)
    if f"{title}.weight" not in fresh and len(outputs) > 1:
        # It was trained for as many classes, which need not be these, nor in this order.
        labels = checkpoint.config().id2label
        places = places_among(outputs, [labels[number] for number in sorted(labels)])
        for parameter in layer.parameters():
            parameter.data = parameter.data[places]
        if min(places) < 0:
            layer.reset_parameters()
            fresh.append(f"{title}.weight")
    layers = dict.fromkeys(key.rpartition(".")[0] for key in fresh)
    log.info("Starting from %s. These start afresh: %s.", name, ", ".join(layers) or "none")
    return network


def _is_in_body(network: Any, key: str) -> bool:
    """As against the head, of which a pooler is a part."""
    prefix = network.base_model_prefix
    return key.startswith(f"{prefix}.") and not key.startswith(f"{prefix}.pooler")


def _add_adapters(network: Any, lora: Lora) -> None:
    with needs_extra("text", "lora"):
        import peft
    layers = {
        name: module
        for name, module in network.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and _is_in_body(network, name)
    }
    for end in lora.targets or ():
        if not any(f".{name}".endswith(f".{end}") for name in layers):
            known = dict.fromkeys(name.rpartition(".")[2] for name in layers)
            raise ConfigError(f"lora.targets: {unknown('layer', end, known)}")
    usual = [name for name in layers if re.search("attn|attention", name, re.IGNORECASE)]
    ends = tuple(f".{end}" for end in lora.targets or usual or layers)
    settings = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.scale * lora.rank,
        lora_dropout=lora.dropout,
        target_modules=[name for name in layers if f".{name}".endswith(ends)],
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in layers.values()),
    )
    peft.inject_adapter_in_model(settings, network)
    for key, parameter in network.named_parameters():
        if not _is_in_body(network, key):
            parameter.requires_grad_()

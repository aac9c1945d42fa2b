"""Lays the texts of a batch end to end in a few rows, so that no work is spent on padding.

Each text attends only to itself and has positions of its own, so the model's outputs and gradients
are those of the padded batch.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.family.data import Index
from stoker.family.training import Deferred
from stoker.tasks.text.texts import Tokenizer, Tokens

_TOLERANCE = (
    1e-4  # of the largest value. Rounding stays far below it, and a wrong layout far above.
)

Inputs = dict[str, Tensor]


class Layout(NamedTuple):
    """Between the padded batch and the packed one. Each holds places in the other, flattened."""

    sources: Tensor  # (rows, width), with -1 where a row is left empty
    places: Tensor  # (texts, longest), with 0 for padding


def rows_for(lengths: list[int], widest: int) -> list[list[int]]:
    """The texts of each row. Attention costs a row's width for each token, so the rows are about
    as wide as the longest text. No row is wider than `widest`."""
    total, longest = sum(lengths), max(lengths)
    count = total // longest
    if total > count * widest:
        count += 1
    width = max(-(-total // count), longest)
    while len(rows := _filled(lengths, width)) > count and width < widest:
        width = min(width + 1 + width // 64, widest)
    widths = [sum(lengths[text] for text in row) for row in rows]
    is_less = len(rows) * max(widths) < len(lengths) * longest
    return rows if is_less else [[text] for text in range(len(lengths))]


def _filled(lengths: list[int], width: int) -> list[list[int]]:
    """Each row gets the longest text that is left, and then those that fill it best."""
    left, rows = sorted(range(len(lengths)), key=lambda text: -lengths[text]), []
    while left:
        sums = [1 << lengths[left[0]]]  # bit n: some of the texts so far have n tokens in all
        while len(sums) < len(left) and not sums[-1] >> width:
            sums.append((sums[-1] | sums[-1] << lengths[left[len(sums)]]) % (2 << width))
        wanted, row = sums[-1].bit_length() - 1, list[int]()
        for place in range(len(sums) - 1, -1, -1):
            if not (place and sums[place - 1] >> wanted & 1):
                row.insert(0, left.pop(place))
                wanted -= lengths[row[0]]
        rows.append(row)
    return rows


def layout_of(lengths: Index, widest: int) -> Layout:
    return _layout(rows_for(lengths.tolist(), widest), lengths)


def _layout(rows: list[list[int]], lengths: Index) -> Layout:
    count, width = len(rows), max(lengths[row].sum() for row in rows)
    starts = np.empty_like(lengths)
    for number, row in enumerate(rows):
        starts[row] = number * width + np.cumsum(lengths[row]) - lengths[row]
    columns = np.arange(lengths.max())
    is_token = columns < lengths[:, None]
    places = (starts[:, None] + columns) * is_token
    sources = np.full(count * width, -1)
    sources[places[is_token]] = np.flatnonzero(is_token)
    return Layout(torch.from_numpy(sources).view(count, width), torch.from_numpy(places))


@dataclass(frozen=True)
class TokenDataset:
    """Its batches are (inputs, layout, target), where the inputs are padded on the right."""

    tokens: Tokens
    index: Index
    targets: NDArray[Any] | None
    tokenizer: Tokenizer

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, position: int) -> Deferred:
        return Deferred(self.batch, position)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.tokens)

    def batch(self, positions: Index) -> tuple[Any, ...]:
        lengths = self.tokens.lengths[self.index[positions]]
        inputs = {name: torch.from_numpy(each) for name, each in self.padded(positions).items()}
        batch = inputs, layout_of(lengths, self.tokenizer.max_length)
        return (
            batch if self.targets is None else (*batch, torch.from_numpy(self.targets[positions]))
        )

    def padded(self, positions: Index) -> dict[str, Index]:
        tokens, texts = self.tokens, self.index[positions]
        is_token = np.arange(tokens.lengths[texts].max()) < tokens.lengths[texts, None]
        ids = np.full(is_token.shape, self.tokenizer.pad_id, np.int64)
        types, places = np.zeros_like(ids), tokens.places(texts)
        ids[is_token], types[is_token] = tokens.ids[places], tokens.types[places]
        inputs = {"input_ids": ids, "attention_mask": is_token.astype(np.int64)}
        return inputs | ({"token_type_ids": types} if self.tokenizer.has_types else {})


class Packing(NamedTuple):
    """What a model works out for itself from a padded batch, and must be told of a packed one."""

    is_causal: bool
    counts_from: int | None
    """RoBERTa and its kin number tokens from the id of padding, and skip any that is padding."""

    def inputs(self, padded: Mapping[str, Tensor], sources: Tensor, dtype: torch.dtype) -> Inputs:
        ids = padded["input_ids"]
        positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        if self.counts_from is not None:
            counts = ids != self.counts_from
            positions = counts.cumsum(1) * counts + self.counts_from
        texts = sources // ids.shape[1]  # -1 where there is none, so those attend to one another
        attends = texts[:, None, :, None] == texts[:, None, None, :]  # (rows, 1, width, width)
        attends = attends.tril() if self.is_causal else attends
        mask = torch.zeros_like(attends, dtype=dtype).masked_fill_(~attends, torch.finfo(dtype).min)
        fields = {**padded, "position_ids": positions}
        return {k: v.flatten()[sources] for k, v in fields.items()} | {"attention_mask": mask}

    @contextmanager
    def applied(self, network: Any, padded: Mapping[str, Tensor], layout: Layout) -> Iterator[None]:
        """Meanwhile the network's body works on packed rows. Its head still sees padded ones."""
        packed = self.inputs(padded, layout.sources, network.dtype)

        def pack(_: Any, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
            return (), named | packed

        def unpack(_: Any, given: Any, output: Any) -> None:
            states = output.last_hidden_state.flatten(0, 1).index_select(0, layout.places.flatten())
            output.last_hidden_state = states.unflatten(0, layout.places.shape)

        with (
            network.base_model.register_forward_pre_hook(pack, with_kwargs=True),
            _body(network).register_forward_hook(unpack),
        ):
            yield


def _body(network: Any) -> Any:
    """All that comes before any pooling."""
    return getattr(network.base_model, "encoder", network.base_model)


def observed_packing(network: Any, tokenizer: Tokenizer) -> Packing | None:
    """The one under which this network gives what it gives for each text alone, if any does."""
    pad_ids = {tokenizer.pad_id, getattr(network.config, "pad_token_id", tokenizer.pad_id)}
    candidates = [Packing(*each) for each in product((False, True), (None, *pad_ids))]
    was_training = network.training
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            network.eval()
            # The second trial is of the greatest length, where a sliding window would show.
            for lengths in ([4, 2, 2], [tokenizer.max_length - 5, 3, 2]):
                candidates = _agreeing(candidates, network, tokenizer, np.array(lengths))
    finally:
        network.train(was_training)
    return next(iter(candidates), None)


def _agreeing(
    candidates: list[Packing], network: Any, tokenizer: Tokenizer, lengths: Index
) -> list[Packing]:
    ids = np.random.default_rng(0).integers(network.config.vocab_size, size=lengths.sum())
    types = np.arange(len(ids)) % min(getattr(network.config, "type_vocab_size", 1) or 1, 2)
    tokens = Tokens(ids, types, np.cumsum(lengths) - lengths, lengths, lengths < 0)
    texts = np.arange(len(lengths))
    data = TokenDataset(tokens, texts, None, tokenizer)
    padded = data.batch(texts)[0]
    layout = _layout([texts.tolist()], lengths)  # all in one row
    expected, agreeing = list[Tensor](), []
    for packing in candidates:
        try:
            with packing.applied(network, padded, layout):
                found = _observe(network, padded)
            if not expected:
                alone = [_observe(network, data.batch(texts[[text]])[0]) for text in texts]
                expected = [torch.cat(each) for each in zip(*alone, strict=True)]
        except Exception:  # it takes no such mask or positions, and each says so in its own way
            continue
        pairs = zip(found, expected, strict=True)
        if all((a - b).abs().max() <= _TOLERANCE * b.abs().max() for a, b in pairs):
            agreeing.append(packing)
    return agreeing


def _observe(network: Any, padded: Inputs) -> tuple[Tensor, Tensor]:
    """The logits, and the last state of every token."""
    seen: list[Tensor] = []
    with _body(network).register_forward_hook(lambda _, given, output: seen.append(output[0])):
        logits = network(**padded).logits
    return logits, seen[0][padded["attention_mask"].bool()]

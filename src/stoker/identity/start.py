"""The numbers that a run starts from, and whether others are merely a new random draw of them.

A finished run stands only for the very same start. But a script with no seed builds other weights
each time, and must still find its unfinished run, which a script that loads other weights must not.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from stoker.identity.fingerprint import fingerprint
from stoker.io.files import digest_text
from stoker.state.attributes import digest
from stoker.state.reach import Reach, is_dense
from stoker.state.snapshot import generator_state
from stoker.state.weights import Weights

BUILT = "what is built"

_SIGNS = 64
_FEWEST = 16  # values, below which their spread says nothing
_SAMPLE = 1 << 16
_DEVIATIONS = 8  # wide, as a model has many tensors and not all are normal
_TYPED_SEEDS = 1 << 32  # torch's own choice has 53 bits or more
_MOST_CONSTANT_BYTES = 16 << 20
_TORCHS_NAMES = re.compile(r"(\w+_proj_)?(weight|bias)(_orig|_(ih|hh|hr)\w*)?")

Origin = Literal["drawn", "loaded", "unknown"]


class Chance(NamedTuple):
    """torch's generator, as the user's script left it."""

    seed: int
    state: str

    @classmethod
    def now(cls) -> Self:
        return cls(torch.initial_seed(), digest(torch.get_rng_state()))


class Summary(NamedTuple):
    digest: str
    size: int
    mean: float
    spread: float
    signs: str
    """Which of the first values lie above the mean."""
    writes: int
    """How often it has been changed in place: once by most initialisers, and again by a load."""


@dataclass(frozen=True)
class Start:
    outlines: Mapping[str, str]
    """Digests without the numbers: of each live object, by its key, and of what was `BUILT`."""
    summaries: Mapping[str, Summary]
    generators: str
    chance: Chance
    weights: frozenset[str]
    """The paths in the model's state_dict."""
    fixed: frozenset[str]
    """Those that cannot be shown to be a random draw."""
    was_loaded: bool
    live_model: nn.Module | None
    doubt: str | None

    @classmethod
    def of(
        cls,
        model: nn.Module,
        reach: Reach,
        outlines: Mapping[str, str],
        chance: Chance,
        doubt: str | None,
        *,
        is_live: bool,
    ) -> Self:
        values, own = values_in(reach), set(map(id, model.state_dict(keep_vars=True).values()))
        weights = frozenset(path for path, value in values.items() if id(value) in own)
        summaries = {path: _summary(value) for path, value in values.items()}
        drawable = weights | constants_in(reach, model).keys()
        origins = {id(tensor): origin for tensor, origin in _origins(model)}
        fixed = frozenset(
            path
            for path, value in values.items()
            if path not in drawable
            or origins.get(id(value), "drawn") != "drawn"
            or not _may_be_drawn(value, summaries[path])
        )
        generators = digest_text(repr(list(map(generator_state, reach.generators.values()))))
        live_model = model if is_live else None
        return cls(
            outlines,
            summaries,
            generators,
            chance,
            weights,
            fixed,
            "loaded" in origins.values(),
            live_model,
            doubt,
        )

    @property
    def is_live(self) -> bool:
        return self.live_model is not None

    @cached_property
    def digest(self) -> str:
        numbers = [summary.digest for summary in self.summaries.values()]
        return digest_text(repr([self.outlines.get(BUILT), numbers, self.generators]))

    @cached_property
    def weights_digest(self) -> str:
        return digest_text(repr(sorted(self.summaries[path].digest for path in self.weights)))

    def is_known_to(self, record: Mapping[str, Any]) -> bool:
        """Of a record with no `start`: whether it began with these weights, or left them."""
        known = record.get("live_weights")
        if self.live_model is None or not known:
            return True
        return fingerprint(Weights(self.live_model).state_dict()).digest in known.values()

    def to_json(self) -> dict[str, Any]:
        summaries = {path: list(summary) for path, summary in self.summaries.items()}
        return {"outlines": self.outlines, "summaries": summaries, "chance": list(self.chance)}

    def changed(self, earlier: Mapping[str, Any]) -> list[str]:
        before = earlier["summaries"]
        return [
            k for k, now in self.summaries.items() if k not in before or before[k][0] != now.digest
        ]

    def not_redrawn(self, earlier: Mapping[str, Any], *, moved: bool) -> list[str]:
        """What differs by more than chance. A run that has `moved` may round otherwise."""
        seed, state = earlier["chance"]
        # The same draws as before, or a seed that someone chose: either way, no accident.
        is_seeded = state == self.chance.state or seed != self.chance.seed < _TYPED_SEEDS
        found = []
        for path in self.changed(earlier):
            now = self.summaries[path]
            then = Summary(*earlier["summaries"].get(path, now._replace(size=-1)))
            is_drawn = not is_seeded and path not in self.fixed and _is_another_draw(now, then)
            if not (is_drawn or (moved and _is_rounded_otherwise(now, then))):
                found.append(path)
        return found


def digest_weights(model: nn.Module) -> str:
    """As `Start.weights_digest` would be now."""
    tensors = dict.fromkeys(filter(is_dense, model.state_dict(keep_vars=True).values()))
    return digest_text(repr(sorted(map(digest, tensors))))


def values_in(reach: Reach) -> dict[str, Any]:
    arrays = {path: each for path, each in reach.arrays.items() if each.dtype.kind in "biufc"}
    return {path: each for path, each in reach.tensors.items() if is_dense(each)} | arrays


def constants_in(reach: Reach, model: nn.Module) -> dict[str, Any]:
    """What lies outside the state_dict and may be random, as far as a checkpoint has room."""
    weights, room, found = (
        set(map(id, model.state_dict(keep_vars=True).values())),
        _MOST_CONSTANT_BYTES,
        {},
    )
    for path, value in values_in(reach).items():
        if id(value) not in weights and math.prod(value.shape) > 1 and value.nbytes <= room:
            found[path], room = value, room - value.nbytes
    return found


def _summary(value: Any) -> Summary:
    flat = value.detach().reshape(-1) if isinstance(value, Tensor) else value.reshape(-1)
    some = flat[:: len(flat) // _SAMPLE + 1]
    some = some.real.cpu().double().numpy() if isinstance(some, Tensor) else some.real.astype(float)
    some = np.nan_to_num(some, posinf=0, neginf=0) if len(some) else np.zeros(1)
    mean = float(some.mean())
    signs = "".join(np.where(some[:_SIGNS] > mean, "+", "-"))
    writes = value._version if isinstance(value, Tensor) and not value.is_inference() else 0
    return Summary(digest(value), len(some), mean, float(some.std()), signs, writes)


def _may_be_drawn(value: Any, summary: Summary) -> bool:
    """Not if all are equal, nor if there are so few that someone may have typed them."""
    if summary.size == 1:
        return isinstance(value, nn.Parameter) and summary.writes > 0
    if not summary.spread:
        return False
    return summary.size >= _FEWEST or not _is_typed(value)


def _origins(model: nn.Module) -> Iterator[tuple[Tensor, Origin]]:
    """A layer that does not show its own origin is judged by the nearest that do."""
    layers: dict[tuple[str, ...], dict[str, Tensor]] = defaultdict(dict)
    for path, tensor in model.named_parameters():
        # What a parametrization holds belongs to the layer that it is on.
        own, _, inner = f".{path}".partition(".parametrizations.")
        *steps, name = own.split(".") + ([inner] if inner else [])
        if is_dense(tensor) and tensor.numel():
            layers[tuple(steps)][name] = tensor
    around: dict[tuple[str, ...], set[Origin]] = defaultdict(set)
    shown = {place: _origin(tensors) for place, tensors in layers.items()}
    for place, origin in shown.items():
        for depth in range(len(place) if origin != "unknown" else 0):
            around[place[: depth + 1]].add(origin)
    for place, origin in shown.items():
        nearby = (around[place[:depth]] for depth in range(len(place), 0, -1))
        if origin == "unknown" and (found := next(filter(None, nearby), None)):
            origin = "loaded" if "loaded" in found else "drawn"
        yield from ((tensor, origin) for tensor in layers[place].values())


def _origin(layer: Mapping[str, Tensor]) -> Origin:
    """An initialiser leaves a bias or a scale alone, or makes it constant. A load writes all."""
    writes = {name: 0 if each.is_inference() else each._version for name, each in layer.items()}
    rewritten = [name for name in layer if writes[name] > 1 and layer[name].ndim == 1]
    learned = [name for name in rewritten if len(layer[name]) > 1 and not _is_constant(layer[name])]
    if any("bias" in name for name in learned):
        return "loaded"
    # torch's constructors write their own once. Another, written once, may have been loaded.
    if any(writes[name] <= bool(_TORCHS_NAMES.fullmatch(name)) for name in layer):
        return "drawn"
    if any(_is_constant(each) for each in layer.values()):
        return "drawn"
    return "loaded" if learned else "unknown"


def _is_constant(tensor: Tensor) -> bool:
    flat = tensor.detach().reshape(-1)
    some = flat[:: len(flat) // _SAMPLE + 1].abs().cpu()
    if some.max() <= 1e-4:
        return True
    return bool((some == some[0]).all()) and (len(some) > 1 or _is_typed(some))


def _is_typed(values: Any) -> bool:
    first = map(abs, values.reshape(-1)[:_FEWEST].tolist())
    return all(math.isclose(each, float(f"{each:.3g}"), rel_tol=1e-7) for each in first)


def _is_another_draw(now: Summary, then: Summary) -> bool:
    if (now.size, now.writes) != (then.size, then.writes):
        return False
    if now.size < _FEWEST:
        return now.size == 1 or then.spread > 0
    error = _DEVIATIONS / math.sqrt(now.size)
    alike = sum(one == other for one, other in zip(now.signs, then.signs, strict=True))
    is_even = _SIGNS // 4 < now.signs.count("+") < 3 * _SIGNS // 4
    return (
        then.spread > 0
        and abs(now.mean - then.mean) <= 1.5 * error * max(now.spread, then.spread)
        and abs(math.log(now.spread / then.spread)) <= error
        and not (is_even and alike >= 7 * _SIGNS // 8)  # as a fine-tuned copy would be
    )


def _is_rounded_otherwise(now: Summary, then: Summary) -> bool:
    error = max(abs(now.mean - then.mean), abs(now.spread - then.spread))
    return now.signs == then.signs and error <= 1e-6 * (now.spread + abs(now.mean))

"""Which parts of the model train, and which stay in eval mode."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from stoker.config.durations import Timeline
from stoker.config.problems import suggestion
from stoker.config.schema import Freeze
from stoker.errors import ConfigError
from stoker.state.weights import Weights


def select(names: Iterable[str], patterns: Sequence[str], setting: str) -> list[str]:
    """Shell-style patterns, applied in order. `!` takes matches back; `fc` means `fc.*` too."""
    names = list(names)
    chosen = set(names) if patterns and patterns[0].startswith("!") else set()
    for pattern in patterns:
        glob = pattern.removeprefix("!")
        matches = {n for n in names if fnmatchcase(n, glob) or fnmatchcase(n, f"{glob}.*")}
        if not matches:
            raise ConfigError(
                f"{setting}: no parameter matches {glob!r}. {suggestion(glob, names)}"
            )
        chosen = chosen - matches if pattern.startswith("!") else chosen | matches
    return [name for name in names if name in chosen]


class Freezer:
    """All is in train mode, but for what `freeze` names and what the user has put in eval mode."""

    def __init__(self, model: nn.Module, spec: Freeze | None, timeline: Timeline) -> None:
        self._model = model
        parameters = Weights(model).parameters()
        names = select(parameters, spec.params, "freeze.params") if spec else []
        named = {parameters[name] for name in names}
        self._frozen = [parameters[name] for name in names if parameters[name].requires_grad]
        self.thaws_at = timeline.steps(spec.until) if spec and spec.until else None
        if spec and len(self._frozen) == sum(p.requires_grad for p in parameters.values()):
            raise ConfigError("freeze.params leaves no parameter to train")
        parts = model.modules() if named else ()
        self._named = [part for part in parts if not named.isdisjoint(part.parameters())]
        self._came_in_eval_mode = not model.training
        self.resting = parts_in_eval_mode(model)

    def start(self, step: int) -> None:
        self._model.train()
        self._rest()
        self.apply(step)

    def apply(self, step: int) -> None:
        thawed = self.thaws_at is not None and step >= self.thaws_at
        waking = [part for part in self._named if thawed and not _has_gradients(part)]
        for parameter in self._frozen:
            parameter.requires_grad_(thawed)
        for part in waking:
            part.train()
        if waking:
            self._rest()
        self.hold()

    def hold(self) -> None:
        """A part that is frozen as a whole is in eval mode, so its statistics stand still."""
        parts = [part for part in self._named if part.training and not _has_gradients(part)]
        for part in parts:
            part.eval()
        _pass_gradients_through(parts)

    def drifting(self) -> list[str]:
        """The normalisation layers that get no gradient, and yet update their statistics."""
        frozen = [
            f"{name}."
            for name, part in self._model.named_modules()
            if list(part.parameters()) and not _has_gradients(part)
        ]
        return [
            name
            for name, part in self._model.named_modules()
            if isinstance(part, _NormBase) and part.training and part.track_running_stats
            if f"{name}.".startswith(tuple(frozen))
        ]

    def release(self) -> None:
        for parameter in self._frozen:
            parameter.requires_grad_(True)

    def state_dict(self) -> list[str]:
        return self.resting

    def load_state_dict(self, resting: list[str] | None) -> None:
        """A model that a run has left in eval mode no longer shows which parts were meant to be.

        None stands for the rule of checkpoints that have no such list: all without gradients.
        """
        if resting is None:
            self.release()
            parts = self._model.named_modules()
            frozen = (
                n for n, part in parts if list(part.parameters()) and not _has_gradients(part)
            )
            inside = (self._model.get_submodule(name).named_modules(prefix=name) for name in frozen)
            self.resting = [name for names in inside for name, _ in names]
        elif self._came_in_eval_mode:
            self.resting = resting

    def _rest(self) -> None:
        names = set(self.resting)
        parts = [part for name, part in self._model.named_modules() if name in names]
        for part in parts:
            part.training = False
        _pass_gradients_through(parts)


def parts_in_eval_mode(model: nn.Module) -> list[str]:
    """Those that the user has put there alone. A whole model in eval mode is one after use.

    `from_pretrained` hands over a model in eval mode, which says nothing of one that is to learn.
    """
    if not model.training:
        return []
    parts = dict(model.named_modules())
    loaded = [
        f"{name}."
        for name, part in parts.items()
        if not part.training and hasattr(type(part), "from_pretrained") and _has_gradients(part)
    ]
    return [
        n for n, part in parts.items() if not (part.training or f"{n}.".startswith(tuple(loaded)))
    ]


@contextmanager
def modes_kept(model: nn.Module) -> Iterator[None]:
    modes = [(part, part.training) for part in model.modules()]
    try:
        yield
    finally:
        set_modes(modes)


def set_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    modes[0][0].train(modes[0][1])  # a module may override this to do more than set its flag
    for part, training in modes:
        if part.training != training:
            part.training = training


def _has_gradients(part: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in part.parameters())


def _pass_gradients_through(parts: list[nn.Module]) -> None:
    for part in parts:
        if isinstance(part, nn.RNNBase) and not part.dropout:
            part.train()  # which changes nothing, but cuDNN has no backward pass in eval mode

"""How the outside sees a run: callbacks, and the events that they get."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any

from torch import Tensor, nn

from stoker.engine.logged import Logged, as_histogram, as_number, as_png
from stoker.state.tree import Stateful
from stoker.state.weights import Weights

NO_METRICS: Mapping[str, float] = MappingProxyType({})


@dataclass(frozen=True)
class Event:
    step: int
    """Steps completed."""
    total_steps: int
    epoch: float
    """Epochs completed."""
    model: nn.Module
    """What a callback does to it is trained on, scored and saved."""
    stop: Callable[[], None]
    """Call this to have the run evaluated once more and finished."""
    directory: Path | None = None
    split: str | None = None
    metrics: Mapping[str, float] = field(default_factory=lambda: NO_METRICS)
    system: Mapping[str, float] = field(default_factory=lambda: NO_METRICS)
    checkpoint: Path | None = None
    _logged: Logged = field(default_factory=Logged, repr=False, compare=False)

    def __post_init__(self) -> None:
        if isinstance(self.metrics, dict):  # they may be the run's own record
            object.__setattr__(self, "metrics", MappingProxyType(self.metrics))

    def log(self, name: str, value: Any) -> None:
        """Adds a number to the metric log."""
        self._logged.add("metrics", name, as_number(name, value))

    def log_histogram(self, name: str, values: Any) -> None:
        self._logged.add("media", name, (".json", as_histogram(name, values)))

    def log_text(self, name: str, text: str) -> None:
        self._logged.add("media", name, (".txt", str(text).encode(errors="backslashreplace")))

    def log_image(self, name: str, image: Any) -> None:
        """Takes floats in 0..1 or integers in 0..255, a PIL image or a matplotlib figure."""
        self._logged.add("media", name, (".png", as_png(name, image)))

    def parameters(self) -> dict[str, Tensor]:
        """Copies, with which a callback can look at the weights and still only observe."""
        return {k: v.detach().clone() for k, v in Weights(self.model).parameters().items()}


class Callback:
    """Override any of these. With `state_dict` and `load_state_dict`, a callback is saved too.

    Callbacks run in the first process alone, which sends the others any weights and attributes that
    they change. One that only reads `event.parameters()` and logs is an observer, and adding it
    makes no new run. One that uses `event.model`, `event.stop` or torch is part of the run's
    identity.

    A resumed run drops what was logged after its checkpoint, and logs it again. So what `on_start`
    logs counts only at step 0, and `on_checkpoint` cannot log.
    """

    def on_start(self, event: Event) -> None:
        """Before the first step, and again on each resume."""

    def on_step(self, event: Event) -> None:
        """After each step. It has no metrics, which are still on the device."""

    def on_log(self, event: Event) -> None:
        """With the training metrics of the steps since the last log."""

    def on_eval(self, event: Event) -> None:
        """With the metrics of `event.split`."""

    def on_checkpoint(self, event: Event) -> None:
        """Once `event.checkpoint` is safely on disk. A large one may be some steps late."""

    def on_end(self, event: Event) -> None:
        """When the run has finished, with the chosen weights in the model."""

    def close(self) -> None:
        """Last of all, however the run ended: the place to release files and connections."""


HOOKS = ("on_start", "on_step", "on_log", "on_eval", "on_checkpoint", "on_end", "close")


class Callbacks:
    """Several callbacks. Any object with some of the hooks serves as one."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        self.hooks = {
            name: [getattr(each, name) for each in callbacks if implements(each, name)]
            for name in HOOKS
        }
        self._stateful: dict[str, Stateful] = {}
        for callback in callbacks:
            if isinstance(callback, Stateful):
                name = type(callback).__name__
                twins = sum(key.partition("#")[0] == name for key in self._stateful)
                self._stateful[f"{name}#{twins}"] = callback

    def state_dict(self) -> dict[str, Any]:
        return {name: callback.state_dict() for name, callback in self._stateful.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, callback in self._stateful.items():
            if name in state:  # callbacks may be added to a run that is under way
                callback.load_state_dict(state[name])


def implements(callback: Any, hook: str) -> bool:
    method = getattr(callback, hook, None)
    return method is not None and getattr(method, "__func__", None) is not getattr(Callback, hook)

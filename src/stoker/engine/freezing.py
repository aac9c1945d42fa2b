"""Which parts of the model train."""

from torch import nn

from stoker.config.durations import Timeline
from stoker.config.schema import Freeze
from stoker.engine.patterns import select
from stoker.errors import ConfigError
from stoker.state.weights import Weights


class Freezer:
    """A part whose parameters are all frozen stays in eval mode, so its statistics stand still."""

    def __init__(self, model: nn.Module, spec: Freeze | None, timeline: Timeline) -> None:
        self._model = model
        parameters = Weights(model).parameters()
        names = select(parameters, spec.params, "freeze.params") if spec else []
        self._frozen = [parameters[name] for name in names if parameters[name].requires_grad]
        self.thaws_at = timeline.steps(spec.until) if spec and spec.until else None
        self._resting: list[nn.Module] = []
        if spec and len(self._frozen) == sum(p.requires_grad for p in parameters.values()):
            raise ConfigError("freeze.params leaves no parameter to train")

    def apply(self, step: int) -> None:
        thawed = self.thaws_at is not None and step >= self.thaws_at
        for parameter in self._frozen:
            parameter.requires_grad_(thawed)
        self._resting = []
        for module in self._model.modules():
            trains = [parameter.requires_grad for parameter in module.parameters()]
            if trains and not any(trains):
                self._resting.append(module)
        self.train_mode()

    def train_mode(self) -> None:
        self._model.train()
        for module in self._resting:
            module.eval()
        for module in self._resting:
            if isinstance(module, nn.RNNBase) and not module.dropout:
                module.train()  # which changes nothing, but lets cuDNN pass gradients through

    def release(self) -> None:
        for parameter in self._frozen:
            parameter.requires_grad_(True)

"""A live module's weights do not identify its run, so the user is told when they are dropped."""

import logging
from typing import Any

from torch import nn

from stoker.config.schema import ExperimentConfig
from stoker.experiment.identity.fingerprint import fingerprint
from stoker.runs.folder import Record, RunFolder
from stoker.state.weights import Weights

log = logging.getLogger(__name__)


class LiveWeights:
    """A run records digests of the weights that it was given, and of those that it left."""

    def __init__(self, config: ExperimentConfig) -> None:
        model = config.model.type
        is_start = isinstance(model, nn.Module) and config.weights is None
        self._model = model if is_start else None
        self.given = self._digest()

    def left(self, record: Record) -> dict[str, Any]:
        """The record's entry, once training has ended or been stopped."""
        known = record.get("live_weights")
        return {"live_weights": known | {"end": self._digest()}} if known else {}

    def warn_if_unknown_to(self, folder: RunFolder, record: Record) -> None:
        known = record.get("live_weights")
        if self.given and known and self.given not in known.values():
            log.warning(
                "The model's weights are not those that %s began with, and the run's own replace "
                "them. If they are more than a new random start, train from them with "
                "fit(restart=True), or name their file as `weights`.",
                folder.path,
            )

    def _digest(self) -> str | None:
        return (
            None if self._model is None else fingerprint(Weights(self._model).state_dict()).digest
        )

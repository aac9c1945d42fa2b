"""How the step and the checkpoints of a sharded model differ from those of a whole one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stoker.data.batches import Batch
from stoker.distributed.sharding import Sharding
from stoker.engine.gradients import detached, dividing, divisor, gradients_of, run_backward
from stoker.engine.optim import Phase
from stoker.engine.step import Backend, Step
from stoker.engine.task import Loss
from stoker.errors import StorageError
from stoker.state.parts import own_rows, write_part
from stoker.state.store import CheckpointStore, Store
from stoker.state.tree import Elsewhere
from stoker.state.weights import Weights


@dataclass(eq=False)
class ShardedStep(Step):
    """FSDP2 adds up the gradients in the backward pass, so all make equally many passes."""

    sharding: Sharding = field(kw_only=True)

    def _find_gradients(
        self, phase: Phase, micro_batches: Sequence[Batch], number: int, backend: Backend
    ) -> list[Loss]:
        assert self.nominal_count is not None
        losses = []
        with self.sharding.finding_gradients():
            for place, (batch, counts) in enumerate(self.sharding.in_step(micro_batches)):
                self.seed_all(self.seed_of(phase, number, place))
                with self.kernels():
                    total, loss = self.sharding.call(self._total_and_loss, phase, batch)
                    start = self._start(total, counts / divisor(self.nominal_count))
                    with self.precision.exemptions():
                        run_backward(total, start, (), accumulate=True)
                losses += [loss] * counts
        own = sum(dividing(loss.count) for loss in losses)
        count = torch.as_tensor(own, device=self.precision.device).to(torch.float64, copy=True)
        self.world.add_up([count])
        if gradients := gradients_of(phase):
            torch._foreach_mul_(gradients, self.nominal_count / divisor(count))
        return losses

    def _total_and_loss(self, phase: Phase, batch: Batch) -> tuple[Tensor, Loss]:
        """FSDP2 watches all that has a gradient, so only the total keeps one."""
        loss = self._forward(phase, batch)
        return loss.total, detached(loss)


Change = Callable[[str, nn.Parameter, Tensor], Any]
"""Of a tensor's name in a checkpoint, the parameter that it is shaped like, and the tensor."""


class ShardedState:
    """Of a run's state, each process has its own rows of all that is shaped like a parameter."""

    def __init__(self, step: ShardedStep, *, has_folder: bool) -> None:
        self._sharding, self._world, self._has_folder = step.sharding, step.world, has_folder
        weights = Weights(step.model)
        self._parameters = weights.parameters(with_ties=True) | step.sharding.in_state
        self._first_names = {parameter: name for name, parameter in weights.parameters().items()}

    def save(self, store: Store, step: int, state: Any, best_step: int | None) -> Path | None:
        """In every process. The first commits, once all have written their parts."""
        if not self._has_folder:
            state = self._changed(
                state, lambda _, like, rows: self._sharding.whole(like, rows).cpu()
            )
            return store.save(step, state, best_step) if self._world.leads else None
        own: dict[str, Tensor] = {}

        def set_apart(name: str, parameter: Tensor, rows: Tensor) -> Elsewhere:
            own[name] = rows
            return Elsewhere(name)

        state, write = self._changed(state, set_apart), partial(self._write_parts, own)
        if not self._world.leads:
            write(None)
            return None
        assert isinstance(store, CheckpointStore)
        return store.save(step, state, best_step, write)

    def _write_parts(self, own: Mapping[str, Tensor], draft: Path | None) -> dict[str, str]:
        folder = self._world.from_leader(lambda: draft and draft.absolute())
        assert folder is not None
        outcome: dict[str, str] | str
        try:
            outcome = write_part(own, folder, self._world.rank)
        except OSError as error:
            outcome = f"process {self._world.rank} cannot write in {folder}: {error}"
        parts: dict[str, str] = {}
        for each in self._world.gather(outcome):
            if isinstance(each, str):
                raise StorageError(each)
            parts |= each
        return parts

    def opened(self, saved: Path | Mapping[str, Any]) -> dict[str, Any]:
        """This process's share of a checkpoint, however many processes wrote it."""
        share = self._world.rank, self._world.size
        if isinstance(saved, Path):
            state, is_cut = CheckpointStore(saved.parent).read_share(saved, *share)
            if is_cut:
                return dict(state)
            saved = state
        return self._changed(saved, lambda name, parameter, whole: own_rows([whole], *share))

    def _changed(self, state: Mapping[str, Any], change: Change) -> dict[str, Any]:
        def by_name(part: str, values: Mapping[str, Any]) -> dict[str, Any]:
            return {name: one(part, name, value) for name, value in values.items()}

        def one(part: str, name: str, value: Any) -> Any:
            parameter = self._parameters.get(name)
            if parameter is None or not isinstance(value, Tensor) or not value.ndim:
                return value  # such as a buffer, or a count of steps
            return change(f"{part}/{self._first_names[parameter]}", parameter, value)

        def of_optimizer(part: str, saved: Mapping[str, Any]) -> Any:
            (_, sizes, names), moments = saved["layout"], saved["state"]
            if isinstance(moments, list):  # the fused optimiser's: by group, kind and parameter
                return [
                    {
                        kind: [
                            one(f"{part}/{kind}", name, value)
                            for name, value in zip(names[sum(sizes[:n]) :], column, strict=False)
                        ]
                        for kind, column in group.items()
                    }
                    for n, group in enumerate(moments)
                ]
            by_place = {
                place: {kind: one(f"{part}/{kind}", names[place], v) for kind, v in kinds.items()}
                for place, kinds in moments["state"].items()
            }
            return moments | {"state": by_place}

        changed = dict(state)
        for part, saved in state.items():
            if part in ("model", "ema"):
                changed[part] = by_name(part, saved)
            elif part == "best" and saved["weights"]:
                changed[part] = saved | {"weights": by_name(part, saved["weights"])}
            elif part.startswith("optimizer/"):
                changed[part] = saved | {"state": of_optimizer(part, saved)}
        return changed

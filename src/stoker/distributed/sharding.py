"""A model whose parameters are cut by rows among the processes, on FSDP2.

Between passes it is a plain model in which each parameter holds this process's rows. So the
optimiser, the average and the best weights work on shards without knowing of them. FSDP2's own
tensors and hooks are put into the model only while it computes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from stoker.distributed.world import LostProcess, World
from stoker.errors import ConfigError
from stoker.state.paging import Pager
from stoker.state.weights import Weights

T = TypeVar("T")

_HOOKS = ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks")
_HOOKS_OF_STATE = (
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
_LISTS_OF_WEIGHTS = ("_flat_weights", "_flat_weight_refs")
_OUTSIDE_ITS_BLOCK = (
    "fsdp: a parameter is used outside the `forward` of its block, where a process has only its "
    "own rows of it. Name blocks that keep to themselves, as in fsdp: [Block]."
)


class _Root(nn.Module):
    """Holds what is in no block, whole for as long as a task works, whichever parts that calls."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class _Hook(NamedTuple):
    table: Any
    key: int
    value: Any
    is_first: bool


class Sharding:
    def __init__(
        self, model: nn.Module, blocks: Sequence[nn.Module], device: torch.device, world: World
    ) -> None:
        self.world, self._model, self._blocks, self._device = world, model, blocks, device
        self._root: Any = _Root(model)
        self._modules = list(model.modules())
        self._places = [
            (module, name, parameter)
            for module in self._modules
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        ]
        self._shards: dict[nn.Parameter, Any] = {}
        """FSDP2's tensor for each parameter. The two share their memory."""
        self._lent: dict[Tensor, Tensor] = {}
        self._hooks: list[_Hook] = []
        self._watched: set[Tensor] = set()
        self._used: set[Tensor] = set()

    @contextmanager
    def applied(self, *, is_lent: bool) -> Iterator[None]:
        """A model that `is_lent` by the user is handed back whole, on the host."""
        if is_lent:
            self._lent = {parameter: parameter.data for parameter in self._model.parameters()}
        try:
            self._cut()
            yield
        finally:
            for parameter, whole in self._lent.items():
                parameter.grad, parameter.data = None, whole
            if is_lent:
                self._model.cpu()

    def _cut(self) -> None:
        from torch.distributed.device_mesh import DeviceMesh  # these take a second to import
        from torch.distributed.fsdp import fully_shard

        self._mesh = DeviceMesh.from_group(dist.group.WORLD, self._device.type)  # type: ignore[arg-type]
        with self._plain_afterwards(), self._taking_hooks():
            for number, block in enumerate([*self._blocks, self._root]):
                whole = {each for each in block.parameters() if type(each) is nn.Parameter}
                for parameter in whole:
                    parameter.data = parameter.data.contiguous()
                places = [each for each in self._places if each[2] in whole]
                block.register_forward_pre_hook(partial(self._enter, number, places))
                block.register_forward_hook(_without_views)
                unit: Any = fully_shard(block, mesh=self._mesh)
                # Gradients are summed, and the step divides them by the count of the whole update.
                unit.set_gradient_divide_factor(1.0)
                unit.set_force_sum_reduction_for_comms(True)
                unit.set_reduce_scatter_unused_params(True, recurse=False)
                for module, name, parameter in places:
                    self._shards[parameter] = getattr(module, name)
                    parameter.data = parameter.new_empty(0)
            with torch.no_grad():
                self._root(lambda: None)  # FSDP2 lays out its memory in its first pass
            self._root.reshard()
        with torch.no_grad():
            for parameter, shard in self._shards.items():
                parameter.data = shard.to_local()

    @contextmanager
    def _taking_hooks(self) -> Iterator[None]:
        """Notes the hooks that are added, and removes FSDP2's other traces from the model."""
        modules = self._modules
        looks = [(type(module), set(vars(module))) for module in modules]
        tables = [(kind, getattr(m, kind)) for m in modules for kind in _HOOKS + _HOOKS_OF_STATE]
        known = [set(table) for _, table in tables]
        yield
        for (kind, table), keys in zip(tables, known, strict=True):
            first = next(iter(table), None)
            for key in [key for key in table if key not in keys]:
                if kind in _HOOKS:
                    self._hooks.append(_Hook(table, key, table[key], key == first))
                else:
                    del table[key]
        for module, (own_class, attributes) in zip(modules, looks, strict=True):
            module.__class__ = own_class
            for added in vars(module).keys() - attributes:
                del vars(module)[added]

    @contextmanager
    def engaged(self) -> Iterator[None]:
        """The model can compute, through `call`, and its parameters have their whole shapes."""
        for module, name, parameter in self._places:
            self._shards[parameter].requires_grad_(parameter.requires_grad)
            module._parameters[name] = self._shards[parameter]
        for hook in self._hooks:
            hook.table[hook.key] = hook.value
            hook.table.move_to_end(hook.key, last=not hook.is_first)
        try:
            with self._plain_afterwards():
                yield
                self._root.reshard()  # which a pass without a backward one leaves undone
            self._check_nothing_is_kept()
        except RuntimeError as error:
            if "DTensor" in str(error):
                raise ConfigError(_OUTSIDE_ITS_BLOCK) from error
            if "gloo" in str(error) or isinstance(error, dist.DistError):
                lost = LostProcess(f"another process is gone: {error}")
                raise self.world.cause() or lost from None
            raise

    @contextmanager
    def _plain_afterwards(self) -> Iterator[None]:
        # A recurrent layer also lists its parameters, and would keep the gathered ones there.
        recurrent = [vars(module) for module in self._modules if isinstance(module, nn.RNNBase)]
        lists = [(own, key, own[key]) for own in recurrent for key in _LISTS_OF_WEIGHTS]
        for own, key, listed in lists:
            own[key] = list(listed)
        try:
            yield
        finally:
            for own, key, listed in lists:
                own[key] = listed
            for hook in self._hooks:
                hook.table.pop(hook.key, None)
            for module, name, parameter in self._places:
                module._parameters[name] = parameter

    def _check_nothing_is_kept(self) -> None:
        """A gathered parameter has no memory between passes, so saving it would crash."""
        for module in self._modules:
            for name, value in vars(module).items():
                is_dense = isinstance(value, Tensor) and value.layout is torch.strided
                if is_dense and value.numel() and not value.untyped_storage().nbytes():
                    raise ConfigError(
                        f"fsdp: {type(module).__name__}.{name} keeps a view of a parameter, "
                        "which is gone after the pass. Keep a clone, or nothing."
                    )

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """One pass, which all processes must make together."""
        result: T = self._root(partial(function, *arguments))
        self._agree_on(-1)
        if any(type(leaf).__name__ == "DTensor" for leaf in tree_leaves(result)):
            raise ConfigError(_OUTSIDE_ITS_BLOCK)
        return result

    def _enter(self, number: int, places: Any, block: nn.Module, inputs: Any) -> None:
        """FSDP2 has just gathered the block's parameters, into the same tensors as always."""
        if block is not self._root:
            self._agree_on(number)
        for module, name, parameter in places:
            if parameter.requires_grad and parameter not in self._watched:
                self._watched.add(parameter)
                note = partial(self._note_use, parameter)
                getattr(module, name).register_post_accumulate_grad_hook(note)

    def _note_use(self, parameter: Tensor, whole: Tensor) -> None:
        self._used.add(parameter)

    def _agree_on(self, number: int) -> None:
        """Two blocks of one size would otherwise be mixed into each other, with no error."""
        highest, negated = self.world.greatest(number, -number)
        if highest != -negated:
            raise ConfigError(
                "fsdp: the processes run different blocks, as they do with LayerDrop or with "
                "experts. Name blocks that every sample passes through, as in fsdp: [Block]."
            )

    def in_step(self, batches: Iterable[T]) -> Iterator[tuple[T, bool]]:
        """As many in every process, each with whether it counts. The others only keep company."""
        own, latest = iter(batches), None
        while True:
            batch = next(own, None)
            latest = latest if batch is None else batch
            goes_on, has_none = self.world.greatest(batch is not None, latest is None)
            if not goes_on:
                return
            if has_none:  # the first process is never dealt less than another
                latest = self._borrowed(latest)
            yield latest, batch is not None  # type: ignore[misc]

    def _borrowed(self, own: T | None) -> T | None:
        leaders = self.world.from_leader(lambda: own)
        return leaders if own is None else own

    def collect_gradients(self) -> None:
        """Into each `.grad`. What no process used has none, and stands still as on one device."""
        used = self.world.greatest(*(parameter in self._used for parameter in self._shards))
        self._used.clear()
        for (parameter, shard), is_used in zip(self._shards.items(), used, strict=True):
            parameter.grad = shard.grad.to_local() if is_used else None
            shard.grad = None

    def whole(self, parameter: nn.Parameter, rows: Tensor) -> Tensor:
        """Of the rows that each process has of something that is shaped like this parameter."""
        shard = self._shards[parameter]
        like = {"shape": shard.shape, "stride": shard.stride()}
        cut = shard.from_local(rows.detach().to(self._device), self._mesh, shard.placements, **like)
        whole: Tensor = cut.full_tensor()
        return whole

    def gather_weights(self) -> dict[str, Any]:
        """The whole state, for the first process to save. A lent model will be left with it."""
        wholes = dict(self._lent)
        with Pager() as pager:
            for parameter in self._shards:
                whole = self.whole(parameter, parameter)
                if parameter in self._lent:
                    self._lent[parameter].copy_(whole)
                elif self.world.leads:
                    wholes[parameter] = pager.copy_of(whole)
        weights = Weights(self._model)
        state, named = weights.state_dict(), weights.parameters(with_ties=True)
        return state | {k: wholes.get(parameter) for k, parameter in named.items() if k in state}


def _without_views(block: nn.Module, inputs: Any, output: Any) -> Any:
    """An operation in place on a view would drop the hook that gathers for the backward pass."""
    if type(output) in (tuple, list):
        return type(output)(_without_views(block, inputs, each) for each in output)
    is_view = isinstance(output, Tensor) and output.requires_grad and output._is_view()
    return output.clone() if is_view else output

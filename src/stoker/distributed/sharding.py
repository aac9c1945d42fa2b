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
from torch.autograd import Variable
from torch.autograd.graph import register_multi_grad_hook
from torch.utils._pytree import tree_leaves, tree_map

from stoker.distributed.world import LostProcess, World
from stoker.errors import ConfigError
from stoker.state.paging import Pager
from stoker.state.parts import own_rows
from stoker.state.weights import Weights

T = TypeVar("T")

_HOOKS = ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks")
_HOOKS_OF_STATE = (
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
_LISTS_OF_WEIGHTS = ("_flat_weights", "_flat_weight_refs")
_END = 0  # of a pass. Blocks count from 1, and from -1 in a backward pass
_OF_ROWS_ALONE = ("DTensor", "storage of size 0", "data is not allocated")  # in torch's errors
_OUTSIDE_ITS_BLOCK = (
    "fsdp: a parameter is used outside the `forward` of its block, or for a result that this does "
    "not return. There a process has only its own rows of it. Name blocks that keep to themselves, "
    "as in fsdp: [Block]."
)


class _Root(nn.Module):
    """Holds what is in no block, whole for as long as a task works, whichever parts that calls."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class _Place(NamedTuple):
    module: nn.Module
    name: str
    parameter: nn.Parameter


class _Hooks(NamedTuple):
    table: Any
    added: dict[int, Any]
    come_first: bool


class _Gathered:
    """A whole parameter. FSDP2 uses this one tensor in every pass, and frees its memory between."""

    def __init__(self, whole: nn.Parameter, parameter: Tensor, shard: Any, world: World) -> None:
        self.whole, self.memory, self._parameter, self._shard = whole, whole.data, parameter, shard
        self.is_used = self._is_watched = False
        with torch.no_grad():
            self._rows = shard.to_local(), own_rows([self.memory], world.rank, world.size)

    def keep_changes(self) -> None:
        """A `forward` may clamp or thaw a weight, or give it other memory, as cuDNN's RNNs do."""
        whole, parameter = self.whole, self._parameter
        if not whole.is_set_to(self.memory):
            whole.data = self.memory.copy_(whole.data)
        Tensor.copy_(*self._rows)
        if self._shard.requires_grad != whole.requires_grad:
            self._shard.requires_grad_(whole.requires_grad)
        if whole.requires_grad and not self._is_watched:
            self._is_watched = True
            for hook in (parameter._backward_hooks or {}).values():
                whole.register_hook(hook)
            for hook in (*(parameter._post_accumulate_grad_hooks or {}).values(), self._note_use):
                whole.register_post_accumulate_grad_hook(hook)

    def _note_use(self, whole: Tensor) -> None:
        self.is_used = True


class Sharding:
    def __init__(
        self, model: nn.Module, blocks: Sequence[nn.Module], device: torch.device, world: World
    ) -> None:
        self.world, self._model, self._blocks, self._device = world, model, blocks, device
        self.in_state = Weights(model).parameters_in_state()
        self._root: Any = _Root(model)
        self._modules = list(model.modules())
        self._places = [
            _Place(module, name, parameter)
            for module in self._modules
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        ]
        self._shards: dict[nn.Parameter, Any] = {}
        """FSDP2's tensor for each parameter. The two share their memory."""
        self._gathered: dict[nn.Parameter, _Gathered] = {}
        self._lent: dict[Tensor, Tensor] = {}
        self._hooks: list[_Hooks] = []
        self._sends_zeros = False
        """Whether FSDP2 itself does, for a parameter that has no gradient here."""

    # Cutting the model, and putting FSDP2 into it for a while.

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
        from torch.distributed.device_mesh import DeviceMesh  # it takes a second to import

        self._mesh = DeviceMesh.from_group(dist.group.WORLD, self._device.type)  # type: ignore[arg-type]
        with self._plain_afterwards(), self._taking_hooks():
            for number, block in enumerate([*self._blocks, self._root], 1):
                self._cut_block(number, block)
            with torch.no_grad():
                self._root(lambda: None)  # FSDP2 lays out its memory in its first pass
            self._root.reshard()
        with torch.no_grad():
            for parameter, shard in self._shards.items():
                parameter.data = shard.to_local()

    def _cut_block(self, number: int, block: nn.Module) -> None:
        from torch.distributed.fsdp import fully_shard

        whole = {each for each in block.parameters() if type(each) is nn.Parameter}
        for parameter in whole:
            parameter.data = parameter.data.contiguous()
        places = [each for each in self._places if each.parameter in whole]
        # In a pass: agree, gather, `_enter`, the user's hooks and `forward`, `_leave`, free.
        block.register_forward_pre_hook(partial(self._enter, places), prepend=True)
        block.register_forward_hook(partial(self._leave, number, places))
        unit: Any = fully_shard(block, mesh=self._mesh)
        block.register_forward_pre_hook(lambda *_: self._agree_on(number), prepend=True)
        # Gradients are summed, and the step divides them by the count of the whole update.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        self._sends_zeros = hasattr(unit, "set_reduce_scatter_unused_params")
        if self._sends_zeros:
            unit.set_reduce_scatter_unused_params(True, recurse=False)
        for module, name, parameter in places:
            self._shards[parameter] = getattr(module, name)
            parameter.data = parameter.new_empty(0)

    @contextmanager
    def _taking_hooks(self) -> Iterator[None]:
        """Notes the hooks that are added, and removes FSDP2's other traces from the model."""
        modules = self._modules
        looks = [(type(module), set(vars(module))) for module in modules]
        tables = [(kind, getattr(m, kind)) for m in modules for kind in _HOOKS + _HOOKS_OF_STATE]
        known = [set(table) for _, table in tables]
        yield
        for (kind, table), keys in zip(tables, known, strict=True):
            added = {key: table.pop(key) for key in list(table) if key not in keys}
            if added and kind in _HOOKS:
                self._hooks.append(_Hooks(table, added, kind == "_forward_pre_hooks"))
        for module, (own_class, attributes) in zip(modules, looks, strict=True):
            module.__class__ = own_class
            for name in vars(module).keys() - attributes:
                del vars(module)[name]

    @contextmanager
    def engaged(self) -> Iterator[None]:
        """The model can compute, through `call`, and its parameters have their whole shapes."""
        for module, name, parameter in self._places:
            self._shards[parameter].requires_grad_(parameter.requires_grad)
            module._parameters[name] = self._shards[parameter]
        for table, added, come_first in self._hooks:
            table.update(added)
            for key in reversed(added) if come_first else ():
                table.move_to_end(key, last=False)
        try:
            with self._plain_afterwards():
                yield
                self._root.reshard()  # which a pass without a backward one leaves undone
            self._check_nothing_is_kept()
            for parameter, shard in self._shards.items():
                parameter.requires_grad_(shard.requires_grad)
        except RuntimeError as error:
            if any(sign in str(error) for sign in _OF_ROWS_ALONE):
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
            for table, added, _ in self._hooks:
                for number in added:
                    table.pop(number, None)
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

    # Passes, which all the processes make together.

    @contextmanager
    def finding_gradients(self) -> Iterator[None]:
        """Leaves their sums in `.grad`. What no process used has none, and so stands still."""
        for parameter in self._shards:
            parameter.grad = None
        with self.engaged():
            yield
        if any(parameter.grad is not None for parameter in self._shards):
            raise ConfigError(_OUTSIDE_ITS_BLOCK)  # through a reference that is no module's
        used = self.world.greatest(*(each.is_used for each in self._gathered.values()))
        for (parameter, gathered), is_used in zip(self._gathered.items(), used, strict=True):
            shard, gathered.is_used = self._shards[parameter], False
            parameter.grad, shard.grad = shard.grad.to_local() if is_used else None, None

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        result: T = self._root(partial(function, *arguments))
        self._agree_on(_END)
        if any(type(leaf).__name__ == "DTensor" for leaf in tree_leaves(result)):
            raise ConfigError(_OUTSIDE_ITS_BLOCK)
        return result

    def _enter(self, places: Sequence[_Place], block: nn.Module, inputs: Any) -> None:
        for module, name, parameter in places:
            if parameter not in self._gathered:
                whole, shard = getattr(module, name), self._shards[parameter]
                self._gathered[parameter] = _Gathered(whole, parameter, shard, self.world)
            gathered = self._gathered[parameter]
            gathered.whole.data = gathered.memory  # a recomputation may end before `_leave`

    def _leave(
        self, number: int, places: Sequence[_Place], block: nn.Module, inputs: Any, output: Any
    ) -> Any:
        gathered = [self._gathered[each.parameter] for each in places]
        for each in gathered:
            each.keep_changes()
        if any(map(_needs_copy, tree_leaves(output))):
            output = tree_map(lambda each: each.clone() if _needs_copy(each) else each, output)
        if ends := [each for each in tree_leaves(output) if getattr(each, "grad_fn", None)]:
            come_back = partial(self._come_back, number, gathered)
            register_multi_grad_hook(ends, come_back, mode="any")
        return output

    def _come_back(self, number: int, gathered: Sequence[_Gathered], gradient: Any) -> None:
        """The backward pass has reached a block, which FSDP2 is about to gather."""
        self._agree_on(-number)
        if number > len(self._blocks):  # the root. At the end FSDP2 adds up what is left
            Variable._execution_engine.queue_callback(partial(self._agree_on, _END))
        for whole in (each.whole for each in gathered if not self._sends_zeros):
            if whole.requires_grad and whole.grad is None:
                whole.grad = torch.zeros(whole.shape, dtype=whole.dtype, device=whole.device)

    def _agree_on(self, number: int) -> None:
        """Blocks of one size would be mixed with no error, and others would wait for ever."""
        highest, negated = self.world.greatest(number, -number)
        if highest != -negated:
            raise ConfigError(
                "fsdp: the processes run different blocks, or their losses depend on different "
                "ones, as with LayerDrop or with experts. Name blocks that every sample passes "
                "through, as in fsdp: [Block]."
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

    # Whole tensors.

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
        self.world.wait_for_all()
        with Pager() as pager:
            for parameter in self._shards:
                whole = self.whole(parameter, parameter)
                if parameter in self._lent:
                    self._lent[parameter].copy_(whole)
                elif self.world.leads:
                    wholes[parameter] = pager.copy_of(whole)
        found = {key: wholes.get(parameter) for key, parameter in self.in_state.items()}
        return Weights(self._model).state_dict() | found


def _needs_copy(output: Any) -> bool:
    """A parameter's memory is about to go. And an operation in place on a view would drop the hook
    that gathers for the backward pass."""
    if not isinstance(output, Tensor):
        return False
    base = output if output._base is None else output._base
    return type(base) is nn.Parameter or (output.requires_grad and base is not output)

"""The `fsdp` setting: which blocks a model is sharded by, and what cannot be sharded."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from torch import nn

from stoker.config.problems import suggestion
from stoker.distributed.exchange import batch_norms
from stoker.distributed.sharding import Sharding
from stoker.distributed.world import World
from stoker.engine.flops import count_weights
from stoker.engine.task import after_step_of
from stoker.errors import ConfigError, StorageError
from stoker.experiment.build import Setup
from stoker.identity.own_code import OwnCode
from stoker.state.reach import is_dense
from stoker.state.weights import Weights
from stoker.tasks.family import Prepared

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_ELEMENTWISE = (
    *("adadelta", "adagrad", "adam", "adamax", "adamw", "asgd"),
    *("nadam", "radam", "rmsprop", "rprop", "sgd"),
)


def sharded(setup: Setup, prepared: Prepared, own: OwnCode | None, device: torch.device) -> Setup:
    """Of a setup on the host. The model stays whole, and there, until the run is built."""
    if reason := _unfit_parameter(setup.model) or _obstacle(setup, prepared, own):
        raise ConfigError(f"fsdp: this run cannot be sharded, as {reason}.")
    named = setup.config.fsdp
    blocks = find_blocks(setup.model, named if isinstance(named, list) else ())
    return replace(setup.on(device), sharding=Sharding(setup.model, blocks, device, setup.world))


def find_blocks(model: nn.Module, names: Sequence[str] = ()) -> list[nn.Module]:
    """Inner ones first. One that shares a parameter with the rest of the model is no block."""
    modules = dict(model.named_modules())
    if names:
        chosen = {module for name in names for module in _named(modules, name)}
    else:
        chosen = set(_repeated(model, count_weights(model)))
    owners = _owners(model)
    return [
        module
        for module in reversed(modules.values())
        if module in chosen and (own := _owners(module))
        if all(owners[parameter] == count for parameter, count in own.items())
    ]


def _named(modules: dict[str, nn.Module], name: str) -> list[nn.Module]:
    """`*` stands for a part of one name, so `layers.*` does not reach into the layers."""
    found = [
        module
        for path, module in modules.items()
        if type(module).__name__ == name
        or (fnmatchcase(path, name) and path.count(".") == name.count("."))
    ]
    if not found:
        known = {*modules, *(type(module).__name__ for module in modules.values())}
        raise ConfigError(f"fsdp: no module matches {name!r}. {suggestion(name, sorted(known))}")
    if not all(map(_has_forward, found)):
        raise ConfigError(f"fsdp: {name!r} is a list of modules. Name its members, as in name.*")
    return found


def _repeated(module: nn.Module, weights: int) -> Iterator[nn.Module]:
    """The members of lists and sequences, but for one that holds most of the model in others."""
    for child in module.children():
        inner = list(_repeated(child, weights))
        is_member = isinstance(module, _CONTAINERS) and _has_forward(child)
        is_body = len(module._modules) > 1 and 2 * sum(map(count_weights, inner)) > weights
        yield from [child] if is_member and not is_body else inner


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _owners(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(each for part in module.modules() for each in part.parameters(recurse=False))


def _unfit_parameter(model: nn.Module) -> str | None:
    weights = Weights(model)
    parameters = weights.parameters()
    for name, parameter in parameters.items():
        if nn.parameter.is_lazy(parameter):
            return f"{name} is lazy. Give its layer a size"
        is_plain = type(parameter) is nn.Parameter and is_dense(parameter)
        if not (is_plain and parameter.is_floating_point()):
            return f"{name} is not a plain parameter of real numbers"
        if not parameter.ndim:
            return f"{name} has no axis to cut. Give it the shape (1,)"
    tensors = filter(is_dense, (*model.parameters(), *model.buffers()))
    addresses = Counter(each.data_ptr() for each in tensors)
    saved, state = set(weights.parameters_in_state().values()), weights.state_dict()
    has_copies = any(is_dense(each) and each.data_ptr() not in addresses for each in state.values())
    for name, parameter in parameters.items():
        if parameter.numel() and addresses[parameter.data_ptr()] > 1:
            return f"{name} shares its memory with another tensor. Use one parameter in both places"
        if parameter not in saved and (has_copies or parameter.requires_grad):
            return f"the model's state_dict does not hold {name} as it is"
    return None


def _obstacle(setup: Setup, prepared: Prepared, own: OwnCode | None) -> str | None:
    config, model, optimizer = setup.config, setup.model, setup.config.optimizer
    obstacles = {
        "it has several optimizers": optimizer is None,
        f"its optimizer may need whole tensors. Use one of {', '.join(_ELEMENTWISE)}": optimizer
        and not (optimizer.is_built_in and optimizer.type in _ELEMENTWISE),
        "its precision is fp16. Use bf16": config.precision == "fp16",
        "no process could stop a pass alone for micro_batch: auto. Give a number": (
            config.micro_batch == "auto"
        ),
        "the parameters that train differ in dtype": (
            len({each.dtype for each in model.parameters() if each.requires_grad}) > 1
        ),
        "an embedding is sparse, or rescales its own rows": any(
            module.sparse or module.max_norm
            for module in model.modules()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag)
        ),
        "swa would have to measure BatchNorm's statistics anew. Use ema": config.swa
        and batch_norms(model),
        "its members each keep their own best weights. Give `valid`": prepared.bags,
        "the task's after_step would see only a part of each weight": after_step_of(setup.task),
        "a callback may use the model, and would see only a part of each weight": own
        and own.changing,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def check_shared(directory: Path | None, world: World) -> bool:
    """Whether the run has a folder, which all the processes must then see."""
    folder = world.from_leader(lambda: directory and directory.absolute())
    if folder and any(world.greatest(not folder.is_dir())):
        raise StorageError(
            f"fsdp: each process writes its part of a checkpoint in {folder}, but not all of them "
            "see that folder. Keep the runs on a file system that the machines share."
        )
    return folder is not None

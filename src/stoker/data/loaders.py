"""What kind of data this is, and what a user's DataLoader asks for."""

from collections.abc import Sized
from typing import Any

from torch.utils import data as torch_data
from torch.utils.data import DataLoader

from stoker.data.resident import Tensors
from stoker.state.tree import Stateful

_JOINED = (torch_data.ConcatDataset, torch_data.ChainDataset, torch_data.StackDataset)


def dataset_of(data: Any) -> Any:
    return data.dataset if isinstance(data, DataLoader) else data


def count_samples(data: Any) -> int:
    return len(dataset_of(data))


def as_tensors(data: Any) -> Tensors | None:
    """The data's tensors, where it is nothing but tensors."""
    dataset = dataset_of(data)
    if type(dataset) is torch_data.TensorDataset:
        return Tensors(dataset.tensors)
    return dataset if isinstance(dataset, Tensors) else None


def is_stream(data: Any) -> bool:
    """A loader that does its own iterating, or none of the batching, is taken as it comes."""
    if isinstance(data, DataLoader):
        batches = data.batch_sampler
        sized = isinstance(batches, Sized) and isinstance(getattr(batches, "sampler", ()), Sized)
        return not (sized and _is_plain(data)) or is_stream(data.dataset)
    indexable = hasattr(data, "__getitem__") and isinstance(data, Sized)
    return isinstance(data, torch_data.IterableDataset) or not indexable


def only_batches_a_stream(data: Any) -> bool:
    """Whether this is a loader whose stream can as well be read directly, and so be saved."""
    if not isinstance(data, DataLoader) or not _is_plain(data) or isinstance(data, Stateful):
        return False
    return isinstance(data.dataset, torch_data.IterableDataset) and data.batch_size is not None


def has_own_sampler(data: Any) -> bool:
    """Whether a loader does more than go through its data set, in order or shuffled."""
    if not isinstance(data, DataLoader) or isinstance(data.dataset, torch_data.IterableDataset):
        return False
    sampler: Any = data.sampler
    if data.batch_size is None:
        return True
    if type(sampler) is torch_data.RandomSampler and sampler.replacement:
        return True
    if type(sampler) in (torch_data.RandomSampler, torch_data.SequentialSampler):
        return len(sampler) != count_samples(data)
    return type(sampler) is not torch_data.DistributedSampler  # the sharing out is done here


def picks_samples(data: Any) -> bool:
    """Whether a loader's sampler says which samples there are, and not only how often they come."""
    draws = (torch_data.RandomSampler, torch_data.WeightedRandomSampler)
    return has_own_sampler(data) and type(data.sampler) not in draws


def loader_shuffles(loader: DataLoader[Any]) -> bool:
    sampler = loader.sampler
    return isinstance(sampler, torch_data.RandomSampler) or getattr(sampler, "shuffle", False)


def set_epoch(data: Any, epoch: int) -> None:
    """Tells a data set that wants to know, also inside torch's wrappers."""
    if callable(tell := getattr(data, "set_epoch", None)):
        tell(epoch)
    elif isinstance(data, torch_data.Subset | DataLoader):
        set_epoch(data.dataset, epoch)
    elif isinstance(data, _JOINED):
        parts: Any = data.datasets
        for part in parts.values() if isinstance(parts, dict) else parts:
            set_epoch(part, epoch)


def _is_plain(loader: DataLoader[Any]) -> bool:
    return type(loader).__iter__ is DataLoader.__iter__

"""The old contract, for the families that are not yet on `Family`."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Self

from stoker.tasks.family import Family, Infer, Prepared, Samples


class Pipeline(Family[Any]):
    is_old = True
    target = None

    def __init__(self) -> None:
        pass

    @classmethod
    @abstractmethod
    def prepare(cls, data: Any, inputs: Mapping[str, Any] | None) -> Prepared: ...

    @classmethod
    def restore(cls, data: Any, inputs: Mapping[str, Any]) -> Self:
        return cls.restored(inputs)

    @classmethod
    def preload(cls, data: Any) -> Any:
        return data

    @classmethod
    @abstractmethod
    def column(cls, data: Any, name: str) -> Any: ...

    @classmethod
    def open(cls, data: Any, source: Any, split: str | None, labelled: bool) -> Any:
        raise NotImplementedError

    def dataset(self, part: Any) -> Any:
        raise NotImplementedError

    def record(self, samples: Samples, infer: Infer) -> Any:
        return None

    def keys(self, samples: Samples) -> Any:
        return None

    def export(self, config: Any) -> Any:
        return self.graph(config)

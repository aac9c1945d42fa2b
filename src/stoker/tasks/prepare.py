"""From a config's `data` to the data sets of a run, the same way for every family."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

from numpy.typing import NDArray

from stoker.config.components import leaves
from stoker.config.writing import is_live
from stoker.data.opened import Index, Part, Source
from stoker.data.splits import identical_notes, split_rows
from stoker.state.randomness import seed_host
from stoker.state.seeds import derive_seed
from stoker.tasks.family import Family, Prepared, Samples, as_restored, labels_of
from stoker.tasks.targets import target_for

_SPLITS = ("train", "valid", "test")


def without_fold(data: Any) -> Any:
    return data.model_copy(update={"test": None}) if getattr(data.test, "folds", None) else data


class OpenData:
    """A config's data, opened when it is first needed and then shared by all its folds."""

    def __init__(self, config: Any) -> None:
        self._family: type[Family[Any]] = config.family_class()
        self.data = config.family_data(without_fold(config.data))
        self._config = config

    @cached_property
    def sources(self) -> dict[str, Source]:
        seed_host(derive_seed(self.data.split_seed, "data"))  # for code that makes its data
        return self._family.open_all(self.data)

    def digests(self) -> dict[str, str]:
        """By key of the config. Data that code builds is identified once it is prepared."""
        if self._config.builds_data:
            return {}
        return self._family.digests(self.data, lambda: self.sources)

    def column(self, name: str) -> NDArray[Any]:
        return self.sources["train"].column(name)

    def prepare(
        self, data: Any, inputs: Mapping[str, Any] | None = None, *, training: bool = True
    ) -> Prepared:
        """Splits as `data` says, and fits. Given a run's `inputs`, it fits nothing anew."""
        kind, data, sources = self._family, self._config.family_data(data), self.sources
        if not self._config.builds_data:  # so that a fold draws the same whichever came before
            seed_host(derive_seed(data.split_seed, "fit"))
        if without_fold(data) is not data:
            sources["train"].hold()
        before = None if inputs is None else kind.restore(data, inputs)

        target = before.target if before else target_for(kind.Target, data, sources)
        labels: dict[str, Any] = {name: labels_of(each, target) for name, each in sources.items()}
        strata = partial(target.strata, labels["train"]) if target else sources["train"].strata
        places = {name: ("train", rows) for name, rows in self._split(data, strata).items()}
        places |= {name: (name, sources[name].usable()) for name in sources if name != "train"}
        if target and not before:
            target = target.fitted(labels["train"][places["train"][1]])

        parts = {}
        for name in filter(places.__contains__, _SPLITS):
            home, rows = places[name]
            targets = target.encoded(labels[home][rows]) if target else None
            parts[name] = Part(sources[home], rows, targets, name, training and name == "train")
        state = before.state if before else as_restored(kind, kind.fit(data, parts["train"]))
        family = kind(data, state, target)
        splits = family.datasets(parts)

        notes = [note for source in sources.values() for note in source.notes]
        notes += [note for part in parts.values() for note in part.notes]
        notes += _leaks(family, parts, splits)
        notes += target.notes(sources["train"].noun) if target else []
        roles = parts["train"].roles | (target.roles() if target else {})
        splits = {name: splits[name] for name in parts}
        return Prepared(family, splits, list(dict.fromkeys(notes)), roles, family.built(sources))

    def _split(self, data: Any, strata: Callable[[], Any]) -> dict[str, Index]:
        train = self.sources["train"]
        usable, rules = train.usable(), self._family.held_out(data, train)
        if not rules:
            return {"train": usable}
        classes = strata()
        found = split_rows(
            len(usable),
            valid=rules.get("valid"),
            test=rules.get("test"),
            seed=data.split_seed,
            classes=None if classes is None else classes[usable],
            column=lambda name: train.column(name)[usable],
        )
        return {name: usable[rows] for name, rows in found.items()}


class LastOpened:
    """Keeps one config's data open, and no more, as that may hold all of a table."""

    def __init__(self) -> None:
        self._open: dict[str, OpenData] = {}

    def of(self, config: Any) -> OpenData:
        if config.builds_data:  # the code runs for each fold, as it may set up what a model needs
            return OpenData(config)
        if (key := data_key(config, without_fold(config.data))) not in self._open:
            self._open = {key: OpenData(config)}
        return self._open[key]

    def clear(self) -> None:
        self._open = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process opens the data for itself."""
        return LastOpened, ()


def data_key(config: Any, data: Any) -> str:
    """Live data counts by which object it is, and the jobs keep those alive."""
    family = config.task.type if getattr(config.task, "is_family", False) else type(data)
    values = [("family", family), *leaves(data.written())]
    return repr([(key, id(value) if is_live(value) else value) for key, value in values])


def restored(config: Any, inputs: Mapping[str, Any]) -> Family[Any]:
    """A run's family from its `inputs.json`, without the data."""
    family: type[Family[Any]] = config.family_class()
    return family.restore(config.family_data(config.data, saved=True), inputs)


def _leaks(
    family: Family[Any], parts: Mapping[str, Part], splits: Mapping[str, Samples]
) -> list[str]:
    found = {name: family.hashes(part, splits[name]) for name, part in parts.items()}
    return [
        note
        for noun in found["train"]
        for note in identical_notes({k: v[noun] for k, v in found.items() if noun in v}, noun)
    ]

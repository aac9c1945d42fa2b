"""From a config's `data` to the data sets of a run, the same way for every family."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.config.components import leaves
from stoker.config.experiments import Split
from stoker.config.section import written
from stoker.config.writing import is_live, live_key
from stoker.data.opened import Index, Part, Source
from stoker.data.splits import (
    Ties,
    identical_notes,
    is_among,
    is_any_among,
    require_untrained,
    split_rows,
)
from stoker.errors import DataError
from stoker.state.randomness import seed_host
from stoker.state.seeds import derive_seed
from stoker.tasks.bags import draw_bags
from stoker.tasks.family import (
    SPLITS,
    Family,
    Preparation,
    Prepared,
    Samples,
    Signatures,
    as_restored,
    labels_of,
)
from stoker.tasks.targets import target_for


@dataclass(frozen=True, eq=False)
class SourceRun:
    """The run that `weights` names."""

    title: str
    preparation: Preparation
    training_part: Callable[[], Part | None]
    """Opens its data again, if that is still as it was."""

    def family(self, kind: type[Family[Any]], data: Any) -> Family[Any] | None:
        """None if that run was of another family, whose weights can only be taken as they are."""
        try:
            return kind.restore(data, self.preparation.inputs)
        except (ValueError, LookupError, DataError):
            return None

    def among(
        self, source: Source, *, is_split: bool, first_bag: bool = False
    ) -> tuple[NDArray[np.bool_] | None, list[str]]:
        """The samples that it has trained on, with notes."""
        known, nouns = self.preparation.trained_by(first_bag=first_bag), f"{source.noun}s"
        found = source.signatures(known) if known else {}
        # As when columns are missing here. An id that both have may yet be spelled otherwise.
        if found.keys() <= source.id_kinds() and (part := self.training_part()):
            theirs = part.source.signatures(source.signatures().keys() - found.keys())
            known = {**known, **{k: np.sort(hashes[part.index]) for k, hashes in theirs.items()}}
            found |= source.signatures(theirs)
        trained = is_any_among(found, known)
        if trained is None:
            doubt = f"It cannot be told whether {self.title} has trained on {nouns} of"
            return None, [f"{doubt} {source.title}. If it has, that flatters the scores."]
        fate = "none of those is held out" if is_split else "those are left out"
        note = (
            f"{self.title} has trained on {trained.sum():,} of the {len(source):,} {nouns} of "
            f"{source.title}, so {fate}."
        )
        return trained, [note] if trained.any() else []


def without_fold(data: Any) -> Any:
    """Forward folds leave a split by time in their place, so that their column is read as one."""
    if not (folds := getattr(data.test, "folds", None)):
        return data
    return data.model_copy(update={"test": folds.latest and Split(share=0.5, latest=folds.latest)})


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
        self,
        data: Any,
        own: Preparation | None = None,
        start: SourceRun | None = None,
        *,
        training: bool = True,
    ) -> Prepared:
        """Splits as `data` says, and fits. Given a run's `own` preparation, it repeats that."""
        kind, data = self._family, self._config.family_data(data)
        sources: Mapping[str, Source] = self.sources
        if not self._config.builds_data:  # so that a fold draws the same whichever came before
            seed_host(derive_seed(data.split_seed, "fit"))
        if without_fold(data) is not data:
            sources["train"].hold()
        before = own and kind.restore(data, own.inputs)
        source = start.family(kind, data) if start else None
        if like := before or source:
            sources = like.conformed(data, sources)

        target = before.target if before else target_for(kind.Target, data, sources)
        labels: dict[str, Any] = {name: labels_of(each, target) for name, each in sources.items()}
        strata = partial(target.strata, labels["train"]) if target else sources["train"].strata
        split, again = partial(self._split, data, sources, strata, own, start), None
        if start and source and source.bags == kind.count_bags(data) > 1:
            # On the source's own data, its first bag may go on being scored on the same samples.
            with suppress(DataError):
                drawn, said = split(first_bag=True)
                if Preparation({}, drawn).has_splits_of(start.preparation):
                    again = drawn, said
        splits, split_notes = again or split()
        places = {
            name: (home, rows)
            for number, name in enumerate(SPLITS)
            for home, found in splits.items()
            if len(rows := np.flatnonzero(found == number)) or name == home
        }
        if target and not before:
            target = target.fitted(labels["train"][places["train"][1]])
            target = target.scaled_like(source.target) if source else target

        parts = {}
        for name, (home, rows) in places.items():
            targets = target.encoded(labels[home][rows]) if target else None
            parts[name] = Part(sources[home], rows, targets, name, training and name == "train")
        train, valid = parts["train"], parts.get("valid")
        bags = draw_bags(data, kind.count_bags(data), train, valid, strata)
        train = parts["train"] = replace(train, bags=bags)
        if before:
            state = before.state
        else:
            fitted = kind.refit(data, train, source) if source else kind.fit(data, train)
            state = as_restored(kind, fitted)
        family = kind(data, state, target)
        samples = family.datasets(parts)

        notes = [note for each in sources.values() for note in each.notes] + split_notes
        notes += [note for part in parts.values() for note in part.notes]
        notes += _leaks(family, parts, samples)
        notes += target.notes(train.source.noun) if target else []
        roles = train.roles | (target.roles() if target else {})
        held_out: Sequence[Samples] = ()
        if bags is not None:
            pooled, (samples["valid"], *held_out) = family.bagged(bags, samples)
            samples["train"] = pooled if training else samples["train"]
        if own and own.trained:
            trained, spared = own.trained, own.spared
        elif valid and bags is not None:
            trained, spared = _signatures_of_bags(train, valid, start)
        else:
            trained, spared = signatures_of(train, start), {}
        return Prepared(
            family,
            Preparation(family.inputs(), splits, trained, spared),
            # A run lets go of its sources, which may hold all of a table.
            {k: replace(samples[k], part=None if training else part) for k, part in parts.items()},
            list(dict.fromkeys(notes)),
            roles,
            family.built(sources),
            source,
            held_out,
        )

    def _split(
        self,
        data: Any,
        sources: Mapping[str, Source],
        strata: Callable[[], Any],
        own: Preparation | None,
        start: SourceRun | None,
        *,
        first_bag: bool = False,
    ) -> tuple[Mapping[str, NDArray[np.int8]], list[str]]:
        """As `Preparation.splits`, with notes."""
        train = sources["train"]
        sizes = {name: len(each) for name, each in sources.items()}
        if own and own.splits and sizes == {name: len(each) for name, each in own.splits.items()}:
            return own.splits, []
        rules = self._family.held_out(data, train)
        splits, notes = {name: np.full(size, -1, np.int8) for name, size in sizes.items()}, []
        for name, each in sources.items():
            rows, seen = each.usable(), None
            if start and not own and (rules or name != "train"):
                is_split = name == "train"
                seen, said = start.among(each, is_split=is_split, first_bag=first_bag and is_split)
                notes += said
            seen, found = None if seen is None else seen[rows], {name: rows}
            if name != "train" and seen is not None:
                found = {name: require_untrained(name, rows, seen)}
            elif name == "train" and rules:
                groups, hashes, classes = (
                    None if values is None else values[rows]
                    for values in (train.groups(), train.hashes(), strata())
                )
                drawn = split_rows(
                    len(rows),
                    valid=rules.get("valid"),
                    test=rules.get("test"),
                    seed=data.split_seed,
                    classes=classes,
                    column=partial(_column, train, rows),
                    ties=None if own else Ties(groups, hashes, seen),
                )
                found = {split: rows[places] for split, places in drawn.items()}
            for split, places in found.items():
                splits[name][places] = SPLITS.index(split)
        return splits, notes


def with_valid_sets(prepared: Prepared, config: Any, start: SourceRun | None = None) -> Prepared:
    """They are read as new data is, so they have no say in what is fitted."""
    sets, notes = {}, []
    for name, source in (config.valid_sets or {}).items():
        samples = prepared.family.read(source, labelled=True)
        if isinstance(samples.data, Iterator):
            raise DataError(
                f"valid_sets.{name} is read at each evaluation, and an iterator can be read only "
                "once. Pass an object with __iter__."
            )
        sets[name], part = replace(samples, part=None), samples.part
        if part and (count := _count_trained(prepared.preparation, part)):
            notes.append(f"{count:,} {part.source.noun}(s) of {name} are trained on.")
            is_monitored = config.monitor and config.monitor.split == name
            if start and is_monitored and (count := _count_trained(start.preparation, part)):
                raise DataError(
                    f"The run that `weights` names has trained on {count:,} of the samples of "
                    f"valid_sets.{name}, so that set cannot choose the weights. Take them out."
                )
    built = {name: each.data for name, each in sets.items() if config.builds_data}
    splits, notes = prepared.splits | sets, prepared.notes + notes
    return replace(prepared, splits=splits, notes=notes, built=prepared.built | built)


def _count_trained(preparation: Preparation, part: Part) -> int:
    found = preparation.trained_among(part)
    return 0 if found is None else int(found.sum())


def _column(source: Source, rows: Index, name: str) -> NDArray[Any]:
    return source.column(name)[rows]


def signatures_of(train: Part, start: SourceRun | None = None) -> Signatures:
    """As `Preparation.trained`."""
    trained = dict(start.preparation.trained) if start else {}
    for kind, hashes in train.source.signatures().items():
        trained[kind] = np.append(hashes[train.index], trained.get(kind, hashes[:0]))
        trained[kind].sort()
    return trained


def _signatures_of_bags(
    train: Part, valid: Part, start: SourceRun | None
) -> tuple[Signatures, Signatures]:
    """As `Preparation.trained` and `spared`."""
    before = start.preparation.trained_by(first_bag=True) if start else {}
    spared = {}
    for kind, hashes in train.source.signatures().items():
        seen = np.sort(np.append(hashes[train.index], before.get(kind, hashes[:0])))
        held = np.sort(hashes[valid.index])
        spared[kind] = held[~is_among(held, seen)]
    return signatures_of(replace(train, index=np.append(train.index, valid.index)), start), spared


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


def data_key(config: Any, data: Any, *more: Any) -> str:
    """Live data counts by which object it is, and the jobs keep those alive."""
    is_plugin = getattr(config.task, "is_family", False)
    family = config.task.type if is_plugin else type(data)
    data = data if is_plugin else config.family_data(data)  # which may add keys of the model's
    values = [("family", family), *leaves(data.written()), *leaves(written([*more]))]
    return repr([(key, live_key(value) if is_live(value) else value) for key, value in values])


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

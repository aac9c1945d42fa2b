"""Starting from another run: its columns keep their scaling, and its weights follow their names."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from stoker.errors import DataError
from stoker.family.data import Part
from stoker.family.training import bind_inputs, bind_outputs, kept, places_among
from stoker.io.keys import listed
from stoker.tasks.tabular.columns import Category, Quantity
from stoker.tasks.tabular.data import Encoder
from stoker.tasks.tabular.fitting import fit_encoder
from stoker.tasks.tabular.inputs import Fitted, by_kind
from stoker.tasks.tabular.model import PeriodicEnsemble
from stoker.tasks.tabular.spec import TabularData
from stoker.tasks.tabular.words import MOST_TERMS, Text


def refit_encoder(spec: TabularData, train: Part, source: Encoder) -> Encoder:
    """The source's inputs that this table has, with all their elements and categories, and then
    whatever is new."""
    table = train.source.table
    unwanted = train.source.declared_roles.keys()
    types = dict(zip(table.require(list(spec.types)), spec.types.values(), strict=True))
    old: dict[str, Fitted] = {}
    for column in source.columns:
        name = table.find(column.name)
        if name and name not in unwanted and types.get(name, _role(column)) == _role(column):
            old[name] = column
    roles = {name: _role(column) for name, column in old.items()}
    fitted = fit_encoder(spec.model_copy(update={"types": types | roles}), train, known=old)
    new = {column.name: column for column in fitted.columns}
    is_same = min(places_among(fitted.targets, source.targets)) >= 0
    inputs = []
    for name, column in old.items():
        extended = _extended(column, new.pop(name, None))
        if isinstance(column, Category) and isinstance(extended, Category) and column.means:
            rows = column.means.source_rows or source.training_rows
            if not extended.means or (is_same and rows > len(train)):  # the source's know more
                extended = replace(extended, means=replace(column.means, source_rows=rows))
        inputs.append(extended)
    inputs += new.values()
    if lost := [each.name for each in source.columns if table.find(each.name) not in old]:
        train.notes.append(f"The starting weights must do without their inputs {listed(lost)}.")
    if new:
        train.notes.append(f"The inputs {listed([*new])} are new to the starting weights.")

    target = fitted.target
    if is_same and spec.kind == "auto" and bool(target.classes) != bool(source.classes):
        raise DataError(
            f"{table.title}: the target {listed(target.names)} looks {target.kind} here, and was "
            f"{source.target.kind} for the starting weights. Set data.kind."
        )
    places = places_among(source.classes, target.classes)
    is_decided = spec.positive is None and source.target.positive is not None
    if is_decided and sorted(places) == [0, 1] and len(target.classes) == 2:
        target = replace(target, positive=target.classes[places[source.target.positive_place]])
    if target.kind == source.target.kind == "regression":
        places = places_among(target.names, source.targets)
        mean = kept(source.target.mean, target.mean, places)
        target = replace(target, mean=mean, scale=kept(source.target.scale, target.scale, places))
        if max(places) >= 0:  # those outputs go on through the link that they had, if they can
            lowest, highest = (
                f(train.source.truth[train.index], 0) for f in (np.nanmin, np.nanmax)
            )
            is_linked = bool(source.target.highest) and lowest.min() >= 0 and min(mean) > 0
            tops = (
                np.maximum(kept(source.target.highest, highest, places), highest)
                if is_linked
                else ()
            )
            target = replace(target, highest=list(map(float, tops)))
    return replace(
        fitted,
        **by_kind(inputs),
        target=target,
        first_number_count=source.first_number_count or source.number_count,
        is_varied=source.is_varied,
    )


def carry(
    own: Encoder, source: Encoder, weights: dict[str, Any], model: nn.Module
) -> dict[str, Any]:
    before = {name: place for place, name in enumerate(_input_names(source))}
    # The source took a category that is new for a rare one, so that is how it begins.
    inputs = [before.get(name, before.get((*name[:2], _RARE), -1)) for name in _input_names(own)]
    names, old_names = own.classes or own.targets, source.classes or source.targets
    if isinstance(model, PeriodicEnsemble):
        outputs = places_among(names, old_names)
        if model.head.bias.shape[2] < len(names):  # one logit for two classes
            outputs = [0 if outputs == [0, 1] and len(old_names) == 2 else -1]
        return model.carried(weights, inputs, outputs, source.training_rows)
    return bind_outputs(bind_inputs(weights, model, inputs, source.width), model, names, old_names)


_RARE = 0


def _role(column: Fitted) -> str:
    return column.role if isinstance(column, Quantity) else type(column).__name__.lower()


def _extended(old: Fitted, new: Any) -> Fitted:
    """`new` is None where the column does not vary in this table."""
    if isinstance(old, Category):
        old = replace(old, as_codes=old.as_codes or bool(new and new.as_codes))
        known = [level for level in (new.levels if new else ()) if not old.code(level)]
        return replace(old, levels=[*old.levels, *known], means=new and new.means)
    if new is None:
        return old
    if isinstance(old, Text):
        weights = dict(zip(old.terms, old.weights, strict=True))
        weights = weights | dict(zip(new.terms, new.weights, strict=True)) | weights
        terms = [*weights][: 4 * MOST_TERMS]
        slots = max(old.slots, new.slots)
        return replace(old, terms=terms, weights=[weights[t] for t in terms], slots=slots)
    parts = [*old.scalers, *(each for each in new.scalers if each[0] not in dict(old.scalers))]
    ranges = dict(old.ranges)
    # Without the source's range, that of this table alone would flag what the source knew.
    for part, (low, high) in new.ranges.items() if ranges else ():
        ends = [*ranges.get(part, ()), low, high]
        ranges[part] = [min(ends), max(ends)]
    return replace(
        old,
        scalers=parts,
        ranges=ranges,
        has_offset=new.has_offset if old.has_offset is None else old.has_offset,
        flags_gaps=old.flags_gaps or new.flags_gaps,
        day_first=old.day_first if new.day_first is None else new.day_first,
    )


def _input_names(encoder: Encoder) -> list[tuple[str, str, Hashable]]:
    """For each of the model's inputs: its column, that column's role, and which part of it."""
    names: list[tuple[str, str, Hashable]] = []
    for each in encoder.quantities:
        parts = [part for part, _ in each.scalers] + [None] * each.flags_gaps
        names += [(each.name, each.role, part) for part in parts]
    for category in encoder.categories:
        names += [(category.name, "means", f"part {n}") for n in range(category.width)]
    for category in encoder.categories:
        names += [(category.name, "category", level) for level in (_RARE, *category.levels)]
    for text in encoder.texts:
        names += [(text.name, "text", term) for term in (None, *text.terms)]
    return names

"""Whether tuning helped, and what is said of a search."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

from stoker.report.formats import Column, Digits, Table, counted, rounded
from stoker.report.statistics import Spread, average, paired_interval
from stoker.runs.search import Confirmation, Finalist, Search, Status

Curve = Sequence[tuple[float, float]]
"""At each validation of a run: the cost that picks its weights, and the search's score."""

_CONFIDENCE = 0.9  # only a gain is ever claimed, so luck passes for one in at most 5% of searches
_ROUNDING = 1e-12


def cross_fitted(curves: Sequence[Curve]) -> list[float]:
    """Each run's score at the validation that the other runs find best.

    A run's own best score holds its luck over the epochs, and a noisy setting has more of that.
    """
    longest = max(map(len, curves))
    padded = [[*curve, *[curve[-1]] * (longest - len(curve))] for curve in curves]
    scores = []
    for own in padded:
        costs = [sum(each[at][0] for each in padded if each is not own) for at in range(longest)]
        scores.append(own[costs.index(min(costs))][1])
    return scores


def confirmed(
    scores: Mapping[str, Sequence[float]], default: str, mode: str, *, on_folds: bool
) -> Confirmation:
    """Of the scores of the default and the finalists, on the same fresh folds or seeds."""
    sign = 1 if mode == "min" else -1
    sound = {name: list(each) for name, each in scores.items() if all(map(math.isfinite, each))}
    order = sorted(sound, key=lambda name: (sign * average(sound[name]), name != default))
    if default not in sound or len(sound) == 1:
        who = "every finalist" if default in sound else "the default setting"
        finalists = [Finalist(name, sound[name]) for name in order]
        return Confirmation(finalists, None, f"No verdict on tuning: {who} failed.")
    finalists = [
        Finalist(name, sound[name])
        if name == default
        else _against(name, sound[name], sound[default], len(scores) - 1, on_folds)
        for name in order
    ]
    winner, digits = finalists[0], _digits(finalists)
    fresh = counted(len(winner.scores), "fresh fold" if on_folds else "fresh seed")
    if winner.difference is None:
        return Confirmation(finalists, False, f"No gain from tuning: the default won on {fresh}.")
    lead = f"{winner.name} leads the default by {digits(abs(winner.difference))} on {fresh}"
    if not on_folds:
        luck = "but on the validation set that picked it, whose luck it keeps"
        return Confirmation(finalists, None, f"No verdict on tuning: {lead}, {luck}.")
    if winner.interval and all(sign * end < 0 for end in winner.interval):
        return Confirmation(finalists, True, f"Tuning helped: {lead}.")
    return Confirmation(finalists, False, f"No clear gain from tuning: {lead}, which may be luck.")


def _against(
    name: str, own: list[float], default: list[float], comparisons: int, on_folds: bool
) -> Finalist:
    pairs = [ours - theirs for ours, theirs in zip(own, default, strict=True)]
    if not on_folds or max(pairs) - min(pairs) <= _ROUNDING * max(map(abs, default)):
        return Finalist(name, own, average(pairs))
    share = 1 / (len(pairs) - 1)
    found = paired_interval(
        pairs, comparisons=comparisons, test_share=share, confidence=_CONFIDENCE
    )
    return Finalist(name, own, average(pairs), (found.low, found.high))


def _digits(finalists: Sequence[Finalist]) -> Digits:
    return Digits.for_spreads(Spread.of(each.scores) for each in finalists)


def so_far(search: Search) -> str:
    scores = (rounded(trial.score) for trial in search.ranked if trial.score is not None)
    best = next((f" The best {search.split} {search.metric} is {each}." for each in scores), "")
    return f"Searched {progress(search)}.{best}"


def progress(search: Search) -> str:
    counts = Counter(trial.status for trial in search.trials)
    statuses = ", ".join(f"{counts[each]} {each}" for each in get_args(Status) if counts[each])
    if search.is_done:
        return f"{counted(len(search.trials), 'trial')} ({statuses})"
    return f"{len(search.trials)} of {counted(search.draws, 'trial')} ({statuses})"


def search_notes(search: Search) -> Iterator[str]:
    if not search.is_done:
        yield f"The search is not over, at {progress(search)}. The same command goes on."
    elif search.confirmation:
        yield f"The search made {progress(search)}. {search.confirmation.verdict}"
    else:
        yield f"The search made {progress(search)}. Unconfirmed, its best score is flattering."


def finalists_table(search: Search) -> Table:
    """Of a search that has been confirmed."""
    assert search.confirmation is not None
    finalists, found = search.confirmation.finalists, {t.name: t.score for t in search.trials}
    digits = _digits(finalists)

    def difference(each: Finalist) -> str:
        if each.difference is None:
            return "default" if each.name == search.trials[0].name else ""
        ends = ", ".join(digits(end, "+") for end in each.interval or ())
        return digits(each.difference, "+") + f" [{ends}]" * bool(ends)

    heading = f"{search.split} {search.metric} {'↓' if search.mode == 'min' else '↑'}"
    columns = [
        Column("setting", [each.name for each in finalists]),
        Column(heading, [digits(found[each.name] or 0) for each in finalists], True),
        Column("confirmed", [digits.spread(Spread.of(each.scores)) for each in finalists], True),
        Column(f"difference [{_CONFIDENCE:.0%}]", list(map(difference, finalists)), True),
    ]
    return Table(columns, notes=list(search_notes(search)))

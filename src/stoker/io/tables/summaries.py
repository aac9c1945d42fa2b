"""Finds a row that is a statistic of other rows, in more columns than chance would have it.

A guess is a row and the body that it may sum up: the rows above it, below it, or all but a few
around it. Its evidence is the log of how much likelier the row's cells are as a statistic than as a
sample. Each guess pays for being one of many, so a long table raises no more alarms than a short.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

_CERTAIN = math.log(20_000)
_WORD = math.log(1000)  # what a label such as "Total" adds
_CHOICE = math.log(4)  # what it costs that any of several statistics would do
_BLOCK = 9  # the most rows of statistics that stand together
_FEWEST = 4  # rows, which say too little of their spread if they are fewer
_SHORT = 50_000  # rows, beyond which no search is made that would sort or copy them all
_NEAR = 500  # from either end, each of so many rows is tried. Between them, only suspects are
_SUSPECTS, _TRIED, _GROUPS = 32, 16, 24
_SUM, _MEAN, _MEDIAN, _COUNT = "sum", "mean", "median", "count"
_EXTREMES = ("minimum", "maximum")


class Summary(NamedTuple):
    row: int
    statistic: str
    columns: Ints
    rows: int
    """How many it sums up."""


class Marks(NamedTuple):
    """What the rest of each row says."""

    oddness: NDArray[np.float32]
    """The evidence of its rarest trait, such as a gap or a word among numbers."""
    is_worded: Flags
    """It has a label such as "Total"."""
    codes: Sequence[Ints]
    """For each column of text, a number for each value, or -1 for a gap."""


class _Guess(NamedTuple):
    row: int
    start: int
    stop: int
    """The body is all rows but those from `start` to `stop`."""
    cost: float
    statistic: str
    agree: Flags
    chances: Floats
    """For each column, that a sample would come as near."""
    is_explained: Flags
    """By any statistic."""


def find_summary(values: Floats, marks: Marks) -> Summary | None:
    """`values` is (rows, columns), with NaN for a gap."""
    with np.errstate(all="ignore"):
        whole = _Grid(values, marks)
        every = np.arange(len(values))
        searches = [(_Grid.block, every), (_Grid.subtotal, every), (_Grid.subtotal, every[::-1])]
        # A total in one place would spoil the statistics in another.
        searches += [(_Grid.block, rows) for rows in whole.without_outliers()]
        for search, rows in searches:
            if found := search(whole if rows is every else whole.part(rows[:_SHORT])):
                return found._replace(row=int(rows[found.row]))
    return None


def _first(pair: tuple[Any, ...]) -> Any:
    return pair[0]


class _Grid:
    def __init__(self, values: Floats, marks: Marks) -> None:
        self.values, self.marks = values, marks

    def part(self, rows: slice | Ints) -> "_Grid":
        odd, worded, codes = self.marks
        return _Grid(self.values[rows], Marks(odd[rows], worded[rows], [c[rows] for c in codes]))

    def block(self) -> Summary | None:
        """Rows with several statistics of one body speak for each other."""
        blocks: dict[tuple[int, int], dict[int, tuple[float, Summary]]] = defaultdict(dict)
        costs: dict[tuple[int, int], float] = {}
        for guess in self.likeliest(*self._guesses()):
            body, (evidence, found) = (guess.start, guess.stop), self.weigh(guess)
            costs[body] = min(costs.get(body, math.inf), guess.cost)
            has_body = found.rows >= _FEWEST or self.marks.is_worded[found.row]
            if has_body and evidence > blocks[body].get(found.row, (_CHOICE,))[0]:
                blocks[body][found.row] = evidence, found
        totals = {
            body: sum(each - _CHOICE for each, _ in rows.values()) - costs[body]
            for body, rows in blocks.items()
            if rows
        }
        if not totals or totals[best := max(totals, key=totals.__getitem__)] < _CERTAIN:
            return None
        return blocks[best][min(blocks[best])][1]

    def without_outliers(self) -> Iterator[Ints]:
        """The rows but the farthest, then but two and three, while those stand far apart."""
        if not 2 * _FEWEST <= len(self.values) <= _SHORT:
            return
        far = self._suspects()[0][:3]
        rest = np.delete(self.values, far, 0)
        low, high = np.fmin.reduce(rest, 0), np.fmax.reduce(rest, 0)
        is_apart = np.abs(self.values[far] - (low + high) / 2) > high - low
        for count in np.flatnonzero(2 * is_apart.sum(1) >= len(low)) + 1:
            yield np.delete(np.arange(len(self.values)), far[:count])

    def _guesses(self) -> tuple[Ints, Ints, Ints, Floats]:
        """Each one's row, the start and stop of what its body leaves out, and its cost."""
        count = len(self.values)
        far, central = self._suspects()
        near = np.arange(min(_NEAR, count))
        rows = np.unique(np.r_[near, count - 1 - near, far, central])
        anywhere = math.log(4 * count)
        found = [
            np.broadcast_arrays(rows, start, stop, anywhere)
            for start, stop in ((rows, count), (0, rows + 1), (rows, rows + 1))
        ]
        size, place = np.tril_indices(min(_BLOCK, count - 1))  # each row of each size of block
        cost = np.log(4 * (size + 1) ** 2)
        found.append(np.broadcast_arrays(place, 0, size + 1, cost))
        found.append(np.broadcast_arrays(count - 1 - place, count - 1 - size, count, cost))
        for row in {*far[:2], *central[:1], self._marked(slice(None)).argmax()}:
            start, stop = np.maximum(row - place, 0), np.minimum(row - place + size + 1, count)
            for each in (row, start, stop - 1):
                found.append(np.broadcast_arrays(each, start, stop, anywhere + cost))
        rows, start, stop, cost = map(np.concatenate, zip(*found, strict=True))
        return rows, start, stop, cost

    def _suspects(self) -> tuple[Ints, Ints]:
        """The rows that lie farthest from the mean, and nearest to it, with the most so first."""
        distances = np.zeros(len(self.values), np.float32)
        for column in self.values.T:
            known = ~np.isnan(column)
            apart = np.abs(column - column.sum(where=known) / known.sum(), dtype=np.float32)
            if (usual := apart.sum(where=known) / known.sum()) > 0:
                np.fmax(distances, apart / usual, out=distances)
        some = min(_SUSPECTS, len(distances) - 1)
        # Only those are sorted that pass the bounds of a sample.
        bounds = np.sort(distances[:: 1 + len(distances) // 10_000])[[some, -some]]
        central, far = (
            np.flatnonzero(distances <= bounds[0]),
            np.flatnonzero(distances >= bounds[1]),
        )
        return far[np.argsort(-distances[far])[:some]], central[
            np.argsort(distances[central])[:some]
        ]

    def subtotal(self) -> Summary | None:
        """The first of several that each sum up a group too small to be sure of alone."""
        start, total, first, seen = 0, 0.0, None, set()
        for _ in range(_GROUPS):
            links = []
            for skip in range(_BLOCK - 3):  # over further statistics, or a group of one
                part = self.part(slice(start + skip, start + skip + (50 if skip else _NEAR)))
                if not len(sizes := np.arange(2, len(part.values))):
                    break
                cost = np.log(sizes * (sizes - 1)) + (2.5 if skip else 0.5)
                # Another statistic may stand between the group and its row.
                rows, sizes = np.r_[sizes, sizes[1:]], np.r_[sizes, sizes[:-1]]
                cost = np.r_[cost, cost[:-1] + 2]
                ends = np.full_like(rows, len(part.values))
                names = [first.statistic] if first else [_SUM, _MEAN]
                for guess in part.likeliest(rows, sizes, ends, cost, names, -1):
                    evidence, found = part.weigh(guess)
                    links.append((evidence - guess.cost, found._replace(row=skip + found.row)))
                if any(gain > 2 for gain, _ in links):
                    break
            if not links or (best := max(links, key=_first))[0] < -1:
                return None
            gain, found = best
            # A pattern that comes again, as the numbers 1, 2, 3 of replicates do, is nothing new.
            if (cells := self.values[start + found.row, found.columns].tobytes()) in seen:
                gain = min(gain, 0)
            seen.add(cells)
            total, start = total + gain, start + found.row + 1
            if first and total > _CERTAIN:
                return first
            first = first or found
        return None

    def likeliest(
        self,
        rows: Ints,
        start: Ints,
        stop: Ints,
        cost: Floats,
        names: Sequence[str] = (),
        least: float = 0,
    ) -> Iterator[_Guess]:
        """The few guesses that are worth weighing, from the bodies' moments alone."""
        cells, body = self.values[rows], _statistics(self.values, start, stop)
        count, low, high = body[_COUNT], *(body[name] for name in _EXTREMES)
        spread = body["standard deviation"]
        if not names and len(self.values) <= _SHORT:
            # A row that is the median of the others is also that of all.
            known = np.sort(self.values, 0), np.count_nonzero(~np.isnan(self.values), 0)
            median = np.take_along_axis(known[0], (known[1][None] - 1) // 2, 0)
            body[_MEDIAN] = np.where((stop - start == 1)[:, None], median, np.nan)
        rounding = np.maximum(_half_units(cells), 2e-7 * np.abs(cells))
        grain = _grain(self.values)
        finest = np.maximum(np.minimum(rounding, grain), 2e-7 * np.abs(cells))  # 2.50 reads 2.5
        # Beyond the body's range, samples thin out.
        beyond = np.maximum(np.maximum(cells - low, high - cells) / (high - low), 1)
        density = np.where(beyond > 1, np.minimum(4 / count, 1) / beyond**4, 1) / spread
        is_telling = (count >= 2) & (high > low)
        is_centre = np.abs((low + high) / 2 - cells) <= rounding  # as a designed experiment has
        # The body's cells may be shown with fewer digits than the statistic was taken of.
        lost = 2 * grain * np.sqrt(count) * ((grain < 0.5) | (count >= 10))
        slack = {_SUM: lost, _MEAN: lost / count}
        marked = self._marked(rows) - cost

        tried, is_explained = {}, np.isnan(cells) | ~is_telling
        for name in names or body:
            error = np.abs(cells - body[name])
            agree = error <= rounding * (name != _COUNT) + slack.get(name, 0)
            is_explained |= agree
            chances = 2 * np.maximum(error, finest) * density
            if name in (*_EXTREMES, _MEDIAN):
                chances = np.maximum(chances, 1 / count)
            if name in (_MEAN, _MEDIAN):
                chances[is_centre] = 1
            tried[name] = agree & is_telling, np.minimum(chances, 1)

        found = []
        for name, (agree, chances) in tried.items():
            some = np.flatnonzero(agree.any(1))
            scores = marked[some] - np.log(np.where(agree[some], chances[some], 1)).sum(1)
            best = np.argsort(-scores)[:_TRIED]
            found += [(scores[n], name, some[n]) for n in best if scores[n] > least]
        for _, name, n in sorted(found, reverse=True)[:_TRIED]:
            agree, chances = (each[n] for each in tried[name])
            yield _Guess(rows[n], start[n], stop[n], cost[n], name, agree, chances, is_explained[n])

    def _marked(self, rows: Any) -> Any:
        return np.maximum(self.marks.oddness[rows], _WORD * self.marks.is_worded[rows])

    def weigh(self, guess: _Guess) -> tuple[float, Summary]:
        """Its evidence, less what the table's own regularities account for."""
        row, name = guess.row, guess.statistic
        inside = np.r_[: guess.start, guess.stop : len(self.values)]
        body, cells = self.values[inside[:: -(-len(inside) // 5000)]], self.values[row]
        places = np.flatnonzero(guess.agree & ~self._runs_on(guess))
        found = Summary(int(row), name, places, len(inside))
        is_filled = ~np.isnan(cells)
        own = is_filled & ~guess.is_explained & ~_is_ordered(body)
        is_ordinary = own.any() or any(
            codes[row] >= 0 and 1 < (codes[inside] == codes[row]).sum() < len(inside)
            for codes in self.marks.codes
        )
        # Only a sum is far enough from any sample to tell in one column, beside ordinary cells.
        is_named = self.marks.is_worded[row] and name in (_SUM, _MEAN) and not own.any()
        is_alone = len(places) < 2 and self.marks.oddness[row] < 2
        is_far = (
            name == _SUM and not (np.abs(body[:, places]) >= np.abs(cells[places])).any(0).all()
        )
        if (is_ordinary or is_alone) and not (is_far or is_named):
            return -math.inf, found
        equal = body[:, places] == cells[places]
        if not len(places) or (name in (*_EXTREMES, _MEDIAN) and equal.all(1).any()):
            return -math.inf, found

        around = self.values[:: 1 + len(self.values) // 5000, places]
        others = np.maximum((around == cells[places]).sum(0) - 1, 0) / len(around)
        chances, ties = np.max([guess.chances[places], equal.mean(0), others], 0), equal.sum(0)
        if len(inside) < 2 * _FEWEST:  # so the rows around it tell more of the spread
            deviations = np.nanstd(around, 0)
            chances = np.clip(4 * _grain(around) / deviations, chances, 1)
            chances[_is_ordered(around)] = 1  # in 1, 2, 3, 5, 8, each row sums up two
        if name in (*_EXTREMES, _MEDIAN):
            chances[ties > 2] = 1  # a level of a design, or the end of a scale
        elif name == _MEAN:
            chances[ties > 1 + 3 * len(body) * guess.chances[places]] = 1  # gaps filled with it
        if name in (_MEAN, _MEDIAN, *_EXTREMES) and len(body) > 3:
            spreads = body[:, places].std(0)  # equal ones are those of a design's factors
            chances[np.isclose(spreads[:, None], spreads, 1e-9, 0).sum(0) > 1] = 1
        evidence = -np.log(chances) @ _independence(body[:, places], np.argsort(chances))
        if apart := int(own.sum()):
            evidence -= math.log((apart + 1) * math.comb(apart + len(places), apart))
        if not is_named:
            return float(evidence + self.marks.oddness[row] * (not is_ordinary)), found
        # Under a handful of rows, only the word can tell.
        is_last = (guess.start, guess.stop) == (row, len(self.values)) and row < 2 * _FEWEST
        is_whole = guess.agree[is_filled].all()
        return float(
            evidence + _WORD * (1 + (is_last and row + 3 >= guess.stop and is_whole))
        ), found

    def _runs_on(self, guess: _Guess) -> Flags:
        """The columns in which the next row inwards is the same statistic too, as in 1, 2, 4, 8."""
        count, found = len(self.values), np.zeros_like(guess.agree)
        is_above = guess.stop == count
        may_run = guess.statistic in (_SUM, _COUNT, *_EXTREMES) and (is_above or guess.start == 0)
        if may_run and (count > _FEWEST or not self.marks.is_worded[guess.row]):
            row, start, stop = (
                (guess.row - 1, guess.start - 1, count)
                if is_above
                else (guess.row + 1, 0, guess.stop + 1)
            )
            if start < stop and stop - start < count - 1:
                values = self.values[:, guess.agree]
                bodies = _statistics(values, np.r_[start, guess.start], np.r_[stop, guess.stop])
                errors, before = values[[row, guess.row]] - bodies[guess.statistic]
                found[guess.agree] = np.abs(errors - before) <= 1e-6 * np.abs(values[row])
        return found


def _statistics(values: Floats, start: Ints, stop: Ints) -> dict[str, Floats]:
    """(guesses, columns) of each, over the rows before `start` and from `stop` on."""
    cuts = np.unique(np.r_[0, start, stop, len(values)])
    before, after = np.searchsorted(cuts, start), np.searchsorted(cuts, stop)
    centre = np.nan_to_num(np.fmin.reduce(values[:50], 0))  # or squares would lose their digits
    pieces = np.empty((5, len(cuts) - 1, values.shape[1]))
    for place, column in enumerate(values.T):
        is_gap, shifted = np.isnan(column), column - centre[place]
        shifted[is_gap] = 0
        pieces[0, :, place] = np.diff(cuts) - np.add.reduceat(is_gap, cuts[:-1], dtype=np.int32)
        pieces[1, :, place] = np.add.reduceat(shifted, cuts[:-1])
        pieces[2, :, place] = np.add.reduceat(np.square(shifted, out=shifted), cuts[:-1])
        pieces[3, :, place] = np.fmin.reduceat(column, cuts[:-1])
        pieces[4, :, place] = np.fmax.reduceat(column, cuts[:-1])

    def joined(join: np.ufunc, parts: Floats, nothing: float) -> Floats:
        empty = np.full((1, parts.shape[1]), nothing)
        heads = join.accumulate(np.vstack([empty, parts]))
        tails = join.accumulate(np.vstack([empty, parts[::-1]]))[::-1]
        return np.asarray(join(heads[before], tails[after]))

    count, total, squares = (joined(np.add, each, 0) for each in pieces[:3])
    variance = (squares - total**2 / count) / (count - 1)
    return {
        _SUM: total + count * centre,
        _MEAN: total / count + centre,
        "standard deviation": np.sqrt(variance),
        "population's standard deviation": np.sqrt(variance * (count - 1) / count),
        _EXTREMES[0]: joined(np.fmin, pieces[3], np.nan),
        _EXTREMES[1]: joined(np.fmax, pieces[4], np.nan),
        _COUNT: count,
    }


def _half_units(values: Floats) -> Floats:
    """Half of the last decimal place of each, which is how far rounding may have moved it."""
    halves, scaled = np.full(values.shape, 0.5), np.abs(values)
    for _ in range(9):
        if not (has_more := np.abs(scaled - np.rint(scaled)) > 1e-12 * scaled).any():
            break
        halves[has_more] /= 10
        scaled = scaled * 10
    return np.asarray(halves * (1 + 1e-9))


def _grain(values: Floats) -> Floats:
    """The usual half unit of each column."""
    return np.asarray(np.median(_half_units(values[:50]), 0))


def _is_ordered(body: Floats) -> Flags:
    """The columns that count the rows or name their groups, and so have no statistic."""
    steps = np.diff(body, axis=0)
    return np.asarray(~(steps < 0).any(0) & (len(body) > 5) & ~(body % 1 > 0).any(0))


def _independence(body: Floats, order: Ints) -> Floats:
    """For each column, from 1 down to 0 if it follows one that is earlier in `order`."""
    if body.shape[1] < 2 or len(body) < 4:
        return np.ones(body.shape[1])
    filled = np.where(np.isnan(body), np.fmin.reduce(body, 0), body)
    ranks = [np.searchsorted(np.sort(column), column) for column in filled.T]
    shared = np.nan_to_num(np.corrcoef(ranks)) ** 2
    places = np.argsort(order)
    return np.asarray(np.sqrt(1 - np.minimum(shared * (places < places[:, None]), 1).max(1)))

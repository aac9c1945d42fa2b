"""Comparisons and lists of runs, as tables for people and as records for programs."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stoker.report.comparison import (
    Comparison,
    Question,
    compare_runs,
    metric_names,
    usual_metrics,
    with_class,
)
from stoker.report.formats import Column, Digits, Table, counted, duration, rounded
from stoker.report.settings import UNSET, Setting, differing_keys, gather, sample_sets, untold_keys
from stoker.report.statistics import CONFIDENCE
from stoker.report.tuning import search_notes
from stoker.runs.listing import STATUSES, Run
from stoker.runs.selection import runs_root

if TYPE_CHECKING:
    import pandas as pd

_SPLIT_NAMES = {"valid": "validation"}
_LONGEST_ERROR = 70


def compare(
    *patterns: str | Path | Sequence[str | Path],
    baseline: str | Path | None = None,
    metric: str | Sequence[str] = (),
    mode: str | None = None,
    epoch: str = "best",
    all_versions: bool = False,
    split: str | None = None,
    runs: str | Path | None = None,
) -> "pd.DataFrame":
    """The table of `stoker compare`, with a row for each setting and its notes in `attrs`.

    `patterns` are gitignore-style, or paths. The first `metric` ranks the settings and is tested
    against the `baseline`; `mode` is "min" or "max". `epoch` is "best" or "last". With
    `all_versions`, settings that a newer version has superseded are ranked and tested too.
    `split` names the one to report and to test on, in place of the test data.
    """
    import pandas as pd

    metrics = [metric] if isinstance(metric, str) else metric
    lists = ([each] if isinstance(each, str | Path) else each for each in patterns)
    words = [str(pattern) for each in lists for pattern in each]
    question = Question(
        words, str(baseline) if baseline else None, metrics, mode, epoch, all_versions, split
    )
    comparisons = compare_runs(runs_root(runs), question)
    table = pd.DataFrame([row for each in comparisons for row in flat_records(each)])
    table.attrs["notes"] = [note for each in comparisons for note in notes(each)]
    table.attrs["searches"] = [each.search.to_json() for each in comparisons if each.search]
    return table


def results_table(comparison: Comparison, keys: Sequence[str] | None = None) -> Table:
    settings, arrow = comparison.settings, "↓" if comparison.mode == "min" else "↑"
    if keys is None:  # a search has too many to give twice
        keys = untold_keys(settings) if comparison.search else differing_keys(settings)
    columns = [
        Column("#", [str(comparison.ranks.get(each, UNSET)) for each in settings], True),
        Column("setting", [comparison.label(each) for each in settings]),
        *(Column(key, [each.value(key) for each in settings]) for key in keys),
        Column("n", [_count(each) for each in settings], True),
    ]
    if max((sets := sample_sets(settings, comparison.split)).values()) > 1:
        columns.append(Column(f"{comparison.split} set", [str(sets[s]) for s in settings], True))
    if len(_positives(comparison)) > 1:
        columns.append(Column("positive", [each.positive or "" for each in settings]))
    shown = [(split, comparison.metric) for split in comparison.splits]
    shown += [(comparison.split, metric) for metric in comparison.metrics[1:]]
    for split, metric in shown:
        spreads = [each.spread(split, metric) for each in settings]
        digits = Digits.for_spreads(spreads)
        heading = f"{split} {comparison.named(metric)}" + f" {arrow}" * (
            (split, metric) == shown[0]
        )
        columns.append(Column(heading, [digits.spread(spread) for spread in spreads], True))
    if any(each.successor for each in settings):
        columns.append(Column("superseded by", [each.successor or "" for each in settings]))
    if comparison.differences:
        columns += _difference_columns(comparison)
    return Table(columns, comparison.title, list(notes(comparison)))


def digits_of(comparison: Comparison) -> Digits:
    """For the reported score, and differences in it."""
    split, metric = comparison.split, comparison.metric
    return Digits.for_spreads(each.spread(split, metric) for each in comparison.settings)


def verdict_of(comparison: Comparison, setting: Setting) -> str | None:
    if difference := comparison.differences.get(setting):
        return difference.verdict or f"no verdict: {difference.obstacle}"
    return "baseline" if setting is comparison.baseline else None


def notes(comparison: Comparison) -> Iterator[str]:
    """What a reader needs in order not to be misled by the table."""
    settings, metric = comparison.settings, comparison.named(comparison.metric)
    units = sorted({_unit(each) for each in settings if each.units > 1})
    if units:
        yield f"Mean ± standard deviation over {', or '.join(units)}."
    ranked_on = _SPLIT_NAMES.get(comparison.ranked_on, comparison.ranked_on)
    if len(settings) > 1 and comparison.ranked_on in comparison.splits:
        better = "lower" if comparison.mode == "min" else "higher"
        yield f"Ranked on {ranked_on} {metric} at the {comparison.epoch} epoch; {better} is better."
    elif len(settings) > 1 and comparison.splits:
        yield "Not ranked: there is no validation data, and choosing on test would bias its scores."
    if comparison.asked_split == comparison.ranked_on:
        yield "Validation chose the weights, so its scores flatter them."
    elif comparison.splits == [comparison.ranked_on]:
        yield (
            "Test data is scored only with the chosen weights, so the last epoch has no test score."
            if comparison.epoch == "last"
            else "There is no test data. Validation chose the weights, so its scores flatter them."
        )
    for split in comparison.splits:
        if max(sample_sets(settings, split).values()) > 1:
            yield f"Scores on different {_SPLIT_NAMES.get(split, split)} sets cannot be compared."
    if len(_positives(comparison)) > 1:
        yield "Scores of different positive classes are not ranked or tested against each other."
    yield from _method(comparison)
    if (baseline := comparison.baseline) and baseline.successor:
        yield f"The baseline is {comparison.label(baseline)}, though {baseline.successor} is newer."
    if comparison.set_aside:
        yield "Superseded settings are not ranked or tested, unless you pass --all-versions."
    left_out = Counter(run.status for each in settings for run in each.runs if not run.is_finished)
    if left_out:
        counts = ", ".join(f"{count} {status}" for status, count in left_out.items())
        bias = " A setting looks better without its failures." if "failed" in left_out else ""
        yield f"Runs left out: {counts}.{bias}"
    if comparison.pruned:
        yield f"Not ranked: {counted(len(comparison.pruned), 'pruned setting')}. See `stoker list`."
    if search := comparison.search:
        if search.confirmation and search.confirmation.winner not in (None, search.ranked[0].name):
            yield f"Of the search's trials {search.winner} won, as it did best when trained again."
        yield from search_notes(search)


def records(comparison: Comparison) -> list[dict[str, Any]]:
    """Every metric of every setting, unrounded."""
    keys, found = differing_keys(comparison.settings), []
    for setting in comparison.settings:
        spreads = {
            split: {name: setting.spread(split, name) for name in metric_names(setting.finished)}
            for split in comparison.splits
        }
        record: dict[str, Any] = {
            "name": setting.name,
            "config": {key: _typed(setting.value(key)) for key in keys},
            "rank": comparison.ranks.get(setting),
            "superseded_by": setting.successor,
            "n": setting.units,
            "finished": len(setting.finished),
            "runs": len(setting.runs),
            "directory": setting.directory,
            "metric": comparison.metric,
            **({} if setting.positive is None else {"positive": setting.positive}),
            "metrics": {
                split: {name: vars(spread) for name, spread in values.items() if spread}
                for split, values in spreads.items()
            },
        }
        found.append(record | _against_baseline(comparison, setting))
    return found


def flat_records(comparison: Comparison) -> list[dict[str, Any]]:
    """The records with a column for each value: `test_mae`, `test_mae_std` and so on."""
    rows = []
    for record in records(comparison):
        row: dict[str, Any] = {}
        for key, value in record.items():
            if key == "metrics":
                for split, spreads in value.items():
                    for name, spread in spreads.items():
                        row[f"{split}_{name}"] = spread["mean"]
                        row[f"{split}_{name}_std"] = spread["std"]
            else:
                row |= value if key == "config" else {key: value}
        rows.append(row)
    return rows


def _against_baseline(comparison: Comparison, setting: Setting) -> dict[str, Any]:
    if (verdict := verdict_of(comparison, setting)) is None:
        return {}
    found: dict[str, Any] = dict.fromkeys(("pairs", "difference", "low", "high", "p"))
    if difference := comparison.differences.get(setting):
        found |= {"pairs": len(difference.pairs), "difference": difference.mean}
        found |= asdict(difference.interval) if difference.interval else {}
    return found | {"verdict": verdict}


def _difference_columns(comparison: Comparison) -> list[Column]:
    digits, cells = digits_of(comparison), []
    for setting in comparison.settings:
        difference, text = comparison.differences.get(setting), ""
        if difference and difference.mean is not None:
            text = digits(difference.mean, "+")
        if difference and (interval := difference.interval):
            text += f" [{digits(interval.low, '+')}, {digits(interval.high, '+')}]"
        cells.append(text)
    verdicts = [verdict_of(comparison, each) or "" for each in comparison.settings]
    return [Column(f"difference [{CONFIDENCE:.0%}]", cells, True), Column("verdict", verdicts)]


def _method(comparison: Comparison) -> Iterator[str]:
    tested = sum(each.interval is not None for each in comparison.differences.values())
    if (baseline := comparison.baseline) and tested:
        test = "fold (corrected resampled t-test)" if baseline.has_folds else "seed (t-test)"
        several = f", and corrected for {tested} comparisons (Bonferroni)" if tested > 1 else ""
        yield (
            f"Differences are in {_SPLIT_NAMES.get(comparison.split, comparison.split)} "
            f"{comparison.named(comparison.metric)} from {comparison.label(baseline)}, "
            f"paired by {test}{several}."
        )
        if not baseline.has_folds:
            yield "The intervals cover the luck of the seed, not that of this one split."


def _positives(comparison: Comparison) -> set[str | None]:
    """Of the metrics that are shown."""
    settings = [each for each in comparison.settings if each.finished]
    return {each.positive for each in settings if any(map(each.positive_in, comparison.metrics))}


def _unit(setting: Setting) -> str:
    if not setting.has_folds:
        return "seeds"
    return "folds" if len(setting.finished) == setting.units else "folds, with seeds averaged first"


def _count(setting: Setting) -> str:
    done, asked = len(setting.finished), len(setting.runs)
    runs = str(done) if done == asked else f"{done}/{asked}"
    if not setting.has_folds:
        return runs
    if asked == len({run.fold for run in setting.runs}):
        return f"{runs} folds"
    return f"{counted(setting.units, 'fold')}, {runs} runs"


def _typed(value: str) -> Any:
    """Numbers and truth values as such, so that a sweep can be sorted and plotted."""
    try:
        parsed = json.loads(value)
    except ValueError:
        return None if value == UNSET else value
    return parsed if isinstance(parsed, int | float) and json.dumps(parsed) == value else value


def runs_table(runs: Sequence[Run]) -> Table:
    metrics, changes, named = _headline_metrics(runs), {}, {}
    for settings in _by_group(runs):
        first = next((each for each in settings if each.heeds("model")), settings[0])
        keys = untold_keys(settings)
        for each in settings:
            changed = (k for k in keys if each.heeds(k) and each.value(k) != first.value(k))
            own = [f"{key}={each.value(key)}" for key in changed]
            for run in each.runs:
                metric, changes[run.name] = metrics[run.name], " ".join(own)
                named[run.name] = with_class(metric, each.positive_in(metric))
    splits = dict.fromkeys(split for run in runs for split in run.scores if split != "train")
    monitored = {str(run.section("monitor").get("split", "valid")) for run in runs}
    columns = [
        Column("run", [run.name for run in runs]),
        Column("status", [run.status for run in runs]),
        Column("superseded by", [run.successor or "" for run in runs]),
        Column("steps", [_progress(run) for run in runs], True),
        Column("metric", [named[run.name] if splits.keys() & run.scores else "" for run in runs]),
        *(
            Column(split, [_score(run, split, metrics[run.name]) for run in runs], True)
            for split in sorted(splits, key=lambda split: (split not in monitored, split == "test"))
        ),
        Column("train loss", [_score(run, "train", "loss") for run in runs], True),
        Column("time", [duration(s) if (s := run.number("seconds")) else "" for run in runs], True),
        Column("started", [_text(run, "started")[:16].replace("T", " ") for run in runs]),
        Column("changes", [changes[run.name] for run in runs]),
        Column("tags", [", ".join(run.tags.names) for run in runs]),
        Column("note", [_shortened(run.tags.note) for run in runs]),
        Column("error", [_shortened(_text(run, "error")) for run in runs]),
    ]
    counts = Counter(run.status for run in runs)
    by_status = ", ".join(f"{counts[status]:,} {status}" for status in STATUSES if counts[status])
    filled = [column for column in columns if any(column.cells)]
    return Table(filled, notes=[f"{counted(len(runs), 'run')}: {by_status}."])


def run_records(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Each with the keys that differ within its group."""
    configs: dict[str, dict[str, Any]] = {}
    for settings in _by_group(runs):
        keys = [key for key in differing_keys(settings) if key != "seed"]
        for each in settings:
            config = {key: _typed(each.value(key)) for key in keys}
            configs |= {run.name: config for run in each.runs}
    return [
        {
            "name": run.name,
            "directory": str(run.folder.path),
            "status": run.status,
            "superseded_by": run.successor,
            "seed": run.seed,
            "fold": run.fold,
            **{key: run.number(key) for key in ("steps", "total_steps", "seconds")},
            **{key: _text(run, key) or None for key in ("started", "error")},
            **({} if run.positive is None else {"positive": run.positive}),
            **({"tags": list(run.tags.names)} if run.tags.names else {}),
            **({"note": run.tags.note} if run.tags.note else {}),
            "config": configs[run.name],
            "metrics": run.scores,
        }
        for run in runs
    ]


def flat_run_records(runs: Sequence[Run]) -> list[dict[str, Any]]:
    records = run_records(runs)
    for record in records:
        config, scores = record.pop("config"), record.pop("metrics")
        record |= {"tags": ",".join(record["tags"])} if "tags" in record else {}
        record |= {f"config.{key}" if key in record else key: each for key, each in config.items()}
        record |= {f"{split}_{k}": each for split in scores for k, each in scores[split].items()}
    return records


def _by_group(runs: Sequence[Run]) -> list[list[Setting]]:
    """In the order of the runs."""
    places, groups = {run.name: place for place, run in enumerate(runs)}, defaultdict(list)
    for setting in sorted(gather(runs), key=lambda setting: places[setting.runs[0].name]):
        groups[setting.group].append(setting)
    return list(groups.values())


def _headline_metrics(runs: Sequence[Run]) -> dict[str, str]:
    """For each run, the metric that would rank its experiment."""
    alike = defaultdict(list)
    for run in runs:
        alike[run.version].append(run)
    chosen = [(usual_metrics(members)[0], members) for members in alike.values()]
    return {run.name: metric for metric, members in chosen for run in members}


def _score(run: Run, split: str, metric: str) -> str:
    score = run.scores.get(split, {}).get(metric)
    return "" if score is None else rounded(score)


def _progress(run: Run) -> str:
    steps, total = run.number("steps"), run.number("total_steps")
    if steps is None:
        return ""
    return f"{steps:,}" if total in (None, steps) else f"{steps:,}/{total:,}"


def _text(run: Run, key: str) -> str:
    return str(run.record.get(key) or "")


def _shortened(error: str) -> str:
    line = error.partition("\n")[0]
    return line if len(line) <= _LONGEST_ERROR else f"{line[: _LONGEST_ERROR - 1]}…"

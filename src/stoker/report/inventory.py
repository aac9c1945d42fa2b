"""Runs one by one, as `stoker list` shows them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from stoker.report.comparison import usual_metrics
from stoker.report.formats import Column, Table
from stoker.report.numbers import brief, counted, duration
from stoker.runs.listing import STATUSES, Run

_LONGEST_ERROR = 70


def inventory_table(runs: Sequence[Run]) -> Table:
    metrics = _headline_metrics(runs)
    columns = [
        Column("run", [run.name for run in runs]),
        Column("status", [run.status for run in runs]),
        Column("superseded by", [run.successor or "" for run in runs]),
        Column("steps", [_progress(run) for run in runs], True),
        Column("metric", [metrics[run.name] if run.scores else "" for run in runs]),
        *(
            Column(split, [_score(run, split, metrics[run.name]) for run in runs], True)
            for split in ("valid", "test")
        ),
        Column("time", [duration(s) if (s := run.number("seconds")) else "" for run in runs], True),
        Column("started", [_text(run, "started")[:16].replace("T", " ") for run in runs]),
        Column("error", [_shortened(_text(run, "error")) for run in runs]),
    ]
    counts = Counter(run.status for run in runs)
    tally = ", ".join(f"{counts[status]:,} {status}" for status in STATUSES if counts[status])
    filled = [column for column in columns if any(column.cells)]
    return Table(filled, notes=[f"{counted(len(runs), 'run')}: {tally}."])


def inventory_record(run: Run) -> dict[str, Any]:
    return {
        "name": run.name,
        "directory": str(run.folder.path),
        "status": run.status,
        "superseded_by": run.successor,
        "seed": run.seed,
        "fold": run.fold,
        **{key: run.number(key) for key in ("steps", "total_steps", "seconds")},
        **{key: _text(run, key) or None for key in ("started", "error")},
        "metrics": run.scores,
    }


def flat_inventory_record(run: Run) -> dict[str, Any]:
    record = inventory_record(run)
    scores = record.pop("metrics")
    return record | {
        f"{split}_{name}": scores[split][name] for split in scores for name in scores[split]
    }


def _headline_metrics(runs: Sequence[Run]) -> dict[str, str]:
    """For each run, the metric that would rank its experiment."""
    alike = defaultdict(list)
    for run in runs:
        alike[run.version].append(run)
    chosen = [(usual_metrics(members)[0], members) for members in alike.values()]
    return {run.name: metric for metric, members in chosen for run in members}


def _score(run: Run, split: str, metric: str) -> str:
    score = run.scores.get(split, {}).get(metric)
    return "" if score is None else brief(score)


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

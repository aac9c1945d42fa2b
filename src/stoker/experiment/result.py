"""What a run came to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from stoker.runs.folder import Record, RunFolder, as_json
from stoker.runs.metric_log import Row, history, read_rows
from stoker.terminal import printable

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Result:
    directory: Path | None
    status: str
    steps: int
    metrics: dict[str, dict[str, float]]
    """Of the chosen weights, for `valid` and `test` where there are any."""
    best_step: int | None
    """The step of the chosen weights. None without validation, when they are the last."""
    exact: bool
    reused: bool = False
    """Whether an earlier, identical run stood in, so that nothing was trained."""
    rows: Sequence[Row] = field(default=(), repr=False, compare=False)
    """The metric log, where there is no folder to hold it."""
    error: BaseException | None = field(default=None, repr=False, compare=False)
    """Why a run of several failed."""

    @classmethod
    def of(cls, folder: RunFolder | None, record: Record, **more: Any) -> Self:
        metrics = {
            split: {name: math.nan if value is None else value for name, value in scores.items()}
            for split, scores in record["metrics"].items()
        }
        directory = folder.path if folder else None
        status, steps = record["status"], record["steps"]
        return cls(directory, status, steps, metrics, record["best_step"], record["exact"], **more)

    @cached_property
    def history(self) -> "pd.DataFrame":
        """Every logged value, in the columns step, epoch, split, metric and value."""
        return history(
            read_rows(RunFolder(self.directory).metrics) if self.directory else self.rows
        )

    def _repr_pretty_(self, printer: Any, _is_cycle: bool) -> None:
        """One line in IPython, so that a list of results stays short."""
        from stoker.callbacks.progress import scores

        best = [f"{split} {scores(values, 2)}" for split, values in self.metrics.items()]
        printer.text(f"<{' | '.join([self._headline(), *best])}>")

    def _repr_html_(self) -> str:
        import pandas as pd

        from stoker.callbacks.progress import number

        table = pd.DataFrame(self.metrics).to_html(float_format=number, na_rep="", max_rows=20)
        return f"<p>{escape(self._headline())}</p>{table if self.metrics else ''}"

    def _headline(self) -> str:
        cause = f": {self.error}" if self.error else ""
        name = printable(str(self.directory or "The run"))
        return f"{name} {self.status} after {self.steps:,} steps{cause}"

    def to_json(self) -> dict[str, Any]:
        return {
            "directory": self.directory and str(self.directory),
            "status": self.status,
            "steps": self.steps,
            "metrics": as_json(self.metrics),
            "reused": self.reused,
        } | ({"error": str(self.error)} if self.error else {})

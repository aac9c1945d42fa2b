"""Several runs that predict as one model: an experiment's, or a blend of trials."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import tee
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from stoker.config.scoring import Output, metric_kind
from stoker.data.opened import Part
from stoker.errors import ConfigError
from stoker.experiment.console import speaking
from stoker.inference.trained import TrainedModel, check_output, margins_for, tell_trained_on
from stoker.metrics.decisions import Decision
from stoker.report.comparison import metric_names
from stoker.report.settings import Setting
from stoker.runs.listing import Run
from stoker.runs.predictions import Predictions
from stoker.runs.rescoring import Outcomes, Unsuited, scorer
from stoker.state.randomness import borrowed_generators
from stoker.tasks.catalog import given_options
from stoker.tasks.family import Infer, Samples
from stoker.tasks.outputs import OutputForm, joint_form
from stoker.tasks.supervised import Supervised

_REMARKS = "unfamiliar"
"""A last column that says what is odd about a sample. A table without any remarks lacks it."""
T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ensemble:
    """Each member prepares the data as it was trained to, and then their answers are averaged."""

    members: Sequence[TrainedModel]
    """One that is there several times has that much more weight."""
    valid: Predictions | None = field(default=None, repr=False, compare=False)
    """For one that validation has chosen: as `Blend.valid`."""

    def __repr__(self) -> str:
        return f"<Ensemble of {len(self.members)} runs, such as {self.members[0]}>"

    def predict(
        self,
        data: Any,
        output: Output = "prediction",
        *,
        interval: float | None = None,
        **options: Any,
    ) -> Any:
        """As `TrainedModel.predict`. A class is that with the highest mean probability."""
        check_output(output)
        margins = margins_for(self.members, output, interval, self.valid)
        first = self.members[0]
        options = given_options(first.config, options)
        mean = self._mean(first.query(data, output, options), output, margins)
        return first.answer(margins.clipped(mean) if margins else mean, options)

    def _mean(self, data: Any, output: Output, margins: Any = None) -> Any:
        first = self.members[0]
        with first.code.active(), borrowed_generators():
            task = first.family.task(first.config)
        if task.predicts_embeddings and output != "probabilities":
            return self._search(data, output)
        if output == "raw":
            self._needs_one("raw outputs are on each member's own scale")
        copies = _copies(data, len(self.members) + 1)
        if isinstance(task, Supervised) and self._gives_classes(task, next(copies)):
            return self._classify(copies, output, task)
        own = {id(each): margins and margins.of_run(n) for n, each in enumerate(self.members)}
        return _combined(self._each(lambda run: run.predicted(next(copies), output, own[id(run)])))

    def _each(self, work: Callable[[TrainedModel], T]) -> list[T]:
        """Once for each run. The notes on how the data was read come from the first alone."""
        done: dict[int, T] = {}
        for member in self.members:
            if id(member) not in done:
                with speaking(0) if done else nullcontext():
                    done[id(member)] = work(member)
        return [done[id(member)] for member in self.members]

    def export(
        self, path: str | Path, example: Any = None, *, raw: bool = False, format: str = "onnx"
    ) -> dict[str, Any]:
        """As `TrainedModel.export`. One file holds all the members, and gives their average."""
        from stoker.inference.export import export

        join = partial(Ensemble, valid=self.valid)
        return export(self.members, join, path, example, raw=raw, format=format)

    def evaluate(self, data: Any = None, *, split: str | None = None) -> dict[str, float]:
        """As `TrainedModel.evaluate`, in the built-in metrics. On a split, folds keep to theirs."""
        return self.evaluate_with_counts(data, split=split)[0]

    def evaluate_with_counts(
        self, data: Any = None, *, split: str | None = None
    ) -> tuple[dict[str, float], dict[str, int | None]]:
        copies = _copies(data, len(self.members))
        records = self._each(lambda member: self._record(member, next(copies), split))
        folds = defaultdict(list)
        for record in records:
            folds[record.run.fold if data is None else None].append(record)
        means, trained = zip(*map(_averaged, folds.values()), strict=True)
        predictions, first = Predictions.joined(means), records[0]
        count = None if None in trained else sum(trained)
        tell_trained_on(count, len(predictions.table), first.part)
        if self.valid and first.part.split == "valid":
            log.warning("These rows chose the ensemble, so its scores on them flatter it.")
        scores = _scores(Outcomes.of(predictions, first.run.positive), first.run, first.metrics)
        return scores, {"samples": len(predictions.table), "trained_on": count}

    def _record(self, member: TrainedModel, data: Any, split: str | None) -> "_Record":
        run = member.folder and Run.read("", member.folder)
        with member.ready(data, labelled=True, split=split) as (setup, samples):
            table = member.family.record(samples, setup.infer(samples, labelled=True))
            try:
                predictions = None if table is None else Predictions.of(table)
            except ValueError:  # it is a table of something else, such as ranks
                predictions = None
            if not (run and predictions and (part := samples.part) is not None):
                self._needs_one("`stoker compare` gives their mean score, and evaluate scores one")
            decision = Decision.of(dict(member.config), predictions.place_of(run.positive))
            trained = member.trained_among(part)
            return _Record(run, part, predictions, decision, trained, list(setup.metrics))

    def extract(self, *_: Any, **__: Any) -> NoReturn:
        self._needs_one("their embeddings have no common axes")

    extract_with_keys = extract

    def _gives_classes(self, task: Supervised, data: Any) -> bool:
        first = self.members[0]
        if (form := task.stated.under(first.config.output)).kind or form.is_settled:
            return form.has_classes
        with first.ready(data, labelled=False) as (setup, samples):
            setup.infer(samples)("prediction")  # which settles what the run did not save
            return cast(Supervised, setup.task).output.has_classes

    def _search(self, query: Any, output: Output) -> Any:
        """Embeddings laid end to end have the mean of the members' similarities."""

        def embed(member: TrainedModel) -> tuple[Samples, Any]:
            with member.ready(query, labelled=False) as (setup, samples):
                return samples, setup.infer(samples)("raw")

        samples, found = zip(*self._each(embed), strict=True)
        joined = {k: np.hstack([each[k] for each in found]) / len(found) ** 0.5 for k in found[0]}
        return self.members[0].family.predictions(samples[0], Infer(lambda _: joined), output)

    def _classify(self, copies: Iterator[Any], output: Output, task: Supervised) -> Any:
        def answered(member: TrainedModel, samples: Samples, chances: Any, form: OutputForm) -> Any:
            chosen = form.choose(torch.from_numpy(chances)).numpy()
            answers = {"probabilities": chances, "prediction": chosen}
            infer = Infer(answers.__getitem__, form.decision)
            return member.family.predictions(samples, infer, output)

        def classify(member: TrainedModel) -> tuple[Any, OutputForm, Any]:
            with member.ready(next(copies), labelled=False) as (setup, samples):
                if getattr(setup.task, "classes", None) != task.classes:
                    self._needs_one("they were trained on different classes")
                chances = setup.infer(samples)("probabilities")
                form, last[:] = cast(Supervised, setup.task).output, [member, samples]
                return chances, form, _remarks(answered(member, samples, chances, form))

        last: list[Any] = []  # only one member's samples are kept, as they may be large
        chances, forms, remarks = zip(*self._each(classify), strict=True)
        total: Any = sum(each.astype(np.float64) for each in chances)
        mean = (total / len(chances)).astype(chances[0].dtype)
        return _with_remarks(answered(last[0], last[1], mean, joint_form(forms)), remarks)

    def _needs_one(self, reason: str) -> NoReturn:
        folder = self.members[0].folder
        assert folder is not None
        raise ConfigError(
            f"this is the average of {len(self.members)} runs: {reason}. "
            f"Name one of them, such as {folder.path}."
        )


@dataclass(frozen=True)
class _Record:
    """What one member has made of labelled samples."""

    run: Run
    part: Part
    predictions: Predictions
    decision: Decision
    trained: NDArray[np.bool_] | None
    metrics: list[str]


def _averaged(records: Sequence[_Record]) -> tuple[Predictions, int | None]:
    """With how many of the samples any of them has trained on."""
    mean = Predictions.mean([each.predictions for each in records], [each.run for each in records])
    if mean.classes:
        mean.choose(Decision.mean([each.decision for each in records]))
    flags = [each.trained for each in records if each.trained is not None]
    return mean, int(np.any(flags, axis=0).sum()) if len(flags) == len(records) else None


def _scores(outcomes: Outcomes, run: Run, metrics: Sequence[str]) -> dict[str, float]:
    """Those of the run's metrics that a table of predictions gives, with their parts."""
    setting, scores = Setting("", [run]), {}
    for name in dict.fromkeys([*metrics, *metric_names([run])]):
        whole = name.partition("/")[0]
        if metric_kind(whole) and not setting.definition(name):
            with suppress(Unsuited):
                scores[name] = scorer(name)(outcomes)
    if missing := [name for name in metrics if name not in scores]:
        log.warning("Only a single run can be scored in %s.", ", ".join(missing))
    usual = "rmse" if outcomes.probabilities is None else "log_loss"
    return scores or {usual: scorer(usual)(outcomes)}


def _copies(data: Any, count: int) -> Iterator[Any]:
    """An iterator would be used up by the first member."""
    return iter(tee(data, count) if isinstance(data, Iterator) else [data] * count)


def _remarks(answer: Any) -> Any:
    has_any = isinstance(answer, pd.DataFrame) and answer.columns[-1] == _REMARKS
    return answer[_REMARKS].to_numpy(object) if has_any else None


def _with_remarks(answer: Any, remarks: Sequence[Any]) -> Any:
    """Folds saw different rows, so a sample is remarked on where at least half of the runs do."""
    if not (given := [each for each in remarks if each is not None]):
        return answer
    answer = answer if _remarks(answer) is None else answer.iloc[:, :-1]
    texts = np.stack(given)  # (members, samples)
    is_odd = 2 * (texts != "").sum(axis=0) >= len(remarks)
    firsts = texts[(texts != "").argmax(axis=0), np.arange(len(answer))]
    return answer.assign(**{_REMARKS: np.where(is_odd, firsts, "")}) if is_odd.any() else answer


def _combined(answers: Sequence[Any]) -> Any:
    """The mean of amounts, and the commonest of anything else, in the answers' own structure."""
    first = answers[0]
    if isinstance(first, pd.DataFrame):
        names = first.columns if _remarks(first) is None else first.columns[:-1]
        own = [k for k in names if not all(each[k].equals(first[k]) for each in answers)]
        mean = first.assign(**{k: _combined([each[k].to_numpy() for each in answers]) for k in own})
        return _with_remarks(mean, [_remarks(each) for each in answers])
    if isinstance(first, Mapping):
        return {key: _combined([each[key] for each in answers]) for key in first}
    if isinstance(first, tuple):
        return tuple(_combined(parts) for parts in zip(*answers, strict=True))
    if first is None:
        return None
    if any(isinstance(each, list) and not all(map(np.isscalar, each)) for each in answers) or (
        len({np.shape(each) for each in answers}) > 1
    ):
        raise ConfigError(
            "these predictions have no fixed size, so they cannot be averaged. Name one run."
        )
    stacked = np.stack(answers)  # (members, samples, …)
    if np.issubdtype(stacked.dtype, np.inexact):
        return stacked.mean(axis=0)
    votes = np.stack([(stacked == answer).sum(axis=0) for answer in stacked])
    return np.take_along_axis(stacked, votes.argmax(axis=0, keepdims=True), axis=0)[0]

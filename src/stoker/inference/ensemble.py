"""The seeds and folds of an experiment, predicting as one model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import tee
from pathlib import Path
from typing import Any, NoReturn, cast

import numpy as np
import pandas as pd
import torch

from stoker.config.scoring import Output
from stoker.errors import ConfigError
from stoker.experiment.console import speaking
from stoker.inference.trained import TrainedModel, check_output, margins_for
from stoker.state.randomness import borrowed_generators
from stoker.tasks.catalog import given_options
from stoker.tasks.family import Infer
from stoker.tasks.outputs import joint_form
from stoker.tasks.supervised import Supervised

_REMARKS = "unfamiliar"
"""A last column that says what is odd about a sample. A table without any remarks lacks it."""


@dataclass(frozen=True)
class Ensemble:
    """Each member prepares the data as it was trained to, and then their answers are averaged."""

    members: Sequence[TrainedModel]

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
        margins = margins_for(self.members, output, interval)
        first = self.members[0]
        options = given_options(first.config, options)
        mean = self._mean(first.query(data, output, options), output)
        return first.answer(margins.around(mean) if margins else mean, options)

    def _mean(self, data: Any, output: Output) -> Any:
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
        answers = []
        for member in self.members:
            with self._noting(member):
                answers.append(member.predicted(next(copies), output))
        return _combined(answers)

    def export(
        self, path: str | Path, example: Any = None, *, raw: bool = False, format: str = "onnx"
    ) -> dict[str, Any]:
        """As `TrainedModel.export`. One file holds all the members, and gives their average."""
        from stoker.inference.export import export

        return export(self.members, Ensemble, path, example, raw=raw, format=format)

    def evaluate(self, *_: Any, **__: Any) -> NoReturn:
        self._needs_one("`stoker compare` gives their mean score, and evaluate scores one")

    def extract(self, *_: Any, **__: Any) -> NoReturn:
        self._needs_one("their embeddings have no common axes")

    evaluate_with_counts = evaluate
    extract_with_keys = extract

    def _noting(self, member: TrainedModel) -> AbstractContextManager[None]:
        """The notes on how the data was read come from the first member alone."""
        return nullcontext() if member is self.members[0] else speaking(0)

    def _gives_classes(self, task: Supervised, data: Any) -> bool:
        first = self.members[0]
        if (form := task.stated.under(first.config.output)).kind or form.is_settled:
            return form.has_classes
        with first.ready(data, labelled=False) as (setup, samples):
            setup.infer(samples)("prediction")  # which settles what the run did not save
            return cast(Supervised, setup.task).output.has_classes

    def _search(self, query: Any, output: Output) -> Any:
        """Embeddings laid end to end have the mean of the members' similarities."""
        found = []
        for member in self.members:
            with self._noting(member), member.ready(query, labelled=False) as (setup, samples):
                found.append(setup.infer(samples)("raw"))
        joined = {k: np.hstack([each[k] for each in found]) / len(found) ** 0.5 for k in found[0]}
        return member.family.predictions(samples, Infer(lambda _: joined), output)

    def _classify(self, copies: Iterator[Any], output: Output, task: Supervised) -> Any:
        def answered(member: TrainedModel, samples: Any, chances: Any) -> Any:
            form = joint_form(forms)
            chosen = form.choose(torch.from_numpy(chances)).numpy()
            answers = {"probabilities": chances, "prediction": chosen}
            infer = Infer(answers.__getitem__, form.decision)
            return member.family.predictions(samples, infer, output)

        remarks, forms = [], []
        total: Any = 0.0
        for member in self.members:
            data = next(copies)
            with self._noting(member), member.ready(data, labelled=False) as (setup, samples):
                if getattr(setup.task, "classes", None) != task.classes:
                    self._needs_one("they were trained on different classes")
                probabilities = setup.infer(samples)("probabilities")
                forms.append(cast(Supervised, setup.task).output)
                total = total + probabilities.astype(np.float64)
                remarks.append(_remarks(answered(member, samples, probabilities)))
        mean = (total / len(self.members)).astype(probabilities.dtype)
        return _with_remarks(answered(member, samples, mean), remarks)

    def _needs_one(self, reason: str) -> NoReturn:
        folder = self.members[0].folder
        assert folder is not None
        raise ConfigError(
            f"{folder.path.parent} holds {len(self.members)} runs: {reason}. "
            f"Name one of them, such as {folder.path}."
        )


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

"""Gives a long pass over data the kernels that training would have."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, cast

from stoker.data.loaders import count_samples, is_stream
from stoker.engine.fast.linear import with_one_dnn
from stoker.experiment.build import Setup
from stoker.experiment.shortcuts import prefers_one_dnn
from stoker.tasks.family import Samples

F = TypeVar("F", bound=Callable[..., Any])

_LONG = 100_000  # samples. A shorter pass has little to gain, and keeps the bits of validation.


def quickest(work: F, setup: Setup, samples: Samples) -> F:
    if is_stream(samples.data) or count_samples(samples.data) < _LONG:
        return work
    config = setup.config.model_copy(update={"micro_batch": setup.config.eval_batch_size})
    return cast(F, with_one_dnn(work)) if prefers_one_dnn(replace(setup, config=config)) else work

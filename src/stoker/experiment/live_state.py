"""Objects from Python that several runs are given: each run meets them as the first one did."""

import copy
from collections.abc import Iterator, Sequence

from stoker.config.components import leaves
from stoker.config.writing import is_live
from stoker.errors import ConfigError
from stoker.experiment.plan import Job
from stoker.state.tree import Stateful
from stoker.tasks.custom.spec import Given


class LiveState:
    """Of a task, a loss, a callback or a stream that has a `state_dict`."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        shared: dict[int, Stateful] = {}
        for job in jobs if len(jobs) > 1 else ():
            for key, value in leaves(job.config.written()):
                if not is_live(value):
                    continue
                live = value.data if isinstance(value, Given) else value
                if (
                    isinstance(live, Stateful)
                    and not isinstance(live, type)
                    and key != "model.type"
                ):
                    shared[id(live)] = live
                elif isinstance(live, Iterator):
                    raise ConfigError(
                        f"{key}: one run would use up this iterator, and there are {len(jobs)}. "
                        "Give the function that makes it."
                    )
        self._first = [(live, copy.deepcopy(live.state_dict())) for live in shared.values()]

    def reset(self) -> None:
        for live, state in self._first:
            live.load_state_dict(copy.deepcopy(state))

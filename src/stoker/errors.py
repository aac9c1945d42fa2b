"""The failures that Stoker explains in a short message rather than a traceback."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

from stoker.terminal import escaped


class StokerError(Exception):
    """A failure whose message names the cause and the remedy."""

    exit_status = 1

    def __str__(self) -> str:
        """It quotes the user's text, and is printed by whoever catches it, or by Python."""
        return escaped(super().__str__())

    def _render_traceback_(self) -> list[str]:
        """For IPython: the user's call and the message, without the frames inside Stoker."""
        frames = traceback.extract_tb(self.__traceback__)
        inside = str(Path(__file__).parent)
        outside = list(takewhile(lambda frame: not frame.filename.startswith(inside), frames))
        calls = [f"----> {frame.line}" for frame in outside[-1:]]
        return [*calls, f"{type(self).__name__}: {self}"]


class ConfigError(StokerError, ValueError):
    """A setting is wrong."""

    exit_status = 2


class DataError(StokerError, ValueError):
    """The data cannot be used as it is."""

    exit_status = 2


class TrainingError(StokerError, RuntimeError):
    """Training started and could not go on."""


class StorageError(StokerError, OSError):
    """A run folder could not be written, read or locked."""


class Terminated(SystemExit):
    """SIGTERM or SIGUSR1 stopped the run, once it was saved. Uncaught, it exits with 128+n."""

    def __init__(self, exit_status: int) -> None:
        super().__init__(exit_status)
        self.exit_status = exit_status


class OutOfTime(Terminated):
    """`time_limit` stopped the run, once it was saved. That is no failure."""

    def __init__(self) -> None:
        super().__init__(0)


class MissingExtra(ConfigError):
    """An optional dependency is not installed."""


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Around the imports of an optional dependency. The outermost knows best what was asked for."""
    try:
        yield
    except (ModuleNotFoundError, MissingExtra) as error:
        absent = error if isinstance(error, ModuleNotFoundError) else error.__cause__
        assert isinstance(absent, ModuleNotFoundError)
        raise MissingExtra(
            f"{feature} needs {absent.name}, from Stoker's extra `{extra}`. Install Stoker again "
            f"with it, as in: pip install '.[{extra}]'"
        ) from absent


class Unreadable(Exception):
    """Says why."""

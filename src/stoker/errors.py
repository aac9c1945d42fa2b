"""The failures that Stoker explains in a short message rather than a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class StokerError(Exception):
    """A failure whose message names the cause and the remedy."""

    exit_status = 1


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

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


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Around the imports of an optional dependency."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{feature} needs {error.name}, from Stoker's extra `{extra}`. In Stoker's folder, "
            f"run: pip install '.[{extra}]'"
        ) from None

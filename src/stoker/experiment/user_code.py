"""Makes a run's own Python files importable for a while, and leaves no trace of them."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from stoker.runs.sources import Sources


class UserCode:
    """Each instance imports afresh, so an edit is seen and two runs' `model.py` never meet."""

    def __init__(self, sources: Sources) -> None:
        self._paths = [str(path) for path in sources.paths]
        self._packages = {module.partition(".")[0] for module in sources.modules}
        self._loaded: dict[str, ModuleType] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        if not self._packages:
            yield
            return
        hidden, wrote_bytecode = self._take_out(), sys.dont_write_bytecode
        sys.modules.update(self._loaded)
        sys.path[:0] = self._paths
        sys.dont_write_bytecode = True  # bytecode misses an edit made within the same second
        importlib.invalidate_caches()
        try:
            yield
        finally:
            sys.dont_write_bytecode = wrote_bytecode
            for path in self._paths:
                sys.path.remove(path)
            self._loaded = self._take_out()
            sys.modules.update(hidden)

    def _take_out(self) -> dict[str, ModuleType]:
        names = [name for name in sys.modules if name.partition(".")[0] in self._packages]
        return {name: sys.modules.pop(name) for name in names}

"""Makes a run's own Python files importable for a while, if they may run, and leaves no trace."""

import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from stoker.config.components import checked_by
from stoker.identity.sources import Sources
from stoker.identity.trust import Permit


class UserCode:
    """Each instance imports afresh, so an edit is seen and two runs' `model.py` never meet."""

    _permit: Permit | None = None  # for models that were pickled without one

    def __init__(self, sources: Sources) -> None:
        self._paths = [str(path) for path in sources.paths]
        self._packages = {module.partition(".")[0] for module in sources.modules}
        self._loaded: dict[str, ModuleType] = {}
        self._permit = permit = sources.permit
        if permit:  # at once too: a run that has begun counts as the user's own from then on
            for reference in permit.named:
                permit.check(reference)
            for module, file in sources.modules.items():
                if permit.carries(module, file):
                    permit.source(module, file)

    @contextmanager
    def active(self) -> Iterator[None]:
        permit = self._permit
        with (
            checked_by(permit.check if permit else None),
            _Guard(permit).posted() if permit and permit.carried else nullcontext(),
            self._importable() if self._packages else nullcontext(),
        ):
            yield

    @contextmanager
    def _importable(self) -> Iterator[None]:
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


class _Guard:
    """A folder on the import path answers to any import, a library's too, and with any file."""

    def __init__(self, permit: Permit) -> None:
        self._permit = permit

    @contextmanager
    def posted(self) -> Iterator[None]:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if not (spec and spec.origin and self._permit.carries(name, Path(spec.origin))):
            return None
        spec.loader = _CheckedLoader(name, spec.origin, self._permit)
        return spec


class _CheckedLoader(SourceFileLoader):
    """Runs the very source that was checked, and never the bytecode that lies beside it."""

    def __init__(self, name: str, path: str, permit: Permit) -> None:
        super().__init__(name, path)
        self._permit = permit

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self._permit.source(fullname, Path(self.path)), self.path)

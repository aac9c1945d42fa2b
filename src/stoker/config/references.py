"""Names of code outside Stoker: `file.py:Name` and `package.module:Name`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import ValidationInfo

from stoker.config.problems import unknown
from stoker.config.values import existing, folder_of, is_saved, locate
from stoker.errors import ConfigError


@dataclass(frozen=True)
class Reference:
    module: str
    name: str
    roots: tuple[Path, ...]
    """The folders in which the module, and what it imports, are looked for first."""
    file: Path | None = None

    def __str__(self) -> str:
        return f"{self.file or self.module}:{self.name}"

    def load(self) -> Any:
        """The named object. This is the one place where a name becomes code that runs."""
        if check := _check.get():
            check(self)
        found: Any = import_module(self.module)
        for part in self.name.split("."):
            if not hasattr(found, part):
                public = [name for name in dir(found) if not name.startswith("_")]
                raise ConfigError(f"{self}: {unknown('name', part, public)}")
            found = getattr(found, part)
        return found


_check: ContextVar[Callable[[Reference], None] | None] = ContextVar("check", default=None)


@contextmanager
def checked_by(check: Callable[[Reference], None] | None) -> Iterator[None]:
    """Meanwhile each reference goes to `check`, which may refuse it, before it is imported."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


def is_reference(value: Any) -> bool:
    if not isinstance(value, str):
        return False
    place, _, name = value.rpartition(":")
    return _is_dotted(name) and (place.endswith(".py") or _is_dotted(place))


def parse_reference(text: str, info: ValidationInfo) -> Reference:
    """Finds the code without running any of it."""
    place, _, name = text.rpartition(":")
    folder = folder_of(text)
    if not place.endswith(".py"):
        roots, package = (folder, Path.cwd()), place.partition(".")[0]
        nearby = PathFinder.find_spec(package, [str(root) for root in roots])
        if not (is_saved(info) or nearby or package in sys.modules or find_spec(package)):
            raise ValueError(f"no module named {package!r} is installed, or lies in {folder}")
        return Reference(place, name, roots)

    file = existing(str(locate(place, folder)), info)
    root = file.parent
    while (root / "__init__.py").is_file():
        root = root.parent
    parts = file.relative_to(root).with_suffix("").parts
    if parts[0] in sys.stdlib_module_names or "." in file.stem:
        raise ValueError(f"Python cannot import a file called {file.name} safely. Rename it.")
    module = ".".join(parts).removesuffix(".__init__")
    return Reference(module, name, (root, folder), file)


def _is_dotted(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))

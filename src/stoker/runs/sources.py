"""The user's Python files that a config loads, found by reading them and not by running them."""

import ast
import os
import shutil
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from stoker.config.references import Reference
from stoker.errors import ConfigError
from stoker.files import replacing, writing


@dataclass(frozen=True)
class Sources:
    paths: list[Path] = field(default_factory=list)
    """What goes at the front of the import path."""
    modules: dict[str, Path] = field(default_factory=dict)
    assets: list[Path] = field(default_factory=list)
    """Other files that a model needs in order to be built."""

    @classmethod
    def find(
        cls,
        references: Iterable[Reference],
        first: Sequence[Path] = (),
        assets: Iterable[Path] = (),
    ) -> Self:
        references = list(references)
        own_roots = [reference.roots[0] for reference in references if reference.file]
        roots = [
            *own_roots,
            *first,
            *(root for reference in references for root in reference.roots),
        ]
        scan = _Scan(list(dict.fromkeys(roots)))
        for reference in references:
            scan.follow(reference.module)
            if reference.file and scan.modules.get(reference.module) != reference.file:
                other = scan.modules.get(reference.module, "an installed package")
                raise ConfigError(f"{reference.file} and {other} would be one module. Rename one.")
        return cls([path for path in scan.paths if path in scan.used], scan.modules, list(assets))

    def relative_name(self, module: str) -> str:
        """The file's name wherever the project lies."""
        file = self.modules[module]
        depth = module.count(".") + 1 + (file.name == "__init__.py")
        return "/".join(file.parts[-depth:])

    def copy_to(self, code: Path) -> None:
        for file in self._files:
            target = code / file.relative_to(self._root)
            if not (target.exists() and target.samefile(file)):
                with writing(target):
                    target.parent.mkdir(parents=True, exist_ok=True)
                with replacing(target) as draft:
                    shutil.copyfile(file, draft)

    def to_json(self) -> dict[str, Any] | None:
        if not self._files:
            return None
        root = self._root
        return {
            "root": str(root),
            "paths": [path.relative_to(root).as_posix() for path in self.paths],
            "modules": {
                name: file.relative_to(root).as_posix() for name, file in self.modules.items()
            },
            "assets": [file.relative_to(root).as_posix() for file in self.assets],
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any] | None, root: Path | None = None) -> Self:
        """The files where they were, or under another root, such as a run's `code`."""
        if saved is None:
            return cls()
        root = root or Path(saved["root"])
        modules = {name: root / file for name, file in saved["modules"].items()}
        return cls(
            [root / path for path in saved["paths"]], modules, [root / a for a in saved["assets"]]
        )

    @property
    def _files(self) -> list[Path]:
        return [*self.modules.values(), *self.assets]

    @property
    def _root(self) -> Path:
        return Path(os.path.commonpath([*self.paths, *(file.parent for file in self._files)]))


def is_library(file: str | Path) -> bool:
    """Whether a file belongs to Python, to an installed package or to Stoker."""
    homes = [sysconfig.get_path("stdlib"), *site.getsitepackages(), str(Path(__file__).parents[1])]
    inside = str(file).startswith(tuple(f"{home}{os.sep}" for home in homes))
    return inside or not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


class _Scan:
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths
        self.used: set[Path] = set()
        self.modules: dict[str, Path] = {}

    def follow(self, name: str) -> None:
        """Records a module, the packages above it and all that they import."""
        parts = name.split(".")
        root = self._root_of(parts[0])
        for depth in range(1, len(parts) + 1) if root else ():
            module, stem = ".".join(parts[:depth]), root.joinpath(*parts[:depth])  # type: ignore[union-attr]
            candidates = (stem / "__init__.py", stem.with_name(f"{stem.name}.py"))
            file = next((path for path in candidates if path.is_file()), None)
            if file and module not in self.modules:
                self.modules[module] = file
                self.used.add(root)  # type: ignore[arg-type]
                package = parts[: depth if file.name == "__init__.py" else depth - 1]
                for imported in _imports(file, package):
                    self.follow(imported)

    def _root_of(self, top: str) -> Path | None:
        if not top or top in sys.stdlib_module_names or top in ("stoker", "__main__"):
            return None
        spec = PathFinder.find_spec(top, [*map(str, self.paths), *sys.path])
        if spec is None and top not in sys.modules:
            spec = find_spec(top)  # an editable install has a finder of its own
        homes = [*(spec.submodule_search_locations or ()), spec.origin] if spec else [None]
        if not homes[0] or is_library(homes[0]):
            return None
        root = Path(homes[0]).absolute().parent
        self.paths += [root] if root not in self.paths else []
        return root


def _imports(file: Path, package: list[str]) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError:
        return  # importing it will say so, with the line
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                base = package[: len(package) - level + 1] if level else []
                start = ".".join([*base, *filter(None, [module])])
                yield from (f"{start}.{alias.name}" for alias in names)
            case ast.Call(args=[ast.Constant(value=str(module)), *_], func=function):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    yield module

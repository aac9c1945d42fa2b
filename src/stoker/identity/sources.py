"""The user's Python files that a config loads, found by reading them and not by running them."""

import ast
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from stoker.config.components import Reference
from stoker.errors import ConfigError
from stoker.identity.trust import Permit
from stoker.io.files import replacing, writing
from stoker.ownership import is_library

_IMPORTERS = ("import_module", "__import__")
_FILE_LOADERS = ("spec_from_file_location", "SourceFileLoader", "run_path")
_PATH_EDITS = ("sys.path.insert", "sys.path.append", "sys.path.extend")
_MOST_LEVELS_UP = 3


class Scan:
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths
        self.used: set[Path] = set()
        self.modules: dict[str, Path] = {}
        self.doubt: str | None = None
        self._added: list[Path] = []  # where the code may have pointed sys.path

    def follow(self, name: str) -> None:
        """Records a module, the packages above it and all that they import."""
        parts = name.split(".")
        if (root := self._root_of(parts[0])) is None:
            return
        for depth in range(1, len(parts) + 1):
            module, stem = ".".join(parts[:depth]), root.joinpath(*parts[:depth])
            candidates = (stem / "__init__.py", stem.with_name(f"{stem.name}.py"))
            file = next((path for path in candidates if path.is_file()), None)
            if file and module not in self.modules:
                self.modules[module] = file
                self.used.add(root)
                self._read(file, parts[: depth if file.name == "__init__.py" else depth - 1])

    def _read(self, file: Path, package: list[str]) -> None:
        nodes, calls = _loading_in(file.read_bytes())
        for function, call in calls:
            if function in _PATH_EDITS:
                self._added += _folders_meant(call, file)
        for name in _imported(nodes, package):
            self.follow(name)
        for function, call in calls:
            is_followed = function.endswith(_IMPORTERS) and self._follow_call(call, package)
            if function.endswith((*_IMPORTERS, *_FILE_LOADERS)) and not is_followed:
                self.doubt = f"what {file.name} imports at line {call.lineno} cannot be known"

    def _follow_call(self, call: ast.Call, package: list[str]) -> bool:
        """Of a name such as f"models.{kind}", every module that it could be."""
        match call.args:
            case [ast.Constant(value=str(name)), *_]:
                self.follow(_absolute(name, package))
                return True
            case [
                ast.JoinedStr(values=[ast.Constant(value=str(start)), *_])
                | ast.BinOp(left=ast.Constant(value=str(start)), op=ast.Add()),
                *_,
            ] if "." in start and "%" not in start:
                parts = _absolute(start, package).split(".")[:-1]
                if parts and (root := self._root_of(parts[0])):
                    for file in sorted(root.joinpath(*parts).rglob("*.py")):
                        self.follow(".".join(file.relative_to(root).with_suffix("").parts))
                return bool(parts)
        return False

    def _root_of(self, top: str) -> Path | None:
        if not top or top in sys.stdlib_module_names or top in ("stoker", "__main__"):
            return None
        spec = PathFinder.find_spec(top, [*map(str, self.paths), *sys.path])
        if spec is None and top not in sys.modules:
            spec = find_spec(top)  # an editable install has a finder of its own
        if spec is None and self._added:
            spec = PathFinder.find_spec(top, list(map(str, self._added)))
            if spec is None:
                self.doubt = f"the code changes sys.path, so where {top} comes from cannot be known"
        homes = [*(spec.submodule_search_locations or ()), spec.origin] if spec else [None]
        if not homes[0] or is_library(homes[0]):
            return None
        root = Path(homes[0]).absolute().parent
        self.paths += [root] if root not in self.paths else []
        return root


@lru_cache(1024)  # every run of a sweep asks again
def _loading_in(source: bytes) -> tuple[list[ast.AST], list[tuple[str, ast.Call]]]:
    """The import statements, and the calls that bear on importing, each with what it calls."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return [], []  # importing it will say so, with the line
    calls = [(ast.unparse(node.func), node) for node in nodes if isinstance(node, ast.Call)]
    return (
        [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)],
        [call for call in calls if call[0].endswith((*_PATH_EDITS, *_IMPORTERS, *_FILE_LOADERS))],
    )


def _imported(nodes: list[ast.AST], package: list[str]) -> Iterator[str]:
    for node in nodes:
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                start = "." * level + (f"{module}." if module else "")
                yield from (_absolute(start + alias.name, package) for alias in names)


def _absolute(name: str, package: list[str]) -> str:
    level = len(name) - len(name.lstrip("."))
    return ".".join([*package[: len(package) - level + 1], name[level:]]) if level else name


def _folders_meant(call: ast.Call, file: Path) -> list[Path]:
    """The text in a call such as sys.path.insert(0, HERE.parent / "lib"), from nearby folders."""
    constants = [node for node in ast.walk(call) if isinstance(node, ast.Constant)]
    constants.sort(key=lambda node: (node.lineno, node.col_offset))
    words = [node.value for node in constants if isinstance(node.value, str)]
    starts = (*file.parents[: _MOST_LEVELS_UP + 1], Path.cwd())
    return [Path(os.path.normpath(start.joinpath(*words))) for start in starts]


@dataclass(frozen=True)
class Sources:
    paths: list[Path] = field(default_factory=list)
    """What goes at the front of the import path."""
    modules: dict[str, Path] = field(default_factory=dict)
    assets: list[Path] = field(default_factory=list)
    """Other files that a model needs in order to be built."""
    doubt: str | None = None
    """Why these might not be all the files that get loaded."""
    permit: Permit | None = None
    """None where the config is the user's own, or the user has vouched for it."""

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
        scan = Scan(list(dict.fromkeys(roots)))
        for reference in references:
            scan.follow(reference.module)
            if reference.file and scan.modules.get(reference.module) != reference.file:
                other = scan.modules.get(reference.module, "an installed package")
                raise ConfigError(f"{reference.file} and {other} would be one module. Rename one.")
        paths = [path for path in scan.paths if path in scan.used]
        return cls(paths, scan.modules, list(assets), scan.doubt)

    def relative_name(self, module: str) -> str:
        """The file's name wherever the project lies."""
        file = self.modules[module]
        depth = module.count(".") + 1 + (file.name == "__init__.py")
        return "/".join(file.parts[-depth:])

    def copy_to(self, code: Path) -> None:
        """Nothing else stays there: it would be trusted along with the user's own files."""
        if not any(file.resolve().is_relative_to(code.resolve()) for file in self.files):
            wanted = {code / file.relative_to(self._root) for file in self.files}
            with writing(code):
                for path in list(code.rglob("*")):
                    if path.is_symlink() or (path.is_file() and path not in wanted):
                        path.unlink()
        for file in self.files:
            target = code / file.relative_to(self._root)
            if not (target.exists() and target.samefile(file)):
                with writing(target):
                    target.parent.mkdir(parents=True, exist_ok=True)
                with replacing(target) as draft:
                    shutil.copyfile(file, draft)

    def to_json(self) -> dict[str, Any] | None:
        if not self.files:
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
    def files(self) -> list[Path]:
        return [*self.modules.values(), *self.assets]

    @property
    def _root(self) -> Path:
        return Path(os.path.commonpath([*self.paths, *(file.parent for file in self.files)]))

"""The user's Python files that a config loads, found by reading them and not by running them."""

import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from stoker.config.references import Reference
from stoker.errors import ConfigError
from stoker.files import replacing, writing
from stoker.runs.imports import Scan
from stoker.runs.trust import Permit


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

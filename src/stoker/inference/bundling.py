"""Copies from Stoker's source, into one file that stands alone, all that a class needs.

So an exported reader is the very code that `predict` runs, and there is no second copy to maintain.
"""

import ast
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

_PACKAGE = "stoker"


@dataclass
class _Module:
    lines: list[str]
    statements: dict[str, ast.stmt]  # by each name that they bind at the top level
    wanted: set[ast.stmt] = field(default_factory=set)


def bundle(definitions: Sequence[tuple[str, str]]) -> str:
    """The source of each (module, name), with all that it refers to and the libraries' imports."""
    bundler = _Bundler()
    for module, name in definitions:
        bundler.add(module, name)
    return bundler.source()


class _Bundler:
    def __init__(self) -> None:
        self._modules: dict[str, _Module] = {}
        self._imports: set[str] = set()
        self._texts: dict[str, str] = {}  # by name

    def add(self, module_name: str, name: str) -> None:
        module = self._module(module_name)
        statement = module.statements.get(name)
        if statement is None or statement in module.wanted:  # a built-in, or a local name
            return None
        if isinstance(statement, ast.Import | ast.ImportFrom):
            alias = next(each for each in statement.names if _bound(each) == name)
            if origin := _own_origin(statement):
                return self.add(origin, alias.name)
            start = f"from {statement.module} " if isinstance(statement, ast.ImportFrom) else ""
            return self._imports.add(self._claim(name, f"{start}import {ast.unparse(alias)}"))
        module.wanted.add(statement)
        for bound in _names_bound(statement):
            self._claim(bound, ast.unparse(statement))
        for node in ast.walk(statement):
            if isinstance(node, ast.Name):
                self.add(module_name, node.id)
        return None

    def source(self) -> str:
        blocks, seen = ["\n".join(sorted(self._imports))], set()
        for name in self._in_order():
            module = self._modules[name]
            statements = sorted(module.wanted, key=lambda statement: statement.lineno)
            texts = [text for each in statements if (text := _text(module, each)) not in seen]
            seen.update(texts)
            blocks += [f"# From {name}", *texts] if texts else []
        return "\n\n\n".join(blocks) + "\n"

    def _claim(self, name: str, text: str) -> str:
        if self._texts.setdefault(name, text) != text:
            raise RuntimeError(f"{name} has two meanings in the code that a reader needs")
        return text

    def _module(self, name: str) -> _Module:
        if name not in self._modules:
            spec = importlib.util.find_spec(name)
            assert spec is not None and spec.origin is not None
            source = Path(spec.origin).read_text("utf-8")
            body = ast.parse(source).body
            statements = {bound: each for each in body for bound in _names_bound(each)}
            self._modules[name] = _Module(source.split("\n"), statements)
        return self._modules[name]

    def _in_order(self) -> list[str]:
        """Each module after those that it imports, as Python would run them."""
        order: dict[str, None] = {}

        def visit(name: str) -> None:
            for statement in dict.fromkeys(self._modules[name].statements.values()):
                if (origin := _own_origin(statement)) in self._modules.keys() - order.keys():
                    visit(origin)
            order[name] = None

        for name in self._modules:
            visit(name)
        return [*order]


def _own_origin(statement: ast.stmt) -> str:
    origin = statement.module if isinstance(statement, ast.ImportFrom) else None
    return origin if origin and origin.partition(".")[0] == _PACKAGE else ""


def _bound(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _names_bound(statement: ast.stmt) -> list[str]:
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return [name]
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            return [*map(_bound, aliases)]
        case ast.AnnAssign(target=ast.Name(id=name)):
            return [name]
        case ast.Assign(targets=[target]):
            return [node.id for node in ast.walk(target) if isinstance(node, ast.Name)]
    return []


def _text(module: _Module, statement: ast.stmt) -> str:
    first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
    return "\n".join(module.lines[first - 1 : statement.end_lineno])

"""Imports one version of an application from memory under a name of its own, so that several can share a process."""

import builtins
import importlib
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class Importer:
    def __init__(self, top: str, version: str, files: Mapping[str, bytes]) -> None:
        """`top` is the name of the module or package, and `files` are by their paths from the folder that holds it."""
        self._files = files
        self._top = top
        self.alias = f"{top}_{version}"

    def load(self, name: str) -> ModuleType:
        if not any(isinstance(each, Importer) and each.alias == self.alias for each in sys.meta_path):
            sys.meta_path.insert(0, self)
        return importlib.import_module(self._rename(name))

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        top, *rest = name.split(".")
        if top != self.alias:
            return None
        stem = "/".join([self._top, *rest])
        is_package = f"{stem}/__init__.py" in self._files or f"{stem}.py" not in self._files
        if is_package and not any(file.startswith(f"{stem}/") for file in self._files):
            return None
        origin = f"{stem}/__init__.py" if is_package else f"{stem}.py"
        return ModuleSpec(name, self, origin=origin, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ and module.__spec__.origin
        origin = module.__spec__.origin
        # The package's absolute imports of itself must reach this version too.
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        code = compile(self._files.get(origin, b""), origin, "exec", dont_inherit=True, optimize=0)
        exec(code, vars(module))

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        return builtins.__import__(name if level else self._rename(name), globals, locals, fromlist, level)

    def _rename(self, name: str) -> str:
        top, dot, rest = name.partition(".")
        return self.alias + dot + rest if top == self._top else name

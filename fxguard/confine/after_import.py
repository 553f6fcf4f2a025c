"""Act on a module as soon as it has been imported, without importing it."""

from __future__ import annotations

import importlib.abc
import sys
from collections.abc import Callable, Container
from typing import Any


class AfterImport(importlib.abc.MetaPathFinder):
    """At the front of `sys.meta_path`, it calls `then` with the name of each of these modules that is imported."""

    def __init__(self, names: Container[str], then: Callable[[str], None]) -> None:
        self.names, self.then = names, then

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in self.names or self not in sys.meta_path:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        loader: Any = spec and spec.loader
        if loader is None or getattr(loader, "name", None) != name:  # one that serves many modules is left alone
            return spec
        execute = loader.exec_module

        def execute_and_tell(module: Any) -> None:
            vars(loader).pop("exec_module", None)
            execute(module)
            self.then(name)

        loader.exec_module = execute_and_tell
        return spec

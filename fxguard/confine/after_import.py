"""Act on a module as soon as it has been imported, without importing it."""

from __future__ import annotations

import importlib.abc
import sys
from collections.abc import Callable, Container, Mapping
from typing import Any


def when_imported(actions: Mapping[str, Callable[[], None]]) -> None:
    """Take each module's action once: now if the module is imported, or else as soon as it is."""
    waiting = dict(actions)
    sys.meta_path.insert(0, AfterImport(waiting, lambda name: waiting.pop(name)()))
    for name in actions:
        if name in waiting and name in sys.modules:
            waiting.pop(name)()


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

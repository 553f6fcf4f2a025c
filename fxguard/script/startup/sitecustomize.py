"""Python imports this as it starts, in each process of a dry run. So it is Python itself that runs the script."""

import importlib.util
import os
import sys
from contextlib import suppress

_HERE = os.path.dirname(__file__)


def _join_the_dry_run() -> None:
    """The fxguard that started the run is loaded by its path, since this Python may have another, or none."""
    if importlib.util.find_spec("torch") is None:  # some other program, which the kernel's guard binds all the same
        return
    package = os.path.dirname(os.path.dirname(_HERE))
    spec = importlib.util.spec_from_file_location("fxguard", os.path.join(package, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules["fxguard"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["fxguard"])
    importlib.import_module("fxguard.script.inside.start").begin()


def _import_the_users_own() -> None:
    ours = sys.modules.pop(__name__)
    with suppress(ModuleNotFoundError):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    sys.path.remove(_HERE)
    try:
        _join_the_dry_run()
    except Exception as error:  # Python would print it and run the script, with no confinement of ours
        print(f"fxguard cannot start in {sys.executable}: {error!r}", file=sys.stderr, flush=True)
        os._exit(2)
    _import_the_users_own()

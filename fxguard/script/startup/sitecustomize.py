"""Python imports this as it starts, in each process of a dry run or of a repaired job. So Python itself runs those."""

import importlib.util
import os
import sys
from contextlib import suppress

_HERE = os.path.dirname(__file__)


def _begin(module: str) -> None:
    """The fxguard that started the run is loaded by its path, since this Python may have another, or none."""
    if importlib.util.find_spec("torch") is None:  # some other program, which the kernel's guard binds all the same
        return
    package = os.path.dirname(os.path.dirname(_HERE))
    spec = importlib.util.spec_from_file_location("fxguard", os.path.join(package, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules["fxguard"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["fxguard"])
    importlib.import_module(module).begin()


def _import_the_users_own() -> None:
    ours = sys.modules.pop(__name__)
    with suppress(ModuleNotFoundError):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    sys.path.remove(_HERE)
    try:
        if "FXGUARD_DRY_RUN" in os.environ:
            _begin("fxguard.script.inside.start")
        elif "FXGUARD_REPAIRS" in os.environ:
            _begin("fxguard.script.real.start")

    except Exception as error:  # Python would print it and run the script, with no confinement or no repairs
        print(f"fxguard cannot start in {sys.executable}: {error!r}", file=sys.stderr, flush=True)
        os._exit(2)
    _import_the_users_own()

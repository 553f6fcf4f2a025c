"""Find the batch sizes at which a PyTorch model fails, repair it, and prove the repair."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .version import __version__ as __version__

if TYPE_CHECKING:
    from . import callbacks, nn, rules, testing
    from .api import as_pass, check, compile, transform
    from .backend import backend_report
    from .batches import Epoch
    from .errors import UsageError
    from .report.dry_run import DryRunReport
    from .report.model import Finding
    from .report.report import Report
    from .sizes import SizeSet

__all__ = [
    "DryRunReport", "Epoch", "Finding", "Report", "SizeSet", "UsageError", "as_pass", "backend_report", "callbacks",
    "check", "compile", "nn", "rules", "testing", "transform",
]  # fmt: skip

# In a checkout, `passes` and `models_zoo` lie beside this package. Installing moves them inside it.
_CHECKOUT = Path(__file__).parent.parent
if (_CHECKOUT / "passes" / "top_k.py").is_file():
    __path__.append(str(_CHECKOUT))

# Loaded on first use, so that `fxguard --help` does not wait for torch.
_HOMES = {
    **dict.fromkeys(("as_pass", "check", "compile", "transform"), "api"),
    "backend_report": "backend", "Epoch": "batches", "UsageError": "errors", "Finding": "report.model",
    "Report": "report.report", "DryRunReport": "report.dry_run", "SizeSet": "sizes",
}  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in ("callbacks", "nn", "rules", "testing"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

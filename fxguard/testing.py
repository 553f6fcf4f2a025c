"""A batch-size gate for test suites."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .api import check
from .core.models import Models
from .engine.options import Options
from .report.report import Report

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["assert_batch_safe"]


def assert_batch_safe(model: Models, example: Any = None, **options: Unpack[Options]) -> Report:
    """Fail with the readable report unless every size is known to work. Takes the options of `fxguard.check`."""
    __tracebackhide__ = True
    report = check(model, example, **options)
    if not report.ok:
        raise AssertionError(f"\n{report}")
    return report

"""Look up torch's private names, and keep account of what fxguard cannot do on a torch that lacks one."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch

from ...errors import describe

#: Every feature, for the tests to go through.
FEATURES: list[Feature] = []
_missed: dict[Feature, None] = {}  # an ordered set


class Unavailable(Exception):
    """Work needs a feature that this torch does not allow. That is never the model's fault."""


class Feature:
    """Something that fxguard can do only with private parts of torch.

    Ask whether it `works` before using its `names`. Nothing is imported or tried until then.
    """

    def __init__(self, loss: str, trial: Callable[[], bool] | None = None, **paths: str | tuple[str, ...]) -> None:
        """`loss` completes the sentence "With this torch, ...".

        `trial` uses the names, and returns whether they behave as we rely on. Each path is written "module:attribute".
        Of several for one name, the first that exists counts.
        """
        self.loss, self.trial = loss, trial
        self.paths = {name: (path,) if isinstance(path, str) else path for name, path in paths.items()}
        FEATURES.append(self)

    @cached_property
    def names(self) -> Any:
        """What each path leads to, under its name. Raises Unavailable if one leads nowhere."""
        return SimpleNamespace(**{name: _first_found(paths) for name, paths in self.paths.items()})

    @cached_property
    def fault(self) -> str:
        """What is wrong with this torch for the feature, or nothing."""
        vars(self)["fault"] = ""  # the trial may use code that asks for the feature
        try:
            self.names  # noqa: B018
            is_as_expected = self.trial is None or self.trial()
        except Unavailable as error:
            return str(error)
        except Exception as error:
            return f"its internals have changed: {describe(error)}"
        return "" if is_as_expected else "its internals have changed"

    @property
    def works(self) -> bool:
        """If it does not, `notes` will say so."""
        if self.fault:
            _missed[self] = None
        return not self.fault

    def require(self) -> None:
        if not self.works:
            raise Unavailable(self.account)

    @property
    def account(self) -> str:
        return f"with torch {torch.__version__}, {self.loss} ({self.fault})"

    @property
    def note(self) -> str:
        """The account, as a sentence."""
        return f"W{self.account[1:]}."


def _first_found(paths: tuple[str, ...]) -> Any:
    for path in paths:
        try:
            return pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            continue
    raise Unavailable(f"it has no {paths[0].replace(':', '.')}")


def forget_missed() -> None:
    """Start a new account, for a new job."""
    _missed.clear()


def notes() -> list[str]:
    """A sentence for each feature that was asked for since `forget_missed`, and does not work."""
    return [feature.note for feature in list(_missed)]

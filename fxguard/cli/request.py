"""What the command line asks for, in the form that is handed to the worker."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from .notation import InputSpec


@dataclass(frozen=True)
class Request:
    model: str
    repair: bool
    inputs: list[InputSpec] = field(default_factory=list)
    arguments: list[tuple[str | None, Any]] = field(default_factory=list)
    weights: str | None = None
    meta: bool = False
    example_size: int | None = None
    rules: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)  # for `check` or `transform`
    save: str | None = None
    inplace: bool = False
    debug: bool = False
    loader: str | None = None
    loss: str | None = None
    step: str | None = None

"""The report as JSON, and back. `report.schema.json` describes the format."""

from __future__ import annotations

import dataclasses
import json
import math
import types
import typing
from typing import Any, TypeVar

from ..errors import UsageError, describe
from ..sizes import SizeSet
from ..version import __version__
from .model import Results, Undecided
from .region import Region

#: Version 2 adds the other axes, without which `ok` cannot be told from a report's sets of batch sizes.
FORMAT_VERSION = 2
R = TypeVar("R")


def dumps(report: Results) -> str:
    return spell(encode(report))


def encode(report: Results) -> dict[str, Any]:
    return {**heading(report.ok), **encode_value(report)}


def heading(ok: bool) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "fxguard_version": __version__, "ok": ok}


def spell(data: dict[str, Any]) -> str:
    return json.dumps(data, indent=2, allow_nan=False) + "\n"


def loads(cls: type[R], text: str | bytes, kind: str | None = None, newest: int = FORMAT_VERSION) -> R:
    """Read a report of this `kind`, of which a model's has none, in a format version up to `newest`."""
    try:
        data = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        if kind is None and "kind" in data:
            raise UsageError("this is the report of a dry run: fxguard.DryRunReport reads it")
        if data.get("kind") != kind:
            raise UsageError("this is not the report of a dry run: fxguard.Report reads that of a model")
        if data["format_version"] > newest:
            raise UsageError(f"this report has format version {data['format_version']}: upgrade fxguard to read it")
        if "models" in data:
            raise UsageError('this file has several models: read the "report" of each entry under "models"')
        return decode_value(cls, data)
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"this is not an fxguard JSON report: {describe(error)}") from error


def encode_value(value: Any) -> Any:
    if isinstance(value, Region):
        return value.to_json()
    if isinstance(value, Undecided):
        return {**encode_value(SizeSet(value)), "reason": value.reason}
    if isinstance(value, SizeSet):
        return {"text": str(value), **value.to_json()}
    if dataclasses.is_dataclass(value):
        stored = [field.name for field in dataclasses.fields(value) if field.compare]
        return {name: encode_value(getattr(value, name)) for name in stored}
    if isinstance(value, tuple):
        return list(map(encode_value, value))
    return "inf" if value == math.inf else value


def decode_value(kind: Any, data: Any) -> Any:
    if data is None and isinstance(kind, types.UnionType):
        return None
    kind = typing.get_args(kind)[0] if isinstance(kind, types.UnionType) else kind
    if typing.get_origin(kind) is tuple:
        kinds = typing.get_args(kind)
        return tuple(decode_value(kinds[0] if kinds[-1] is ... else kinds[i], item) for i, item in enumerate(data))
    if kind is Undecided:
        return Undecided.of(SizeSet.from_json(data), data["reason"])
    if kind in (SizeSet, Region):
        return kind.from_json(data)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return kind(
            **{
                name: decode_value(hint, data[name])
                for name, hint in typing.get_type_hints(kind).items()
                if name in data
            }
        )
    if kind is not float and not isinstance(data, kind):
        raise TypeError(f"expected {kind.__name__}, got {data!r}")
    return kind(data)

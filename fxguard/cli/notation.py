"""Read sizes, shapes and values as people type them. Nothing here needs torch."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass
from typing import Any

from ..errors import UsageError
from ..sizes import LARGEST

_BEFORE_A_NAME = r"(?=[A-Za-z_]\w*\s*=)"  # as in `mask=`
_BATCH = ("b", "n", "batch", "-1", "none", "?")
_DTYPES = {
    **{name: name for name in ("float16", "bfloat16", "float32", "float64", "bool")},
    **{name: name for name in ("uint8", "int8", "int16", "int32", "int64")},
    "half": "float16", "fp16": "float16", "f16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32",
    "f32": "float32", "double": "float64", "fp64": "float64", "f64": "float64", "int": "int64", "long": "int64",
}  # fmt: skip


@dataclass(frozen=True)
class InputSpec:
    text: str
    name: str | None
    shape: tuple[int | str | None, ...]  # None is the batch axis, and a word is another axis
    dtype: str = "float32"
    below: int = 2  # integer values are drawn from 0 up to this
    marked: bool = False  # the text said where the batch is, or that there is none

    @property
    def pattern(self) -> str:
        """As `dims` has it."""
        return " ".join("batch" if n is None else n if isinstance(n, str) else "_" for n in self.shape)

    def __str__(self) -> str:
        axes = ", ".join("B" if n is None else str(n) for n in self.shape)
        return f"{self.name + '=' if self.name else ''}({axes}) {self.dtype}"


def sizes(text: str, of: str = "batch") -> int | list[range]:
    """A lone number, or the ranges that the text lists. `of` names the axis, for an error."""
    parts = [part.strip() for part in re.split(r"[,;]|(?<=\d)\s+(?=\d)", text.strip().strip("[]()"))]
    if any(map(_may_be_one_number, re.findall(r"[\d,]+", text))):
        raise UsageError(
            f"{text!r} is ambiguous, since a comma may mark thousands or separate sizes: write one number as 65536 or "
            '65_536, and a list with spaces, as "65, 536"'
        )
    found = []
    for part in filter(None, parts):
        match = re.fullmatch(r"(\d+(?:_\d+)*)(?:\s*(?:-|–|\.{2,3}|…|to)\s*(\d+(?:_\d+)*))?", part, re.ASCII)
        if not match:
            raise UsageError(f"cannot read {text!r} as {of} sizes: write 256, 1-256, 1..256 or 1,2,117")
        first, last = int(match[1]), int(match[2] or match[1])
        if not 0 < first <= last:
            raise UsageError(f"{part!r} holds no {of} size: sizes start at 1, and a range runs upward, as in 1-256")
        if len(parts) == 1 and not match[2]:
            return first
        found.append(range(first, last + 1))
    if not found:
        raise UsageError(f"no {of} sizes were given: write 256, 1-256, 1..256 or 1,2,117")
    return found


def _may_be_one_number(digits: str) -> bool:
    """`64,128` is how people list sizes, and `64,128,192` as one number is past any size that can be checked."""
    groups = digits.strip(",").split(",")
    if len(groups) > 1 and any(re.fullmatch(r"0\d\d", group) for group in groups):
        return True
    has_thousands = re.fullmatch(r"\d{1,3}(,\d{3})+", digits.strip(",")) and int("".join(groups)) <= LARGEST
    return bool(has_thousands) and not all(int(group).bit_count() == 1 for group in groups)


def axes(texts: list[str], specs: list[InputSpec]) -> dict[str, int | list[range]]:
    """By name, spelt as in the shapes. If there are shapes, they must have just these axes."""
    in_shapes = {length.lower(): length for spec in specs for length in spec.shape if isinstance(length, str)}
    found = {}
    pieces = [piece for text in texts for piece in re.split(rf"[,;\s]\s*{_BEFORE_A_NAME}", text.strip())]
    for piece in pieces:
        name, _, rest = (part.strip() for part in piece.partition("="))
        if not name.isidentifier() or not rest:
            raise UsageError(f"cannot read --axis {piece!r}: write NAME=SIZES, as in S=32-512")
        if name.lower() in _BATCH:
            raise UsageError(f"{name} stands for the batch: pass its sizes as --batch, or give the axis another name")
        if specs and name.lower() not in in_shapes:
            raise UsageError(f"no input has the axis {name!r}: put it in a shape, as in --input Bx3x{name}x{name}")
        name = in_shapes.get(name.lower(), name)
        if name in found:
            raise UsageError(f"the axis {name!r} is given twice")
        found[name] = sizes(rest, name)
    for spec in specs:
        if name := next((length for length in spec.shape if isinstance(length, str) and length not in found), ""):
            raise UsageError(
                f"{name!r} in {spec.text!r} is an axis with no sizes: pass them, as in --axis {name}=32-512, or write "
                "a number in its place"
            )
    return found


def inputs(texts: list[str], batch_dim: int | None) -> list[InputSpec]:
    # Between inputs: a semicolon, the start of a name, or a gap after a complete shape.
    gap = rf";|[,\s]\s*{_BEFORE_A_NAME}|(?<=[)\]])\s*,?\s*(?=[(\[])"
    parts = [part.strip() for text in texts for part in re.split(gap, text)]
    pieces = [piece for part in parts for piece in _at_spaces(part)]
    found = [_input(piece.rstrip(","), batch_dim) for piece in pieces if piece or len(pieces) == 1]
    names = [spec.name for spec in found if spec.name]
    if len(set(names)) < len(names):
        raise UsageError(f"the input {max(names, key=names.count)!r} is given twice")
    return found


def _at_spaces(text: str) -> list[str]:
    """`3x8 4x8` is two shapes, where `3 8` and `3 x 8` are one."""
    return text.split() if re.fullmatch(r"\S*\w[x:]\w\S*(\s+\w\S*)+", text) else [text]


def _input(text: str, batch_dim: int | None) -> InputSpec:
    name, _, rest = text.rpartition("=")
    shape_text, *suffixes = (part.strip() for part in rest.split(":"))
    if "," in shape_text and re.search(r"\w\s*[x×X*]\s*\w", shape_text):
        raise UsageError(
            f"{text!r} is ambiguous, since it may be one shape or several: repeat --input for each input, or write "
            "one shape with x alone"
        )
    tokens = [token for token in re.split(r"[x×X*,\s]+", shape_text.removeprefix("torch.Size").strip("()[] ")) if token]
    shape = [None if token.lower() in _BATCH else _length(token, text) for token in tokens]
    if not shape or shape.count(None) > 1 or (name and not name.strip().isidentifier()):
        raise UsageError(f"cannot read {text!r} as an input: write 3x224x224, Bx3x224x224 or input_ids=128:int64")
    dtype, below, fixed = "float32", 2, False
    for written in suffixes:
        suffix = written.lower().removeprefix("torch.")
        if suffix == "fixed":
            fixed = True
        elif suffix.isdecimal() and int(suffix):
            below = int(suffix)
        elif suffix in _DTYPES:
            dtype = _DTYPES[suffix]
        else:
            raise UsageError(
                f"unknown dtype {suffix!r} in {text!r}: write one of {', '.join(sorted(set(_DTYPES.values())))}"
            )
    marked = fixed or None in shape
    if not marked:
        if not 0 <= (batch_dim or 0) <= len(shape):
            raise UsageError(
                f"--batch-dim {batch_dim} is not an axis of {text!r}: mark the batch with B, as in 128xBx64"
            )
        shape.insert(batch_dim or 0, None)
    elif fixed and None in shape:
        raise UsageError(f"{text!r} has a batch axis and is also marked fixed: keep one of the two")
    elif not fixed and batch_dim not in (None, shape.index(None)):
        raise UsageError(f"{text!r} has its batch on axis {shape.index(None)}, but --batch-dim says {batch_dim}")
    return InputSpec(text, name.strip() or None, tuple(shape), dtype, below, marked)


def _length(token: str, text: str) -> int | str:
    if re.fullmatch(r"[A-Za-z]\w*", token, re.ASCII):
        return token
    if not token.isdecimal() or not int(token):
        raise UsageError(f"cannot read {token!r} in {text!r} as a length: write positive numbers, as in 3x224x224")
    return int(token)


def assignment(text: str) -> tuple[str | None, Any]:
    """`key=value`, or a bare value. A value is a Python literal, `true`, `false` or `none`, or else plain text."""
    match = re.fullmatch(r"\s*([\w.-]+)\s*=(.*)", text, re.DOTALL)
    key, value = (match[1], match[2].strip()) if match else (None, text)
    try:
        return key, ast.literal_eval(value.capitalize() if value.lower() in ("true", "false", "none") else value)
    except (ValueError, SyntaxError):
        return key, value
